"""The memory that the queues of datagram connections take: running out of it, and giving it back."""

import contextlib
import resource
from pathlib import Path

import pytest

import burstwire as bw
from tests.support import usage
from tests.support.peer import wait_until
from tests.support.traffic import MiB, exchange, fingerprint, payload

COUNT, SIZE = 24, 3 * MiB


def leave_memory(spare):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY if spare is None else mapped + spare, -1))


@pytest.fixture
def star(spawn):
    """A process, its endpoint, its ends of many connections, and ours."""
    # Each further arena of the C library's would reserve addresses that the limit then does not reach.
    side = spawn(env={"MALLOC_ARENA_MAX": "1"})
    endpoint = side.run(bw.Endpoint, "127.0.0.1:0", transport="udp", peer_timeout=60)
    listener, ours = endpoint.listen(), bw.Endpoint("127.0.0.1:0", transport="udp", peer_timeout=60)
    near = [ours.connect(listener.address) for _ in range(COUNT)]
    far = [listener.accept() for _ in near]
    yield side, endpoint, far, near
    for conn in near:
        conn.abort()
    ours.close()


def test_a_receiver_without_memory_drops_packets_and_loses_nothing(star):
    side, endpoint, far, near = star
    side.run(leave_memory, 40 * MiB)
    for conn in near:
        conn.send(payload(SIZE))
    wait_until(lambda: endpoint.stats()["no_memory"])
    side.run(leave_memory, None)
    assert side.run(lambda: {fingerprint(conn.recv()) for conn in far}) == {fingerprint(payload(SIZE))}


def test_a_sender_without_memory_raises_and_delivers_nothing_of_that_message(spawn):
    def flood():
        message = payload(SIZE)
        leave_memory(40 * MiB)
        for sent, conn in enumerate(ends):
            try:
                conn.send(message)
            except MemoryError:
                leave_memory(None)
                return sent

    sender, receiver = spawn(), spawn()
    listener = receiver.run(bw.listen, "127.0.0.1:0", transport="udp", peer_timeout=60)
    pairs = [
        (sender.run(bw.connect, listener.address, peer_timeout=60), listener.accept()) for _ in range(COUNT)
    ]
    ends = [near for near, _ in pairs]
    receiver.stop()
    sent = sender.run(flood)
    receiver.resume()
    assert 0 < sent < COUNT
    far = pairs[sent - 1][1]
    assert receiver.run(lambda: fingerprint(far.recv())) == fingerprint(payload(SIZE))
    exchange(*pairs[sent])


@pytest.mark.parametrize("transport", ["shm", "udp"])
def test_a_call_with_no_memory_left_at_all_does_not_abort_the_process(spawn, transport):
    def starve():
        import ctypes

        libc, taken = ctypes.CDLL(None), (ctypes.c_void_p * 100_000)()
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        leave_memory(0)
        count = 0
        with contextlib.suppress(MemoryError):
            # The C library keeps free lists for each small size.
            for size in 1 << 16, *range(1024, 0, -16):
                while block := libc.malloc(size):
                    taken[count], count = block, count + 1
        with contextlib.suppress(MemoryError, bw.Timeout):
            far.recv(timeout=0.01)
        for index in range(count):
            libc.free(taken[index])
        leave_memory(None)

    side = spawn(env={"MALLOC_ARENA_MAX": "1"})
    with bw.listen("127.0.0.1:0", transport=transport) as listener:
        far = side.run(bw.connect, listener.address)
        with listener.accept() as near:
            side.run(starve)
            exchange(near, far)


def test_memory_goes_back_after_a_burst(star):
    side, endpoint, far, near = star
    before = side.run(usage.resident)
    for conn in near:
        conn.send(payload(SIZE))
        conn.flush()
    assert side.run(usage.resident) - before > 0.9 * COUNT * SIZE
    side.run(lambda: [len(conn.recv()) for conn in far])
    wait_until(lambda: endpoint.stats()["queue_bytes"] < 11 * MiB)
    assert side.run(usage.resident) - before < COUNT * SIZE / 2
