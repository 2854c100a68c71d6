"""A real endpoint against an independent client of wire version 2."""

import struct

import pytest

import burstwire as bw
from tests.support import wire_v1 as v1
from tests.support import wire_v2 as v2
from tests.support.peer import PATIENCE, wait_until

SECRET = b"correct horse battery staple"


@pytest.fixture
def endpoint():
    with bw.Endpoint(secret=SECRET, encrypt=True) as endpoint:
        yield endpoint
        endpoint._runtime.abort()


@pytest.fixture
def ends(endpoint):
    listener = endpoint.listen(on_request=lambda request: request.private_data[::-1])
    client = v2.Client(listener.address, secret=SECRET, private_data=b"hello")
    with client.socket:
        assert client.connect() == b"olleh"
        yield client, listener.accept(timeout=PATIENCE)


def test_messages_cross_both_ways(ends):
    client, conn = ends
    client.write(v1.record(v1.WHOLE, b"question"))
    assert conn.recv(timeout=PATIENCE) == b"question"
    conn.send(b"answer")
    data = next(body for kind, _, body in client.packets() if kind == v1.DATA)
    assert data.endswith(v1.record(v1.WHOLE, b"answer"))
    client.say(v1.DREQ)
    with pytest.raises(bw.PeerLost):
        conn.recv(timeout=PATIENCE)


def test_keys_are_updated_at_the_documented_counts(ends):
    client, conn = ends
    for counter in v2.EPOCH - 1, v2.EPOCH, v2.EPOCH - 2, 2 * v2.EPOCH:
        client.counter = counter
        client.write(v1.record(v1.WHOLE, b"%d" % counter))
        assert conn.recv(timeout=PATIENCE) == b"%d" % counter


def test_a_reset_needs_the_token_of_the_handshake(endpoint, ends):
    client, conn = ends
    v1.Client.send(client, v1.RESET, client.remote_id, bytes(8) + client.peer_token)
    wait_until(lambda: endpoint.stats()["forged"] == 1)
    v1.Client.send(client, v1.RESET, client.remote_id, bytes(8) + client.token)
    with pytest.raises(bw.PeerLost, match="aborted"):
        conn.recv(timeout=PATIENCE)
    client.send(v1.PING, client.remote_id, struct.pack("<Q", client.id))
    assert next(body for kind, _, body in client.packets() if kind == v1.RESET)[8:] == client.peer_token


@pytest.mark.parametrize("spoil", [lambda noise: b"", lambda noise: noise[:40], lambda noise: noise[::-1]])
def test_a_broken_key_exchange_is_counted_and_leaves_nothing(endpoint, spoil):
    listener = endpoint.listen()
    client = v2.Client(listener.address, secret=SECRET)
    client.fields[v2.NOISE] = spoil(client.fields[v2.NOISE])
    with client.socket:
        client.request()
        client.cookie = client.hear()[2][v1.COOKIE]
        client.request()
        assert client.sync() == []
    assert (endpoint.stats()["bad_handshakes"], endpoint.stats()["handshakes"]) == (1, 0)
