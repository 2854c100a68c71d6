"""Promises 2, 3 and 4: who owns a buffer, what a timeout leaves behind, and the window."""

import itertools
import random
import time

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import PART, KiB, MiB, exchange, fingerprint, numbered, payload

WINDOW = 256 * KiB

SENDS = {
    "send": lambda conn, buffer, **options: conn.send(buffer, **options),
    "send_parts": lambda conn, buffer, **options: conn.send_parts([b"", buffer], **options),
    "send_many": lambda conn, buffer, **options: conn.send_many([buffer], **options),
}
RECEIVES = {
    "recv": lambda conn, **options: conn.recv(**options),
    "recv_into": lambda conn, **options: conn.recv_into(bytearray(10), **options),
    "recv_many": lambda conn, **options: conn.recv_many(10, **options),
    "next_size": lambda conn, **options: conn.next_size(**options),
}


@pytest.mark.parametrize("call", SENDS)
def test_a_buffer_is_free_once_the_send_returns(world, call):
    near, far = world.pair(window=WINDOW)
    sizes = [1, 64, 5000, PART, WINDOW - 1000, 4 * WINDOW] * 2
    reading = world.far.start(traffic.expect_sizes, far, sizes)
    for seed, size in enumerate(sizes):
        buffer = bytearray(payload(size, seed))
        SENDS[call](near, buffer)
        buffer[:] = bytes(size)
        buffer.clear()  # A BufferError if the library still holds a view.
    reading.result()


def test_nothing_writes_to_the_buffer_of_a_receive_that_timed_out(world):
    near, far = world.pair(window=WINDOW, read_ahead=0)
    size = world.scaled(8 * MiB)
    message, abandoned = payload(size), []
    writing = world.far.start(traffic.send_sizes, far, [size])
    assert near.next_size() == size
    for _ in range(3):
        buffer = bytearray(size)
        try:
            near.recv_into(buffer, timeout=0.0002)
        except bw.Timeout:
            buffer[:] = bytes(size)
            abandoned.append(buffer)
        else:
            break
    else:
        buffer = near.recv()
    assert fingerprint(buffer) == fingerprint(message)
    writing.result()
    assert abandoned, "a message of many windows crossed in 200 microseconds"
    assert [buffer.count(0) for buffer in abandoned] == [size] * len(abandoned)


@pytest.mark.parametrize("call", RECEIVES)
def test_a_receive_waits_as_long_as_it_is_told(world, pair, call):
    near, far = pair
    for timeout in (0, world.moment):
        started = time.monotonic()
        with pytest.raises(bw.Timeout):
            RECEIVES[call](near, timeout=timeout)
        assert timeout <= time.monotonic() - started < timeout + 2 * world.slowdown
    exchange(near, far)


def test_a_timeout_of_zero_succeeds_when_there_is_no_need_to_wait(pair):
    near, far = pair
    near.flush(timeout=0)
    near.send(b"out", timeout=0)
    assert far.recv() == b"out"
    far.send(b"in")
    far.flush()
    assert near.next_size(timeout=0) == 2
    assert near.recv(timeout=0) == b"in"


def test_polling_alone_receives_a_large_message(world):
    near, far = world.pair(window=WINDOW)
    writing = world.far.start(traffic.send_sizes, far, [4 * WINDOW])
    assert fingerprint(traffic.recv_in_slices(near, 0)) == fingerprint(payload(4 * WINDOW))
    writing.result()


@pytest.mark.parametrize("size", [64, 100 * KiB, 4 * WINDOW])
@pytest.mark.parametrize("call", SENDS)
def test_a_send_that_times_out_delivers_nothing(world, call, size):
    near, far = world.pair(window=WINDOW)
    accepted = []
    for number in range(2 * WINDOW):
        try:
            SENDS[call](near, numbered(number, size), timeout=world.moment)
        except bw.Timeout:
            break
        accepted.append(fingerprint(numbered(number, size)))
    assert (len(accepted) - 1) * size <= 2 * WINDOW
    reading = world.far.start(lambda: [fingerprint(message) for message in far])
    near.send(b"after")
    near.shutdown()
    assert reading.result() == [*accepted, fingerprint(b"after")]


def test_send_many_says_how_many_went_before_its_timeout(world):
    near, far = world.pair(window=WINDOW)
    messages = [numbered(number, 10_000) for number in range(100)]
    with pytest.raises(bw.Timeout) as caught:
        near.send_many(messages, timeout=world.moment)
    sent = caught.value.sent
    assert 0 < sent < 100
    reading = world.far.start(traffic.expect_numbered, far, 100, 10_000)
    near.send_many(messages[sent:])
    reading.result()
    exchange(near, far)


def test_a_reader_that_has_begun_a_withdrawn_message_gets_the_next_one(world):
    near, far = world.pair(window=WINDOW)
    size = world.scaled(64 * MiB)

    def withdraw():
        message = bytes(size)
        with pytest.raises(bw.Timeout):
            far.send(message, timeout=0.001)
        far.send(b"second")

    writing = world.far.start(withdraw)
    buffer = bytearray(size)
    assert buffer[: near.recv_into(buffer)] == b"second"
    writing.result()


def test_racing_timeouts_on_both_sides_agree_on_what_was_sent(world):
    near, far = world.pair(window=64 * KiB)
    sizes = traffic.mixed_sizes(world.scaled(400), 512 * KiB)
    timeouts = [0, 0.00005, 0.0003, 0.002]

    def read():
        draw, received = random.Random(1), []
        while True:
            try:
                received.append(fingerprint(far.recv(timeout=draw.choice(timeouts))))
            except bw.Timeout:
                time.sleep(draw.choice(timeouts))
            except bw.Closed:
                return received

    reading, draw, accepted = world.far.start(read), random.Random(2), []
    for seed, size in enumerate(itertools.cycle(sizes)):
        # It goes on until some sends have gone and some have timed out.
        if seed >= len(sizes) and 0 < len(accepted) < seed:
            break
        message = payload(size, seed)
        try:
            near.send(message, timeout=draw.choice(timeouts))
        except bw.Timeout:
            continue
        accepted.append(fingerprint(message))
    near.shutdown()
    assert reading.result() == accepted


@pytest.mark.parametrize(
    "sizes", [[4 * MiB - 16 * KiB], [4000] * 1000, [0] * 10_000], ids=["one", "many", "empty"]
)
def test_what_fits_the_window_needs_no_reader(pair, sizes):
    near, far = pair
    traffic.send_sizes(near, sizes)
    near.flush()
    near.shutdown()
    assert far.next_size() == sizes[0]


def test_both_ends_may_send_before_either_reads(world):
    near, far = world.pair(window=WINDOW)
    sizes = [WINDOW - 4 * KiB]
    # Reading returns the whole window, wherever the ring then stands.
    for _ in range(4):
        traffic.send_sizes(near, sizes)
        world.far.run(traffic.send_sizes, far, sizes)
        traffic.expect_sizes(near, sizes)
        world.far.run(traffic.expect_sizes, far, sizes)
        exchange(near, far)


def test_a_full_window_holds_the_sender_until_the_reader_reads(world):
    near, far = world.pair(window=WINDOW)
    count = 8 * WINDOW // 1000
    writing = world.near.start(traffic.send_numbered, near, count, 1000)
    assert not writing.done(2 * world.moment)
    assert near.stats()["bytes_sent"] <= 2 * WINDOW
    world.far.run(traffic.expect_numbered, far, count, 1000)
    writing.result()


def test_empty_messages_are_charged_too(world):
    near, _ = world.pair(window=4096)
    with pytest.raises(bw.Timeout):
        near.send_many([b""] * 100_000, timeout=world.moment)


def test_a_full_connection_does_not_hold_up_its_neighbour(world):
    ours, listener = world.near.endpoint(window=WINDOW), world.far.listen()
    full, _ = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
    near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
    traffic.fill(full, 10_000, world.moment)
    reading = world.far.start(traffic.expect_sizes, far, [4 * WINDOW])
    traffic.send_sizes(near, [4 * WINDOW])
    reading.result()
