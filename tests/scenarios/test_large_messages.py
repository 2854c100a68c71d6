"""Messages of many windows, with default settings, between programs that are busy with something else."""

import contextlib
import os

import pytest

from tests.support import traffic, usage
from tests.support.peer import wait_until
from tests.support.traffic import MiB, fingerprint, payload

SIZE = 50_000_000


@contextlib.contextmanager
def holding_the_gil(side, fifo, before):
    """The side calls `before`, and then runs no Python code until the block ends."""
    os.mkfifo(fifo)
    holding = side.start(lambda: (before(), traffic.hold_gil_until_opened(fifo)))
    try:
        yield
    finally:
        # With `O_RDWR` the open does not wait for a reader, which a side that failed would never become.
        with open(fifo, "r+b", buffering=0):
            holding.result()


def test_two_single_threaded_processes_both_send_first(world):
    def swap(conn):
        traffic.send_sizes(conn, [SIZE])
        traffic.expect_sizes(conn, [SIZE])
        return conn.stats()["messages_received"]

    sides = world.spawn(), world.far
    jobs = [
        side.process.start_in_main(swap, conn) for side, conn in zip(sides, world.pair(*sides), strict=True)
    ]
    assert [job.result() for job in jobs] == [1, 1]


@pytest.mark.parametrize("poll", ["recv", "select"])
def test_a_send_returns_while_the_reader_holds_its_gil_and_the_next_poll_finds_it(world, tmp_path, poll):
    near, far = world.pair()
    selector = world.far.selector()
    if poll == "select":
        selector.register(far)
    with holding_the_gil(world.far, tmp_path / "release", lambda: far.send(b"holding")):
        assert near.recv() == b"holding"
        near.send(payload(SIZE), timeout=world.patience)
        near.flush()
    if poll == "select":
        assert world.far.run(lambda: selector.select(timeout=0) == [far])
    assert world.far.run(lambda: fingerprint(far.recv(timeout=0))) == fingerprint(payload(SIZE))


def test_started_transfers_finish_while_their_process_holds_its_gil(world, tmp_path):
    # With no read-ahead, only the transfers themselves can move the messages.
    near, far = world.pair(read_ahead=0)

    def start():
        far.irecv_into(bytearray(SIZE))
        far.irecv()
        far.isend(payload(SIZE))

    with holding_the_gil(world.far, tmp_path / "release", start):
        assert fingerprint(near.recv(timeout=world.patience)) == fingerprint(payload(SIZE))
        for _ in range(2):
            near.send(payload(SIZE), timeout=world.patience)
        near.flush()


def test_a_reader_that_never_reads_holds_read_ahead_plus_the_windows(world):
    count, size = 200, 64 * MiB
    reader, sender = world.spawn(), world.spawn()
    endpoint, dialling = reader.endpoint(), sender.endpoint()
    listener, limits = endpoint.listen(), endpoint.limits
    address, read_ahead = listener.address, limits.read_ahead
    # A ring commits a little more than its window.
    windows = count * limits.window * 5 // 4
    senders = sender.run(lambda: [dialling.connect(address) for _ in range(count)])
    reader.run(lambda: [listener.accept() for _ in range(count)])
    message = sender.run(lambda: memoryview(payload(size)))
    before = [side.run(usage.resident) for side in (reader, sender)]

    transfers = sender.run(lambda: [conn.isend(message) for conn in senders])

    def finished():
        return sender.run(lambda: sum(transfer.done() for transfer in transfers))

    def growth():
        return [side.run(usage.resident) - was for side, was in zip((reader, sender), before, strict=True)]

    def has_settled():
        earlier = sum(growth())
        world.pause()
        return sum(growth()) - earlier < MiB

    wait_until(lambda: finished() >= read_ahead // size, 3 * world.patience)
    wait_until(has_settled, world.patience)
    assert finished() == read_ahead // size
    assert endpoint.stats()["read_ahead_bytes"] == read_ahead
    in_reader, in_sender = growth()
    assert in_reader <= read_ahead + windows
    assert in_sender <= windows
