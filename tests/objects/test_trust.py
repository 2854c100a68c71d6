"""On shared memory with no secret, objects are taken only from the same user."""

import os

import pytest

import burstwire as bw
from tests.support import local, needs


def become(user):
    # What a call imports later may lie where this user cannot read it.
    with local.pair():
        pass
    os.setuid(user)


@pytest.mark.parametrize(
    ("users", "secret", "is_trusted"),
    [
        ((1001, 1001), None, True),
        ((1001, 1002), None, False),
        ((0, 1001), None, False),
        ((1001, 0), None, False),
        ((65534, 65534), None, False),
        ((1001, 1002), "sesame", True),
    ],
)
def test_each_end_judges_the_other(spawn, users, secret, is_trusted):
    needs.require_root()
    server, client = spawn(), spawn()
    for process, user in zip((server, client), users, strict=True):
        process.run(become, user)
    listener = server.run(bw.listen, "127.0.0.1:0", secret=secret)
    ends = client.run(bw.connect, listener.address, secret=secret), listener.accept()
    for one, other in (ends, ends[::-1]):
        assert one.transport == "shm"
        one.send_object("hello")
        if is_trusted:
            assert other.recv_object() == "hello"
        else:
            with pytest.raises(bw.AuthError, match="same user"):
                other.recv_object()
            assert b"hello" in other.recv()


def test_a_client_that_has_given_up_root_since_it_opened_its_endpoint_is_not_trusted(spawn):
    needs.require_root()
    client = spawn()
    endpoint = client.run(bw.Endpoint)
    client.run(become, 1001)
    with bw.listen("127.0.0.1:0") as listener:
        endpoint.connect(listener.address).send_object("hello")
        with pytest.raises(bw.AuthError), listener.accept() as conn:
            conn.recv_object()
