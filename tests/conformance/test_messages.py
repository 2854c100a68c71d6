"""Promise 1, and the calls that move messages."""

import array
import ctypes
import mmap

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import PART, KiB, MiB, exchange, fingerprint, numbered, payload


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def both_ways(world, near, far, sizes):
    reading = world.far.start(traffic.expect_sizes, far, sizes)
    traffic.send_sizes(near, sizes)
    reading.result()
    writing = world.far.start(traffic.send_sizes, far, sizes)
    traffic.expect_sizes(near, sizes)
    writing.result()
    exchange(near, far)


def test_every_small_size(world, pair):
    both_ways(world, *pair, range(world.scaled(2400)))


def test_sizes_around_each_threshold(world, pair):
    near, far = pair
    mtu = near.mtu or 1024
    sizes = [*around(*(1 << n for n in range(21)), 3 * PART), *range(mtu - 80, mtu + 2)]
    both_ways(world, near, far, sizes)


def test_sizes_around_the_window(world):
    window = 256 * KiB
    both_ways(world, *world.pair(window=window), [*around(window // 2, window, 2 * window), 10 * window])


def test_the_smallest_window(world):
    both_ways(world, *world.pair(window=4096), [0, *around(2048, 4096, PART), *[100] * 200])


def test_a_message_of_several_default_windows(world, pair):
    near, far = pair
    reading = world.far.start(traffic.expect_sizes, far, [20 * MiB + 1, 1])
    traffic.send_sizes(near, [20 * MiB + 1, 1])
    reading.result()


def test_a_long_stream_arrives_once_and_in_order(world, pair):
    near, far = pair
    count = world.scaled(50_000)
    writing = world.far.start(lambda: (traffic.send_numbered(far, count), far.shutdown()))
    assert list(near) == [numbered(number) for number in range(count)]
    writing.result()


def test_mixed_sizes_in_both_directions_at_once(world, pair):
    near, far = pair
    sizes = traffic.mixed_sizes(world.scaled(400), 300 * KiB)
    jobs = [
        world.far.start(traffic.send_sizes, far, sizes),
        world.far.start(traffic.expect_sizes, far, sizes),
        world.near.start(traffic.send_sizes, near, sizes),
    ]
    traffic.expect_sizes(near, sizes)
    for job in jobs:
        job.result()


def test_round_trips(world, pair):
    near, far = pair
    echoing = world.far.start(traffic.echo, far)
    traffic.round_trips(near, world.scaled(300))
    near.shutdown()
    assert echoing.result() == world.scaled(300)


@pytest.mark.transports("sim")
def test_the_simulated_faults_really_strike(world):
    ours, theirs = world.near.endpoint(), world.far.endpoint()
    listener = theirs.listen()
    near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
    both_ways(world, near, far, [2 * MiB])
    for stats in (ours.stats(), theirs.stats()):
        assert stats["resends"] > 0
        assert stats["bad_checksum"] > 0


def test_an_empty_message_is_not_the_end_of_the_stream(pair):
    near, far = pair
    far.send_many([b""] * 4)
    far.shutdown()
    assert near.next_size() == 0
    assert near.recv() == b""
    assert near.recv_into(bytearray()) == 0
    assert list(near) == [b"", b""]


def test_any_buffer_can_be_sent(pair):
    near, far = pair
    data = payload(48)
    with mmap.mmap(-1, 48) as mapped:
        mapped[:] = data
        buffers = [
            bytearray(data),
            memoryview(data)[5:20],
            memoryview(data).cast("I", (3, 4)),
            memoryview(data)[::2],
            memoryview(data)[::-1],
            array.array("d", [1.5, 2.5]),
            (ctypes.c_int16 * 3)(1, 2, 3),
            type("Subclass", (bytes,), {})(data),
            mapped,
        ]
        for buffer in buffers:
            near.send(buffer)
            received = far.recv()
            assert type(received) is bytes
            assert received == memoryview(buffer).tobytes()


def test_what_is_not_a_buffer_is_refused(pair):
    near, far = pair
    for wrong in ("text", 5, None, [1, 2]):
        with pytest.raises(TypeError, match=type(wrong).__name__):
            near.send(wrong)
        with pytest.raises(TypeError):
            near.send_parts([b"never sent", wrong])
    exchange(near, far)


def test_timeout_is_keyword_only(pair):
    near, _ = pair
    calls = [
        (near.send, b""),
        (near.recv,),
        (near.recv_into, bytearray()),
        (near.recv_many, 1),
        (near.flush,),
    ]
    for call, *args in calls:
        with pytest.raises(TypeError):
            call(*args, 0)


def test_max_message_size(world):
    near, far = world.pair(max_message_size=100_000)
    with pytest.raises(bw.MessageTooLarge, match="100"):
        near.send(bytes(100_001))
    with pytest.raises(bw.MessageTooLarge):
        near.send_parts([bytes(50_000), bytes(50_001)])
    both_ways(world, near, far, [100_000])


@pytest.mark.parametrize(
    "sizes",
    [[], [0, 0], [3, 0, 5], [7] * 3000, [PART - 1, 2, PART, 1], [10, MiB, 10]],
    ids=["none", "empty", "small", "many", "across-parts", "large"],
)
def test_send_parts_makes_one_message(pair, sizes):
    near, far = pair
    kinds = [bytes, bytearray, memoryview]
    parts = [kinds[n % 3](payload(size, n)) for n, size in enumerate(sizes)]
    near.send_parts(parts)
    assert fingerprint(far.recv()) == fingerprint(b"".join(parts))
    exchange(near, far)


@pytest.mark.parametrize("plain", [0, 1, 127, 128, 129, 256])
def test_send_many_goes_on_in_order_where_a_list_stops_being_short_bytes(world, pair, plain):
    near, far = pair
    messages = [b"%d" % number for number in range(plain)]
    messages += [bytearray(b"other"), b"plain again", payload(70_000, 1), b"last"]
    near.send_many(messages)
    assert [far.recv() for _ in messages] == messages


def test_send_many_makes_one_message_each(world, pair):
    near, far = pair
    sizes = traffic.mixed_sizes(100, 2 * PART)
    reading = world.far.start(traffic.expect_sizes, far, sizes)
    assert near.send_many([]) is None
    assert near.send_many([payload(size, seed) for seed, size in enumerate(sizes)]) is None
    reading.result()
    exchange(near, far)


@pytest.mark.parametrize(
    ("wrong", "error"), [("text", TypeError), (bytes(5001), bw.MessageTooLarge)], ids=["type", "size"]
)
def test_send_many_says_how_many_went_before_an_error(world, wrong, error):
    near, far = world.pair(max_message_size=5000)
    with pytest.raises(error) as caught:
        near.send_many([b"one", b"two", wrong, b"never"])
    near.shutdown()
    assert caught.value.sent <= 2
    assert world.far.run(list, far) == [b"one", b"two"][: caught.value.sent]


@pytest.mark.parametrize("size", [1, 5000, PART + 1, MiB])
def test_recv_into_fills_only_the_start_of_the_buffer(pair, size):
    near, far = pair
    message, buffer = payload(size), bytearray(b"\xaa" * (size + 20))
    far.send_many([message, message])
    assert near.recv_into(memoryview(buffer)[10:]) == size
    assert fingerprint(buffer) == fingerprint(b"\xaa" * 10 + message + b"\xaa" * 10)
    exact = bytearray(size)
    assert near.recv_into(exact) == size
    assert fingerprint(exact) == fingerprint(message)


def test_recv_into_counts_bytes_not_items(pair):
    near, far = pair
    far.send(array.array("d", [1.5, 2.5]))
    buffer = array.array("d", [0, 0, 9])
    assert near.recv_into(buffer) == 16
    assert buffer.tolist() == [1.5, 2.5, 9]


@pytest.mark.parametrize("size", [1, 5000, MiB])
def test_a_buffer_that_is_too_small_leaves_the_message(world, size):
    near, far = world.pair(window=256 * KiB)
    writing = world.far.start(traffic.send_sizes, far, [size, 3])
    for room in (0, size - 1):
        with pytest.raises(bw.BufferTooSmall, match=str(size)) as caught:
            near.recv_into(bytearray(room))
        assert caught.value.needed == size
    traffic.expect_sizes(near, [size, 3])
    writing.result()


def test_recv_into_needs_a_writable_contiguous_buffer(pair):
    near, far = pair
    far.send(b"kept")
    for wrong in (bytes(10), memoryview(bytearray(10)).toreadonly(), memoryview(bytearray(20))[::2], "x", 10):
        with pytest.raises(TypeError):
            near.recv_into(wrong)
    assert near.recv() == b"kept"


def test_next_size_takes_nothing(world):
    near, far = world.pair(window=256 * KiB)
    sizes = [5, 0, MiB, PART]
    writing = world.far.start(traffic.send_sizes, far, sizes)
    for seed, size in enumerate(sizes):
        assert near.next_size() == near.next_size() == size
        assert fingerprint(near.recv()) == fingerprint(payload(size, seed))
    writing.result()


def test_recv_many_waits_for_one_message_only(world, pair):
    near, far = pair
    waiting = world.near.start(near.recv_many, 100)
    assert not waiting.done(world.moment)
    far.send(b"alone")
    assert waiting.result() == [b"alone"]


def test_recv_many_takes_what_is_there_up_to_the_limit(pair):
    near, far = pair
    messages = [numbered(number) for number in range(10)]
    far.send_many(messages)
    far.flush()
    assert [near.recv_many(limit) for limit in (1, 4, 100)] == [messages[:1], messages[1:5], messages[5:]]


def test_recv_many_with_mixed_sizes(world, pair):
    near, far = pair
    sizes, received = traffic.mixed_sizes(world.scaled(200), 4 * PART), []
    writing = world.far.start(traffic.send_sizes, far, sizes)
    while len(received) < len(sizes):
        received += map(fingerprint, near.recv_many(16))
    assert received == [fingerprint(payload(size, seed)) for seed, size in enumerate(sizes)]
    writing.result()


@pytest.mark.parametrize(("ending", "error"), [("close", bw.Closed), ("abort", bw.PeerLost)])
def test_recv_many_keeps_an_error_for_the_next_call(world, pair, ending, error):
    near, far = pair
    far.send_many([b"a", b"b"])
    far.flush()
    getattr(far, ending)()
    world.pause()
    assert near.recv_many(10) == [b"a", b"b"]
    with pytest.raises(error):
        near.recv_many(10)


def test_connection_counters(pair):
    near, far = pair
    near.send(bytes(10))
    near.send_parts([bytes(PART), bytes(5)])
    near.send_many([b"", bytes(100)])
    far.send(b"abc")
    assert [len(far.recv()) for _ in range(4)] == [10, PART + 5, 0, 100]
    assert near.recv_into(bytearray(10)) == 3
    names = ["messages_sent", "bytes_sent", "messages_received", "bytes_received"]
    assert [near.stats()[name] for name in names] == [4, PART + 115, 1, 3]
    assert [far.stats()[name] for name in names] == [1, 3, 4, PART + 115]
    assert isinstance(near.stats()["passed_over"], dict)
