"""`send(bytes)` and `recv()` have entry points of their own, which must not show."""

import inspect
import sys

import pytest

import burstwire as bw


@pytest.fixture(params=["shm", "udp"])
def pair(request):
    with bw.Endpoint(transport=request.param) as endpoint:
        listener = endpoint.listen()
        yield endpoint.connect(listener.address), listener.accept()


def test_they_keep_their_signatures_and_docs():
    assert str(inspect.signature(bw.Connection.send)) == "(self, /, buf, *, timeout=None)"
    assert str(inspect.signature(bw.Connection.recv)) == "(self, /, *, timeout=None)"
    assert bw.Connection.recv.__doc__.startswith("Wait for the next message")


def test_every_way_of_calling_works(pair):
    class Child(bytes):
        pass

    near, far = pair
    near.send(b"plain")
    near.send(Child(b"child"))
    near.send(buf=b"named")
    bw.Connection.send(near, *[b"unbound"], **{})
    received = [far.recv(), far.recv(timeout=None), far.recv(**{}), bw.Connection.recv(far)]
    assert received == [b"plain", b"child", b"named", b"unbound"]


def test_a_wrong_call_raises_and_moves_nothing(pair):
    near, far = pair
    near.send(b"kept")
    near.flush()
    for call in (
        near.send,
        lambda: near.send(b"x", 1),
        lambda: near.send(b"x", other=1),
        lambda: far.recv(1),
        lambda: far.recv(other=1),
        lambda: bw.Connection.send(object(), b"x"),
        lambda: bw.Connection.recv(object()),
    ):
        with pytest.raises(TypeError):
            call()
    near.shutdown()
    assert list(far) == [b"kept"]


def test_no_reference_is_gained_or_lost(pair):
    near, far = pair
    message = bytes(range(64))

    def counts():
        return [sys.getrefcount(each) for each in (near, far, message)]

    before, nones = counts(), sys.getrefcount(None)
    for _ in range(5000):
        near.send(message)
    near.flush()
    assert all(sys.getrefcount(far.recv()) == sys.getrefcount(bytes(64)) for _ in range(5000))
    assert counts() == before
    assert abs(sys.getrefcount(None) - nones) < 1000
