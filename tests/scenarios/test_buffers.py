"""Huge, odd and short-lived buffers, and readers that give up or never start."""

import ctypes
import mmap
import random
import time

import pytest

import burstwire as bw
from tests.support import traffic, usage
from tests.support.traffic import GiB, KiB, MiB, exchange, fingerprint, numbered, payload
from tests.support.world import heavy


@pytest.mark.parametrize(
    "size", [2**26 + 1, heavy(2**31 - 1), heavy(2**31), heavy(2**31 + 1), heavy(2**32 + 1)]
)
def test_huge_messages(world, size):
    sender = world.spawn()
    near, far = world.pair(server=sender)

    def send_twice():
        message = payload(size)
        far.send_many([message, message])
        return fingerprint(message)

    writing = sender.start(send_twice)
    assert near.next_size() == size
    first, buffer = fingerprint(near.recv()), bytearray(size)
    assert near.recv_into(buffer) == size
    assert first == fingerprint(buffer) == writing.result(300)


def test_numpy_arrays_of_any_layout_keep_their_order(world):
    import numpy as np

    near, far = world.pair()
    for rows in (3, 300):
        a = np.arange(rows * 200, dtype=np.float64).reshape(rows, 200)
        frozen = a.copy()
        frozen.flags.writeable = False
        views = [
            a,
            a.T,
            a[::2],
            a[:, ::-3],
            np.asfortranarray(a),
            frozen,
            a[:0],
            np.broadcast_to(a[0], (4, 200)),
        ]
        for view in [*views, np.array(2.5), np.zeros(3, dtype="i2,f8")]:
            near.send(view)
            near.send_parts([b"head", view])
            expected = memoryview(view).tobytes()
            assert [fingerprint(far.recv()) for _ in range(2)] == [
                fingerprint(expected),
                fingerprint(b"head" + expected),
            ]


def test_an_array_of_objects_is_refused(world):
    import numpy as np

    near, far = world.pair()
    objects = np.array([{}, "text", None, 4], dtype=object)
    for array in (objects, objects[::2], np.zeros(2, dtype=[("Offset", "i4"), ("thing", "O")])):
        with pytest.raises(TypeError, match="Python objects"):
            near.send(array)
    with pytest.raises(TypeError, match="Python objects"):
        near.recv_into(objects)
    for array in (np.zeros(2, dtype=[("Offset", "i4")]), np.zeros(1, dtype="datetime64[s]")):
        near.send(array)
        assert far.recv() == bytes(8)


def test_recv_into_a_numpy_array(world):
    import numpy as np

    near, far = world.pair()
    a = np.arange(12.0).reshape(3, 4)
    far.send(a.tobytes())
    for reordered in (np.zeros((4, 3)).T, np.zeros((3, 8))[:, ::2]):
        with pytest.raises(TypeError):
            near.recv_into(reordered)
    into = np.zeros((3, 4))
    assert near.recv_into(into) == a.nbytes
    assert into.tolist() == a.tolist()


def test_a_receive_that_times_out_half_way_lets_go_of_its_buffer(world):
    size, sender = 64 * MiB, world.spawn()
    near, far = world.pair(server=sender, window=256 * KiB, read_ahead=0)
    writing = sender.start(traffic.send_sizes, far, [size])
    assert near.next_size() == size
    sender.process.stop()
    buffer = bytearray(size)
    with pytest.raises(bw.Timeout):
        near.recv_into(buffer, timeout=world.moment)
    buffer[:] = bytes(size)
    sender.process.resume()
    assert fingerprint(near.recv()) == fingerprint(payload(size))
    writing.result()
    assert buffer.count(0) == size


@pytest.mark.parametrize(("size", "timeout"), [(64 * MiB, 0.001), heavy(GiB, 0.01)])
@pytest.mark.parametrize("call", ["recv", "recv_into"])
def test_a_loop_of_short_timeouts_completes(world, call, size, timeout):
    near, far = world.pair(read_ahead=0)
    writing, buffer = world.far.start(traffic.send_sizes, far, [size]), bytearray(size)
    assert near.next_size() == size
    timeouts = 0
    while True:
        try:
            if call == "recv":
                buffer = near.recv(timeout=timeout)
            else:
                assert near.recv_into(buffer, timeout=timeout) == size
            break
        except bw.Timeout:
            timeouts += 1
    assert fingerprint(buffer) == fingerprint(payload(size))
    assert timeouts > 0
    writing.result()


def test_receives_that_give_up_at_random_lose_nothing(world):
    near, far = world.pair(window=64 * KiB)
    count, draw, buffer = 100_000, random.Random(0), bytearray(200 * KiB)

    def size_of(number):
        return 200 * KiB if number % 500 == 0 else 8

    def write():
        for number in range(count):
            far.send(numbered(number, size_of(number)))
            if number % 200 == 0:
                time.sleep(0.0002)

    calls = [
        lambda timeout: [near.recv(timeout=timeout)],
        lambda timeout: [buffer[: near.recv_into(buffer, timeout=timeout)]],
        lambda timeout: near.recv_many(5, timeout=timeout),
    ]
    writing, number, timeouts = world.far.start(write), 0, 0
    while number < count:
        try:
            messages = draw.choice(calls)(draw.choice([0, 0.00001, 0.0001]))
        except bw.Timeout:
            messages, timeouts = [], timeouts + 1
        for message in messages:
            assert fingerprint(message) == fingerprint(numbered(number, size_of(number)))
            number += 1
    writing.result()
    assert timeouts > 0
    exchange(near, far)


@pytest.mark.parametrize("largest", [16, 10 * KiB, MiB])
def test_a_reader_that_never_reads_bounds_the_memory_of_both_sides(world, largest):
    sides = writer, _ = world.spawn(), world.spawn()
    conn, _ = world.pair(*sides)
    window = conn.limits.window

    def flood():
        data, sizes, total = memoryview(bytes(largest)), traffic.mixed_sizes(1000, largest), 0
        while total < 64 * window:
            for size in sizes:
                conn.send(data[:size], timeout=0.3)
                total += size + 1

    before = [side.run(usage.resident) for side in sides]
    with pytest.raises(bw.Timeout):
        writer.run(flood)
    for side, resident in zip(sides, before, strict=True):
        assert side.run(usage.resident) - resident < 3 * window + largest


@pytest.mark.parametrize("size", [4 * KiB, MiB, 16 * MiB])
def test_a_new_mapping_at_an_old_address_sends_fresh_bytes(world, size):
    libc, map_fixed = ctypes.CDLL(None), 0x10
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    near, far = world.pair()
    reading = world.far.start(traffic.expect_sizes, far, [size] * 3)
    with mmap.mmap(-1, size) as region:
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | map_fixed
        for seed in range(3):
            assert libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address
            region[:] = payload(size, seed)
            near.send(region)
    reading.result()
