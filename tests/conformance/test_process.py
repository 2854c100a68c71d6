"""Promise 7: idling, Ctrl-C, threads and fork."""

import contextlib
import os
import queue
import signal
import threading
import time
import traceback

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support import traffic, usage
from tests.support.traffic import PART, KiB, MiB, exchange, fingerprint, numbered
from tests.support.world import REAL


@contextlib.contextmanager
def interrupted(world):
    """The body must block until a SIGINT ends it."""

    def fire():
        while requests.get():
            time.sleep(world.moment)
            os.kill(os.getpid(), signal.SIGINT)

    def handler(_, frame):
        # On a starved machine the signal can come before the body has begun.
        if any(outer.f_code is interrupted.__wrapped__.__code__ for outer, _ in traceback.walk_stack(frame)):
            requests.put(True)
        elif armed:
            raise KeyboardInterrupt

    armed, previous = True, signal.signal(signal.SIGINT, handler)
    requests, timer = queue.SimpleQueue(), threading.Thread(target=fire)
    requests.put(True)
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:  # noqa: PT012
            timer.start()
            yield caught
    finally:
        armed = False
        requests.put(False)
        timer.join()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - started < 3 * world.slowdown


@pytest.mark.transports(*REAL)
def test_an_idle_endpoint_uses_no_cpu_to_speak_of(world, pair):
    near, far = pair
    exchange(near, far)
    waiting = world.near.start(near.recv)
    world.pause()
    there = world.far.start(usage.cpu_share, time.sleep, 1)
    assert usage.cpu_share(time.sleep, 1) < 0.02 * world.slowdown
    assert there.result() < 0.02 * world.slowdown
    far.send(b"wake")
    assert waiting.result() == b"wake"


def test_ctrl_c_ends_a_receive(world, pair):
    near, far = pair
    calls = [
        near.recv,
        near.next_size,
        lambda: near.recv(timeout=world.patience),
        lambda: near.recv_into(bytearray(10)),
        lambda: near.recv_many(10),
        lambda: list(near),
    ]
    for call in calls:
        with interrupted(world):
            call()
    exchange(near, far)


def test_ctrl_c_ends_a_send_and_delivers_nothing(world):
    near, far = world.pair(window=64 * KiB)
    large = bytes(MiB)
    # The peer reads one long message ahead, so each later one blocks.
    near.send(numbered(0, MiB), timeout=world.patience)
    with interrupted(world):
        near.send(large)
    with interrupted(world):
        near.send_parts([b"head", large])
    with interrupted(world) as caught:
        near.send_many([large, b"never"])
    assert caught.value.sent == 0
    world.far.run(traffic.expect_numbered, far, 1, MiB)
    reading = world.far.start(far.recv)
    near.send(b"after")
    assert reading.result() == b"after"


def test_ctrl_c_ends_accept_and_select(world):
    listener, selector = world.near.listen(), world.near.selector()
    selector.register(listener)
    with interrupted(world):
        listener.accept()
    with interrupted(world):
        selector.select()
    exchange(world.far.connect(listener.address), world.near.accept(listener))


@pytest.mark.transports(*REAL)
def test_ctrl_c_ends_connect(world):
    address, endpoint = world.far.listen().address, world.near.endpoint()
    world.far.process.stop()
    with interrupted(world):
        endpoint.connect(address)
    with pytest.raises(bw.Timeout):
        endpoint.connect(address, timeout=world.moment)
    world.far.process.resume()
    assert world.near.own(endpoint.connect(address)).transport == world.transport


@pytest.mark.transports("udp", "tcp", "verbs")
def test_ctrl_c_ends_flush_and_close(world, pair):
    near, far = pair
    world.far.process.stop()
    near.send(b"late")
    with interrupted(world):
        near.flush()
    world.far.process.resume()
    assert far.recv() == b"late"
    world.far.process.stop()
    near.send(b"later")
    with interrupted(world):
        near.close()


def test_a_signal_handler_that_returns_does_not_end_the_wait(world, pair):
    near, far = pair
    previous = signal.signal(signal.SIGUSR1, lambda *_: far.send(b"handled"))
    timer = threading.Timer(world.moment, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    try:
        assert near.recv() == b"handled"
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("world", ["burstwire"], ids=["sync"], indirect=True)
def test_a_flush_in_a_signal_handler_does_not_wait_for_what_stands_behind_its_own_thread(world):
    near, far = world.pair(window=64 * KiB, read_ahead=0)
    near.send(bytes(60 * KiB))

    def handler(*_):
        near.flush(timeout=world.patience)
        assert len(far.recv()) == 60 * KiB

    def start_another_and_signal():
        near.isend(b"behind")
        os.kill(os.getpid(), signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, handler)
    timer = threading.Timer(world.moment, start_another_and_signal)
    timer.start()
    try:
        near.send(bytes(30 * KiB))
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)
    assert {far.recv(), far.recv()} == {bytes(30 * KiB), b"behind"}


def test_threads_share_the_sending_side(world):
    near, far = world.pair(window=256 * KiB)
    sizes = [8, 1000, 3 * PART, 64, 8 * PART] * world.scaled(8)

    def messages(thread):
        return [numbered(thread * 1000 + number, size) for number, size in enumerate(sizes)]

    reading = world.far.start(lambda: [(int.from_bytes(m[:8], "little"), fingerprint(m)) for m in far])
    for job in [world.near.start(lambda n=n: [near.send(m) for m in messages(n)]) for n in range(4)]:
        job.result()
    near.shutdown()
    received = reading.result()
    for thread in range(4):
        own = [mark for number, mark in received if number // 1000 == thread]
        assert own == [fingerprint(message) for message in messages(thread)]


def test_threads_share_the_receiving_side(world):
    near, far = world.pair(window=256 * KiB)
    sizes = [8, 1000, 3 * PART, 64, 8 * PART] * world.scaled(32)

    def read():
        return [(int.from_bytes(message[:8], "little"), fingerprint(message)) for message in near]

    readers = [world.near.start(read) for _ in range(4)]
    world.far.run(lambda: [far.send(numbered(number, size)) for number, size in enumerate(sizes)])
    far.shutdown()
    shares = [reader.result() for reader in readers]
    assert all(share == sorted(share) for share in shares)
    expected = [(number, fingerprint(numbered(number, size))) for number, size in enumerate(sizes)]
    assert sorted(item for share in shares for item in share) == expected


def test_a_call_behind_a_waiting_thread_keeps_its_own_timeout(world):
    near, far = world.pair(window=64 * KiB, read_ahead=0)
    reading, writing = world.near.start(near.recv), world.near.start(traffic.send_sizes, near, [MiB] * 2)
    assert near.stats()["messages_received"] == 0
    assert far.next_size() == MiB
    with pytest.raises(bw.Timeout):
        near.recv(timeout=world.moment)
    with pytest.raises(bw.Timeout):
        near.send(bytes(MiB), timeout=world.moment)
    far.send(b"reply")
    assert reading.result() == b"reply"
    world.far.run(traffic.expect_sizes, far, [MiB] * 2)
    writing.result()


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_closing_releases_the_threads_that_wait(world, ending):
    near, _ = world.pair(window=64 * KiB)
    waits = [world.near.start(near.recv), world.near.start(traffic.send_sizes, near, [MiB] * 3)]
    world.pause()
    getattr(near, ending)()
    for wait in waits:
        with pytest.raises(InvalidState):
            wait.result()


def test_closing_a_listener_releases_accept(world):
    listener = world.near.listen()
    waiting = world.near.start(listener.accept)
    world.pause()
    listener.close()
    with pytest.raises(InvalidState):
        waiting.result()


@pytest.mark.transports(*REAL)
def test_after_fork_inherited_objects_raise_and_new_ones_work(world):
    ours, theirs = world.near.listen(), world.far.endpoint()
    address, options, listener, selector = ours.address, world.options, theirs.listen(), world.far.selector()
    far, near = world.far.connect(address), world.near.accept(ours)
    near.send(b"for the parent")
    near.flush()

    def child():
        inherited = [
            lambda: far.send(b"from the child"),
            lambda: far.recv(timeout=0),
            lambda: listener.accept(timeout=0),
            lambda: theirs.connect(address),
            lambda: selector.select(timeout=0),
        ]
        for call in inherited:
            with pytest.raises(InvalidState, match="fork"):
                call()
        # These options are the parent's, whose shared endpoint must not be reused.
        with bw.connect(address, **options) as conn:
            conn.send(b"new")

    def fork():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            child()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    assert world.far.run(fork) == 0
    assert list(world.near.accept(ours)) == [b"new"]
    assert far.recv() == b"for the parent"
    exchange(near, far)
    exchange(world.near.connect(listener.address), world.far.accept(listener))
