"""Promise 4 for long messages: what an endpoint takes in unasked, and how it shares `read_ahead`."""

import contextlib
import logging

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.peer import wait_until
from tests.support.traffic import GiB, KiB, exchange, fingerprint, payload

WINDOW = 64 * KiB
LONG = 8 * WINDOW


class Reader:
    """A near endpoint with the given `read_ahead`. Its peers have none, since only the reader's counts."""

    def __init__(self, world, read_ahead):
        self._world = world
        self._endpoint = world.near.endpoint(window=WINDOW, read_ahead=read_ahead)
        self._listener = world.far.listen(read_ahead=0)

    def pair(self):
        near = self._world.near.own(self._endpoint.connect(self._listener.address))
        return near, self._world.far.accept(self._listener)

    def claimed(self):
        return self._endpoint.stats()["read_ahead_bytes"]

    def wait_for_claim(self, size):
        wait_until(lambda: self.claimed() == size, self._world.patience)


def test_the_default_is_one_gibibyte(world):
    assert world.near.endpoint().limits.read_ahead == GiB


@pytest.mark.parametrize("call", ["recv", "recv_into", "recv_many"])
def test_a_long_message_needs_no_reader_and_a_poll_finds_it_whole(world, call):
    reader = Reader(world, GiB)
    near, far = reader.pair()
    assert reader.claimed() == 0
    world.far.run(traffic.send_sizes, far, [LONG])
    far.flush()
    assert reader.claimed() == near.next_size(timeout=0) == LONG
    if call == "recv_into":
        message = bytearray(LONG)
        assert near.recv_into(message, timeout=0) == LONG
    else:
        (message,) = near.recv_many(5, timeout=0) if call == "recv_many" else [near.recv(timeout=0)]
    assert fingerprint(message) == fingerprint(payload(LONG))
    reader.wait_for_claim(0)


def test_both_ends_may_send_a_long_message_before_either_reads(world):
    near, far = world.pair(window=WINDOW)
    for _ in range(3):
        traffic.send_sizes(near, [LONG])
        world.far.run(traffic.send_sizes, far, [LONG])
        traffic.expect_sizes(near, [LONG])
        world.far.run(traffic.expect_sizes, far, [LONG])


def test_short_messages_around_a_long_one_keep_their_places_and_claim_nothing(world):
    reader, sizes = Reader(world, GiB), [8, 0, 5000, LONG, 0, 64]
    near, far = reader.pair()
    world.far.run(traffic.send_sizes, far, sizes)
    far.flush()
    assert reader.claimed() == LONG
    traffic.expect_sizes(near, sizes)


def test_a_long_message_behind_an_unread_one_of_several_records_is_taken_in(world):
    # No keepalive comes to make up for a wake-up that is lost.
    near, far = world.pair(server=world.near, window=256 * KiB, peer_timeout=3600)
    messages = [bytes(200_000), bytes(2048 * KiB)]
    for _ in range(world.scaled(60)):
        for message in messages:
            near.send(message, timeout=3 * world.slowdown)
        assert [len(far.recv()) for _ in messages] == list(map(len, messages))


@pytest.mark.parametrize("size", [0, 1, 24])
def test_a_long_message_needs_no_reader_behind_a_window_that_is_full_to_the_brim(world, size):
    near, far = world.pair(window=4 * KiB)
    count = 0
    with contextlib.suppress(bw.Timeout):
        while True:
            near.send(bytes(size), timeout=0)
            count += 1
    near.send(payload(2 * LONG), timeout=world.patience)
    assert [far.recv() for _ in range(count)] == [bytes(size)] * count
    assert far.recv() == payload(2 * LONG)


def test_a_connection_takes_in_one_long_message_at_a_time(world):
    reader = Reader(world, GiB)
    near, far = reader.pair()
    transfers = [far.isend(payload(LONG, seed)) for seed in range(3)]
    for seed, transfer in enumerate(transfers):
        transfer.wait()
        world.pause()
        assert not any(later.done() for later in transfers[seed + 1 :])
        assert reader.claimed() == LONG
        assert fingerprint(near.recv()) == fingerprint(payload(LONG, seed))


@pytest.mark.parametrize("read_ahead", [0, LONG - 1])
def test_a_message_that_does_not_fit_waits_for_its_reader(world, read_ahead):
    reader = Reader(world, read_ahead)
    near, far = reader.pair()
    writing = world.far.start(traffic.send_sizes, far, [LONG])
    assert not writing.done(2 * world.moment)
    assert reader.claimed() == 0
    traffic.expect_sizes(near, [LONG])
    writing.result()


@pytest.mark.parametrize("freed_by", ["recv", "close", "abort"])
def test_freed_room_goes_to_a_connection_that_waits(world, freed_by):
    reader = Reader(world, 2 * LONG)
    *served, (near, far) = [reader.pair() for _ in range(3)]
    for _, sender in served:
        world.far.run(traffic.send_sizes, sender, [LONG])
    writing = world.far.start(traffic.send_sizes, far, [LONG])
    assert not writing.done(2 * world.moment)
    assert reader.claimed() == 2 * LONG
    getattr(served[0][0], freed_by)()
    writing.result()
    assert reader.claimed() == 2 * LONG
    traffic.expect_sizes(near, [LONG])
    reader.wait_for_claim(LONG)


def test_with_no_room_left_other_connections_still_work(world):
    reader = Reader(world, LONG)
    (_, filler), (near, far) = reader.pair(), reader.pair()
    world.far.run(traffic.send_sizes, filler, [LONG])
    exchange(near, far)
    writing = world.far.start(traffic.send_sizes, far, [LONG, 2 * LONG])
    traffic.expect_sizes(near, [LONG, 2 * LONG])
    writing.result()
    assert reader.claimed() == LONG


def test_a_buffer_that_is_too_small_leaves_the_message(world):
    reader = Reader(world, GiB)
    near, far = reader.pair()
    world.far.run(traffic.send_sizes, far, [LONG])
    with pytest.raises(bw.BufferTooSmall) as caught:
        near.recv_into(bytearray(LONG - 1))
    assert caught.value.needed == reader.claimed() == LONG
    traffic.expect_sizes(near, [LONG])


def test_a_withdrawn_message_gives_its_room_back(world):
    size = world.scaled(64 * LONG)
    reader = Reader(world, size)
    near, far = reader.pair()

    def withdraw():
        transfer = far.isend(bytes(size))
        with contextlib.suppress(bw.Timeout):
            transfer.wait(timeout=0.001)
        return transfer.cancel()

    # If the whole message was taken in first, it has to be read.
    while not world.far.run(withdraw):
        assert len(near.recv()) == size
    world.far.run(traffic.send_sizes, far, [LONG])
    assert reader.claimed() == LONG
    traffic.expect_sizes(near, [LONG])
    reader.wait_for_claim(0)


@pytest.mark.parametrize(("ending", "error"), [("close", bw.Closed), ("abort", bw.PeerLost)])
def test_a_message_that_was_taken_in_outlives_its_sender(world, ending, error):
    near, far = Reader(world, GiB).pair()
    world.far.run(traffic.send_sizes, far, [8, LONG])
    far.flush()
    getattr(far, ending)()
    world.pause()
    traffic.expect_sizes(near, [8, LONG])
    with pytest.raises(error):
        near.recv()


def test_a_selector_counts_as_asking(world):
    near, far = Reader(world, 0).pair()
    selector = world.near.selector()
    selector.register(near)
    writing = world.far.start(traffic.send_sizes, far, [LONG] * 3)
    for seed in range(3):
        assert selector.select() == [near]
        assert fingerprint(near.recv(timeout=0)) == fingerprint(payload(LONG, seed))
    writing.result()


def isend_and_wait(conn, sizes):
    for seed, size in enumerate(sizes):
        conn.isend(payload(size, seed)).wait()


@pytest.mark.parametrize("send", [traffic.send_sizes, isend_and_wait])
def test_two_ends_that_stay_blocked_in_send_are_told_the_cure(world, caplog, send):
    ends = world.pair(server=world.near, window=WINDOW, read_ahead=0)
    writers = [world.near.start(send, end, [LONG]) for end in ends]
    wait_until(lambda: "both ends" in caplog.text, 5 + 3 * world.slowdown)
    record = next(it for it in caplog.records if "both ends" in it.getMessage())
    assert (record.name, record.levelno) == ("burstwire", logging.WARNING)
    assert "isend" in record.getMessage()
    for end in ends:
        traffic.expect_sizes(end, [LONG])
    assert [writer.result() for writer in writers] == [None, None]
