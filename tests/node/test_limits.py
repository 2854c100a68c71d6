"""Past each limit comes a quick, clear refusal, and an announced size alone commits no memory."""

import contextlib
import logging
import socket
import threading

import pytest

import burstwire as bw
from tests.support import wire_v1 as wire
from tests.support.peer import wait_until
from tests.support.usage import resident

PATIENCE = 20


@pytest.fixture
def scripted():
    with contextlib.ExitStack() as stack:

        def make(address):
            client = wire.Client(address)
            stack.enter_context(client.socket)
            return client

        yield make


@pytest.mark.parametrize("transport", ["shm", "udp"])
def test_max_connections_at_the_listener(transport):
    with bw.Endpoint(max_connections=2) as server, bw.Endpoint(transport=transport) as client:
        listener = server.listen()
        pairs = [(client.connect(listener.address), listener.accept(timeout=PATIENCE)) for _ in range(2)]
        with pytest.raises(bw.Rejected, match="max_connections, which is 2"):
            client.connect(listener.address)
        assert server.stats()["requests_refused"] == 1
        for end in pairs.pop():
            end.close()
        wait_until(lambda: server.stats()["connections"] == 1)
        client.connect(listener.address).send(b"room again")
        assert listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE) == b"room again"


def test_max_connections_at_the_client():
    with bw.Endpoint() as server, bw.Endpoint(max_connections=1) as client:
        listener = server.listen()
        with client.connect(listener.address), pytest.raises(bw.Unreachable, match="max_connections"):
            client.connect(listener.address)


def test_max_handshakes_at_the_listener(scripted):
    with bw.Endpoint(max_handshakes=3) as server:
        listener = server.listen()
        halfway = [scripted(listener.address) for _ in range(3)]
        assert [client.ask()[0] for client in halfway] == [wire.REP] * 3
        with pytest.raises(bw.Rejected, match="max_handshakes, which is 3"):
            bw.connect(listener.address)
        halfway[0].say(wire.REJ)
        wait_until(lambda: server.stats()["handshakes"] == 2)
        bw.connect(listener.address).close()


def test_max_handshakes_at_the_client():
    with socket.socket(type=socket.SOCK_DGRAM) as silent, bw.Endpoint(max_handshakes=1) as client:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"

        def dial():
            with contextlib.suppress(bw.Error):
                client.connect(address)

        threading.Thread(target=dial, daemon=True).start()
        wait_until(lambda: client.stats()["handshakes"] == 1)
        with pytest.raises(bw.Unreachable, match="max_handshakes, which is 1"):
            client.connect(address)


def test_a_handshake_that_is_never_finished_is_given_up_and_counted(scripted):
    with bw.Endpoint(retries=2, rtu_time=0.01) as server, server.listen() as listener:
        assert scripted(listener.address).ask()[0] == wire.REP
        wait_until(lambda: server.stats()["handshakes_abandoned"] == 1)
        assert (server.stats()["handshakes"], server.stats()["handshake_retries"]) == (0, 2)


@pytest.mark.parametrize("wait", ["recv", "select"])
def test_an_announced_size_commits_no_memory(scripted, wait):
    with bw.Endpoint() as server, bw.Selector() as selector:
        listener = server.listen()
        client = scripted(listener.address)
        client.connect()
        connection, before = listener.accept(timeout=PATIENCE), resident()
        client.write(wire.record(wire.BEGIN, length=2 << 30) + wire.record(wire.PART, b"a little"))
        assert connection.next_size(timeout=PATIENCE) == 2 << 30
        selector.register(connection)
        for _ in range(5):
            if wait == "select":
                assert selector.select(timeout=0.01) == []
            else:
                with pytest.raises(bw.Timeout):
                    connection.recv(timeout=0.01)
        assert resident() - before < 16 << 20
        connection.abort()


def test_a_size_over_the_limit_fails_that_connection_and_is_logged(scripted, caplog):
    caplog.set_level(logging.INFO, "burstwire")
    with bw.Endpoint(max_message_size=1000) as server:
        listener = server.listen()
        client = scripted(listener.address)
        client.connect()
        client.write(wire.record(wire.BEGIN, length=1001))
        with pytest.raises(bw.PeerLost, match="too long"):
            listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE)
        assert server.stats()["connections_lost"] == 1
        wait_until(lambda: "broke the protocol" in caplog.text)


def test_data_beyond_the_window_is_dropped_and_counted(scripted):
    with bw.Endpoint() as server:
        listener = server.listen()
        client = scripted(listener.address)
        client.connect()
        connection = listener.accept(timeout=PATIENCE)
        client.offset = 1 << 40
        client.write(wire.record(wire.WHOLE, b"far away"))
        client.offset = 0
        client.write(wire.record(wire.WHOLE, b"near"))
        assert connection.recv(timeout=PATIENCE) == b"near"
        assert server.stats()["malformed"] == 1
        connection.abort()
