"""Connections, listeners and selectors in event loops that know nothing of burstwire."""

import multiprocessing.connection
import selectors
import socket

import pytest
import trio
import zmq

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import MiB, fingerprint, payload

SIZES = [64, 0, 10 * MiB, 8, 10 * MiB]
EXPECTED = [fingerprint(payload(size, seed)) for seed, size in enumerate(SIZES)]


def by_selectors(sources, timeout):
    with selectors.DefaultSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


def by_zmq(sources, timeout):
    poller = zmq.Poller()
    for source in sources:
        poller.register(source, zmq.POLLIN)
    ready = dict(poller.poll(timeout * 1000))
    return [source for source in sources if source.fileno() in ready]


@pytest.fixture(params=[by_selectors, by_zmq, multiprocessing.connection.wait], ids=lambda it: it.__name__)
def wait(request):
    """`wait(sources, timeout)` returns those that are readable."""
    return request.param


def send_and_close(conn):
    traffic.send_sizes(conn, SIZES)
    conn.close()


def test_a_loop_serves_a_listener_and_a_connection_beside_a_socket(world, wait):
    listener, (ours, theirs) = world.near.listen(), socket.socketpair()
    with ours, theirs:
        assert wait([ours, listener], 0) == []
        far = world.far.connect(listener.address)
        assert wait([ours, listener], world.patience) == [listener]
        near = world.near.own(listener.accept(timeout=0))
        sources = [ours, listener, near]

        theirs.send(b"x")
        assert wait(sources, world.patience) == [ours]
        ours.recv(1)

        writing = world.far.start(send_and_close, far)
        for expected in EXPECTED:
            assert wait(sources, world.patience) == [near]
            assert fingerprint(near.recv(timeout=0)) == expected
        assert wait(sources, world.patience) == [near]
        with pytest.raises(bw.Closed):
            near.recv(timeout=0)
        writing.result()


def test_a_loop_watches_many_connections_through_one_selector(world, wait):
    selector, pairs = world.near.selector(), [world.pair() for _ in range(3)]
    for near, _ in pairs:
        selector.register(near)
    for near, far in pairs:
        assert wait([selector], 0) == []
        far.send(b"x")
        assert wait([selector], world.patience) == [selector]
        assert selector.select(timeout=0) == [near]
        assert near.recv(timeout=0) == b"x"


def test_trio_serves_each_connection_in_a_task(world):
    listener, clients, received = world.near.listen(), 2, []
    address, endpoint = listener.address, world.far.endpoint()

    async def read(conn):
        messages = []
        while True:
            await trio.lowlevel.wait_readable(conn)
            try:
                messages.append(fingerprint(conn.recv(timeout=0)))
            except bw.Closed:
                return received.append(messages)

    async def serve():
        with trio.fail_after(world.patience):
            async with trio.open_nursery() as nursery:
                for _ in range(clients):
                    await trio.lowlevel.wait_readable(listener)
                    nursery.start_soon(read, world.near.own(listener.accept(timeout=0)))

    writers = [world.far.start(lambda: send_and_close(endpoint.connect(address))) for _ in range(clients)]
    trio.run(serve)
    assert received == [EXPECTED] * clients
    for writer in writers:
        writer.result()
