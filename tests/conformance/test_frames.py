"""Frames and objects are messages like any other, and promise 8 says whose objects are unpickled."""

import contextlib
import ctypes
import pickle
import threading
import time

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import PART, KiB, exchange, fingerprint, payload

WINDOW = 256 * KiB
LONG = 4 * WINDOW
SHAPES = [[], [0], [0, 0, 1], [1, 63, 64, 65], [PART - 64], [PART], [100] * 2000, [3, LONG, 0, LONG + 1, 5]]
SIZES = pytest.mark.parametrize("size", [10, 2 * PART, LONG], ids=["short", "in parts", "long"])


@pytest.fixture
def pair(world):
    return world.pair(secret="sesame", window=WINDOW)


def frames_of(sizes):
    return [payload(size, seed) for seed, size in enumerate(sizes)]


def send_shapes(conn):
    for sizes in SHAPES:
        conn.send_frames(iter(frames_of(sizes)))


def expect_shapes(conn):
    for sizes in SHAPES:
        frames = conn.recv_frames()
        assert [*map(fingerprint, frames)] == [*map(fingerprint, frames_of(sizes))]
        for frame in frames:
            assert (type(frame), frame.format, frame.readonly) == (memoryview, "B", False)
            assert not frame or ctypes.addressof(ctypes.c_char.from_buffer(frame)) % 64 == 0


def parcel(size, seed=0):
    data = payload(size, seed)
    return {"seed": seed, "inside": data, "beside": pickle.PickleBuffer(bytearray(data))}


def check_parcel(received, size, seed=0):
    expected = fingerprint(payload(size, seed))
    assert (received["seed"], fingerprint(received["inside"])) == (seed, expected)
    assert fingerprint(received["beside"]) == expected


def send_parcel(conn, size, seed=0):
    conn.send_object(parcel(size, seed))


def expect_parcel(conn, size, seed=0):
    check_parcel(conn.recv_object(), size, seed)


class Bomb:
    def __reduce__(self):
        return int, ("not a number",)


def test_frames_keep_their_bounds_both_ways(world, pair):
    near, far = pair
    sending = world.far.start(send_shapes, far)
    expect_shapes(near)
    sending.result()
    receiving = world.far.start(expect_shapes, far)
    send_shapes(near)
    receiving.result()


@SIZES
def test_objects_cross_both_ways_in_order_with_other_messages(world, pair, size):
    near, far = pair

    def mirror(conn):
        conn.send(conn.recv())
        conn.send_object(conn.recv_object())
        conn.send_frames(conn.recv_frames())
        expect_parcel(conn, size)
        send_parcel(conn, size, 1)

    mirroring = world.far.start(mirror, far)
    transfers = (
        near.isend(b"a"),
        near.isend_object(None),
        near.isend_frames([b"b"]),
        near.isend_object(parcel(size)),
    )
    assert (near.recv(), near.recv_object(), near.recv_frames()) == (b"a", None, [b"b"])
    expect_parcel(near, size, 1)
    assert [transfer.wait() for transfer in transfers] == [None] * 4
    mirroring.result()


def test_objects_of_several_threads_do_not_mix(world, pair):
    near, far = pair

    def expect_all(conn):
        received = sorted((conn.recv_object() for _ in range(6)), key=lambda each: each["seed"])
        for seed, each in enumerate(received):
            check_parcel(each, WINDOW, seed)

    receiving = world.far.start(expect_all, far)
    for job in [world.near.start(send_parcel, near, WINDOW, seed) for seed in range(6)] + [receiving]:
        job.result()


def test_a_send_that_times_out_or_is_cancelled_delivers_nothing(world):
    near, far = world.pair(secret="sesame", window=WINDOW, read_ahead=0)
    with pytest.raises(bw.Timeout):
        near.send_object(parcel(LONG), timeout=world.moment)
    with pytest.raises(bw.Timeout):
        near.send_frames(frames_of([LONG, LONG]), timeout=0)
    assert near.isend_object(parcel(LONG)).cancel()
    receiving = world.far.start(expect_parcel, far, LONG, 1)
    send_parcel(near, LONG, 1)
    receiving.result()


@pytest.mark.parametrize("first", ["recv_object", "recv", "recv_into", "select"])
def test_a_message_that_another_call_has_begun_is_not_lost(world, first):
    near, far = world.pair(secret="sesame", window=WINDOW, read_ahead=0)
    size = world.scaled(32 * LONG) + LONG
    sending = world.far.start(lambda conn: [send_parcel(conn, size, seed) for seed in range(2)], far)

    def receive_in_short_tries():
        deadline = time.monotonic() + 3 * world.patience
        while time.monotonic() < deadline:
            with contextlib.suppress(bw.Timeout):
                return near.recv_object(timeout=0.001)
            if sending.done():
                sending.result()
        pytest.fail(f"it has not arrived: MTU {far.mtu}, sender {far.stats()}, receiver {near.stats()}")

    for seed in range(2):
        length = near.next_size()
        if first == "select":
            selector = world.near.selector()
            selector.register(near)
            selector.select()
        else:
            with pytest.raises(bw.Timeout):
                getattr(near, first)(*[bytearray(length)] * (first == "recv_into"), timeout=0)
        check_parcel(receive_in_short_tries(), size, seed)
    sending.result()


@SIZES
def test_a_message_of_another_kind_is_named_and_stays(world, pair, size):
    near, far = pair

    def send(conn):
        conn.send(b"")
        traffic.send_sizes(conn, [size])
        conn.send_frames(frames_of([size]))
        send_parcel(conn, size)

    def refuse(call, cure):
        for _ in range(2):
            with pytest.raises(ValueError, match=rf"It stays for {cure}\b") as caught:
                call()
            assert isinstance(caught.value, bw.Error)

    sending = world.far.start(send, far)
    for expected in (b"", payload(size)):
        refuse(near.recv_object, "recv")
        refuse(near.recv_frames, "recv")
        assert fingerprint(near.recv()) == fingerprint(expected)
    refuse(near.recv_object, "recv_frames")
    assert [*map(fingerprint, near.recv_frames())] == [fingerprint(payload(size))]
    refuse(near.recv_frames, "recv_object")
    expect_parcel(near, size)
    sending.result()
    assert near.stats()["messages_received"] == 4


def test_what_cannot_be_pickled_or_framed_sends_nothing(pair):
    near, far = pair
    for send in (near.send_object, near.isend_object):
        with pytest.raises(TypeError, match="pickle"):
            send([bytearray(LONG), threading.Lock()])
    for send in (near.send_frames, near.isend_frames):
        with pytest.raises(TypeError, match="not str"):
            send([bytes(LONG), "text"])
    exchange(near, far)


def test_an_object_that_is_too_large_sends_nothing(world):
    near, far = world.pair(secret="sesame", max_message_size=PART)
    with pytest.raises(bw.MessageTooLarge):
        send_parcel(near, PART)
    exchange(near, far)


def test_a_failure_to_unpickle_uses_up_only_that_message(world, pair):
    near, far = pair
    world.far.run(lambda conn: [conn.send_object(each) for each in (Bomb(), "next")], far)
    with pytest.raises(ValueError, match="not a number"):
        near.recv_object()
    assert near.recv_object() == "next"


def test_the_end_of_the_stream_ends_both_calls(pair):
    near, far = pair
    far.shutdown()
    for call in (near.recv_frames, near.recv_object):
        with pytest.raises(bw.Closed):
            call()


def test_without_a_secret_only_shared_memory_is_trusted(world):
    near, far = world.pair()
    far.send_object("hello")
    if near.transport == "shm" or "secret" in world.options:
        assert near.recv_object() == "hello"
    else:
        with pytest.raises(bw.AuthError, match="secret"):
            near.recv_object()
        assert pickle.loads(near.recv()[64:]) == "hello"
    far.send_frames([b"needs", b"none"])
    assert near.recv_frames() == [b"needs", b"none"]
