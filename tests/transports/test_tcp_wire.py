"""A real endpoint against an independent TCP client, whose frames may be changed on their way."""

import socket
import struct

import pytest

import burstwire as bw
from tests.support import wire_tcp as tcp
from tests.support import wire_v1 as v1
from tests.support.peer import PATIENCE, wait_until
from tests.support.traffic import payload
from tests.transports.conftest import SECRET

ENCRYPTED = pytest.mark.parametrize("client", [tcp.EncryptingClient], indirect=True)


@pytest.fixture(params=[tcp.Client, tcp.EncryptingClient])
def client(request, listener):
    client = request.param(listener.address, secret=SECRET)
    with client.socket:
        yield client


@pytest.fixture
def conn(listener, client):
    client.connect()
    client.start()
    conn = listener.accept(timeout=PATIENCE)
    assert (conn.transport, conn.encrypted) == ("tcp", bool(client.sending))
    return conn


def whole(message):
    return v1.record(v1.WHOLE, message)


def test_messages_acks_and_a_clean_close(client, conn):
    client.write(whole(b"question"), tcp.PING)
    assert next(client.statuses())[0] == 16
    assert conn.recv(timeout=PATIENCE) == b"question"
    conn.send(b"answer")
    assert next(records for *_, records in client.statuses() if records) == whole(b"answer")
    with pytest.raises(bw.Timeout):
        conn.flush(timeout=0.02)  # The kernel's ack is not the library's.
    client.write()
    conn.flush(timeout=PATIENCE)
    client.write(v1.record(v1.END), tcp.STOP)
    assert any(flags & tcp.STOP_SEEN for _, _, flags, _ in client.statuses())
    client.socket.close()
    with pytest.raises(bw.Closed):
        conn.recv(timeout=PATIENCE)
    conn.close(timeout=PATIENCE)


def test_an_abort_is_named(client, conn):
    client.write(flags=tcp.RESET)
    with pytest.raises(bw.PeerLost, match="aborted"):
        conn.recv(timeout=PATIENCE)


@pytest.mark.parametrize("size", [8, 60_000])
def test_a_truncated_frame_delivers_nothing(client, conn, size):
    client.socket.sendall(client.stream(whole(b"first")) + client.stream(whole(bytes(size)))[:-1])
    client.socket.shutdown(socket.SHUT_WR)
    assert conn.recv(timeout=PATIENCE) == b"first"
    with pytest.raises(bw.PeerLost):
        conn.recv(timeout=PATIENCE)


def test_a_peer_that_ignores_its_credit_loses_the_connection(client, conn):
    with pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(2000):
            client.write(whole(bytes(65536)))
    held = 0
    with pytest.raises(bw.PeerLost, match="window"):  # noqa: PT012
        while True:
            held += len(conn.recv(timeout=PATIENCE))
    assert held < 3 * conn.limits.window


def test_a_peer_that_confirms_too_much_loses_the_connection(client, conn):
    client.delivered = 8
    client.write()
    with pytest.raises(bw.PeerLost, match="not sent"):
        conn.recv(timeout=PATIENCE)


def flipped(frame, at):
    return frame[:at] + bytes([frame[at] ^ 1]) + frame[at:][1:]


@ENCRYPTED
@pytest.mark.parametrize("size", [8, 60_000])
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda first, second, third: flipped(second, 4), id="status"),
        pytest.param(lambda first, second, third: flipped(second, 35), id="payload"),
        pytest.param(lambda first, second, third: flipped(second, -1), id="tag"),
        pytest.param(lambda first, second, third: first, id="replayed"),
        pytest.param(lambda first, second, third: third, id="dropped"),
        pytest.param(lambda first, second, third: second[:-8] + third, id="shortened"),
        pytest.param(lambda *_: tcp.header(tcp.STREAM, 52) + bytes(20) + whole(bytes(24)), id="in clear"),
    ],
)
def test_a_frame_that_is_not_the_next_genuine_one_fails_the_connection(endpoint, client, conn, spoil, size):
    frames = [client.stream(whole(payload(size, seed))) for seed in range(3)]
    client.socket.sendall(frames[0] + spoil(*frames))
    assert conn.recv(timeout=PATIENCE) == payload(size, 0)
    with pytest.raises(bw.PeerLost, match="forged"):
        conn.recv(timeout=PATIENCE)
    assert endpoint.stats()["tcp_forged"] == 1


@ENCRYPTED
@pytest.mark.parametrize("tag", [b"", bytes(16)])
def test_knowing_the_id_is_not_enough_to_take_a_connection_over(listener, client, tag):
    client.say = lambda *_: None  # The RTU is still on its way.
    client.connect()
    thief = tcp.Client(listener.address)
    with thief.socket:
        thief.socket.sendall(thief.frame(tcp.START, struct.pack("<Q", client.remote_id) + tag))
        assert b"only the protocol of burstwire" in thief.socket.makefile("rb").read()
    client.start()
    client.write(whole(b"mine"))
    assert listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE) == b"mine"


def test_a_client_that_leaves_in_its_handshake_is_forgotten_at_once(endpoint, client):
    assert client.ask()[0] == v1.REP
    client.socket.close()
    wait_until(lambda: endpoint.stats()["handshakes_abandoned"] == 1, 5)
    assert endpoint.stats()["tcp_sockets"] == 0


def test_keys_are_updated():
    with bw.Endpoint(secret=SECRET, transport="tcp") as endpoint:
        endpoint._runtime.local.epoch_bits = 2
        listener = endpoint.listen()
        near, far = endpoint.connect(listener.address), listener.accept()
        for size in range(0, 200_000, 5000):
            near.send(payload(size))
            far.send(far.recv(timeout=PATIENCE))
            assert near.recv(timeout=PATIENCE) == payload(size)
        assert near.encrypted
