"""Each call keeps its timeout, heeds signals, lets others run, takes its turn, and does bounded work."""

import itertools
import operator
import signal
import threading
import time

import pytest

import burstwire as bw
from tests.support import peer
from tests.support.traffic import KiB, MiB, exchange


def discard(conn):
    return sum(1 for _ in conn)


@pytest.mark.transports("shm", "udp")
def test_recv_many_takes_a_bounded_amount(world):
    near, far = world.pair(window=16 * MiB)
    world.far.run(lambda: (far.send_many([bytes(64 * KiB)] * 200), far.flush()))
    counts = []
    while sum(counts) < 200:
        counts.append(len(near.recv_many(10**6)))
    assert 1 < max(counts) <= 1 + 4 * MiB // (64 * KiB)


@pytest.mark.transports("shm", "udp")
@pytest.mark.parametrize("call", ["send_many", "send_parts"])
def test_an_endless_iterable_keeps_the_timeout(world, call):
    near, far = world.pair(window=64 * KiB)
    reading = world.far.start(discard, far)
    sent = 0
    for timeout, item in itertools.product([0, 0.02], [b"", b"x" * 50]):
        with pytest.raises(bw.Timeout) as caught:
            getattr(near, call)(itertools.repeat(item), timeout=timeout)
        sent += getattr(caught.value, "sent", 0)
    near.shutdown()
    assert reading.result() == sent


@pytest.mark.transports("shm")
def test_endless_parts_end_at_the_largest_message(world):
    near, far = world.pair(max_message_size=MiB)
    with pytest.raises(bw.MessageTooLarge):
        near.send_parts(itertools.repeat(b"x" * 50))
    exchange(near, far)


@pytest.mark.transports("shm", "udp")
def test_many_parts_of_mixed_sizes_arrive_in_order(pair, world):
    near, far = pair
    parts = [bytes([number % 251]) * (number % 300) for number in range(40_000)]
    reading = world.far.start(far.recv)
    near.send_parts(parts)
    is_whole = reading.result() == b"".join(parts)
    assert is_whole


@pytest.mark.transports("shm", "udp")
def test_a_timeout_of_zero_sends_all_that_fits(pair):
    near, far = pair
    near.send_parts([b"x"] * 100_000, timeout=0)
    assert len(far.recv()) == 100_000
    near.send_many([b"x"] * 100_000, timeout=0)
    near.send_many(itertools.repeat(b"x", 10_000), timeout=0)


@pytest.mark.transports("shm", "udp")
@pytest.mark.parametrize("size", [48 * KiB, MiB])
def test_a_large_send_gets_its_turn_among_small_ones(world, size):
    near, far = world.pair(window=64 * KiB, read_ahead=0)
    stop = threading.Event()

    def send_small():
        while not stop.is_set():
            near.send(bytes(KiB))

    def count_before_large():
        for count, message in enumerate(far):
            if len(message) == size:
                return count
            time.sleep(0.001)

    small = world.near.start(send_small)
    peer.wait_until(lambda: near.stats()["messages_sent"] > 32)
    large = world.near.start(near.send, bytes(size))
    assert world.far.run(count_before_large) < 2000
    large.result()
    stop.set()
    reading = world.far.start(discard, far)
    small.result()
    near.shutdown()
    reading.result()


@pytest.mark.transports("shm", "udp")
@pytest.mark.parametrize("call", ["send", "send_many"])
def test_a_flush_waits_for_an_earlier_send(world, call):
    near, far = world.pair(window=64 * KiB, read_ahead=0)
    sending = world.near.start(getattr(near, call), bytes(MiB) if call == "send" else [bytes(MiB)])
    assert far.next_size() == MiB
    with pytest.raises(bw.Timeout):
        near.flush(timeout=world.moment)
    flushing = world.near.start(near.flush)
    assert len(far.recv()) == MiB
    sending.result()
    flushing.result()


@pytest.mark.transports("shm", "udp")
def test_a_selector_does_not_report_what_another_call_is_receiving(world):
    sender = world.spawn()
    near, far = world.pair(server=sender, window=64 * KiB, read_ahead=0)
    sender.start(lambda: far.send(bytes(MiB)))
    assert near.next_size() == MiB
    sender.process.stop()
    selector, receiving = world.near.selector(), world.near.start(near.recv)
    assert not receiving.done(world.moment)
    selector.register(near)
    assert selector.select(timeout=world.moment) == []
    sender.process.resume()
    assert len(receiving.result()) == MiB


class Alarm(Exception):
    pass


def raise_alarm(*_):
    raise Alarm


def empty_messages(work):
    return map(bytes, map(operator.not_, work))


#: Loops in C, which run no bytecode and never have to wait. Each round takes one item of `work`.
LOOPS = {
    "iteration": lambda conn, work: list(zip(work, conn, strict=False)),
    "recv_many": lambda conn, work: list(map(conn.recv_many, map(bool, work))),
    "send_many": lambda conn, work: conn.send_many(empty_messages(work)),
    "send_parts": lambda conn, work: conn.send_parts(empty_messages(work)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_in_c_lets_threads_and_signal_handlers_run(spawn, name):
    count = 100_000

    def is_interrupted_early():
        with bw.listen("127.0.0.1:0") as listener:
            near, far = bw.connect(listener.address), listener.accept()
        far.send_many([b"x"] * count)
        far.flush()
        work = map(sum, itertools.repeat(range(300), count))
        signal.signal(signal.SIGUSR1, raise_alarm)
        begun = threading.Lock()
        begun.acquire()
        # The signal comes only if the thread gets the interpreter during the loop.
        threading.Thread(target=lambda: begun.acquire() and signal.raise_signal(signal.SIGUSR1)).start()
        try:
            begun.release()
            LOOPS[name](near, work)
        except Alarm:
            return next(work, None) is not None

    assert spawn().run(is_interrupted_early)
