"""Many threads on one object, while the collector runs. With no GIL they truly run at once.

Each race has both ends in the far process, which can be killed if it deadlocks.
"""

import contextlib
import gc
import itertools
import os
import queue
import select
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support.peer import PATIENCE, wait_until
from tests.support.traffic import KiB, numbered

THREADS = 6

pytestmark = [
    pytest.mark.transports("shm", "udp", "tcp"),
    pytest.mark.parametrize("world", ["burstwire"], ids=["sync"], indirect=True),
]


def together(*functions):
    """Runs each on a thread of its own, from the same moment. Returns their results."""
    barrier, pool = threading.Barrier(len(functions)), ThreadPoolExecutor(len(functions))
    calls = [pool.submit(lambda function=function: (barrier.wait(), function())[1]) for function in functions]
    # The first failure is raised at once, since the others may be waiting for the thread that failed.
    pool.shutdown(wait=False)
    for call in as_completed(calls):
        call.result()
    return [call.result() for call in calls]


def each(function, count=THREADS):
    return [lambda index=index: function(index) for index in range(count)]


@contextlib.contextmanager
def meanwhile(function, pause=0.0):
    """Another thread calls it again and again."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(pause):
            function()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeating.result()


class Place:
    """An endpoint that connects to itself."""

    def __init__(self, address, options):
        self.address, self.options = address, options
        self.endpoint = bw.Endpoint(address, **options)
        self.listener = self.endpoint.listen()

    def pair(self):
        return self.endpoint.connect(self.listener.address), self.listener.accept()


def collect():
    """With no GIL every collection is a full one and stops all threads, so a pause follows it."""
    started = time.monotonic()
    gc.collect(0)
    time.sleep(3 * (time.monotonic() - started))


def run_race(race, address, options, collects):
    place, interval = Place(address, options), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with meanwhile(collect, 0.005) if collects else contextlib.nullcontext():
            race(place)
    finally:
        sys.setswitchinterval(interval)
        with contextlib.suppress(bw.Error):
            place.endpoint.close(timeout=0)
    assert "t" not in sys.abiflags or not sys._is_gil_enabled()


def run(world, race, collects=True):
    world.far.run(run_race, race, world.address, world.options | {"window": 64 * KiB}, collects)


def share_both_directions(place):
    sender, receiver = place.pair()
    count, sizes = 300, (8, 8, 8, 1 * KiB, 8, 8, 100 * KiB)
    sends = (
        sender.send,
        lambda message: sender.send(bytearray(message)),
        lambda message: sender.send_many([message]),
        lambda message: sender.send_parts([message[:3], message[3:]]),
        lambda message: sender.isend(message).wait(),
        sender.isend,
    )

    def message(number):
        return numbered(number, sizes[number % len(sizes)])

    def send_all():
        together(*each(lambda index: [sends[index](message(index * count + at)) for at in range(count)]))
        sender.shutdown()

    def receive(index):
        room, numbers = bytearray(max(sizes)), []
        take = (
            lambda: [receiver.recv()],
            lambda: receiver.recv_many(7),
            lambda: [room[: receiver.recv_into(room)]],
            lambda: [receiver.irecv().wait()],
            lambda: [room[: receiver.irecv_into(room).wait()]],
        )[index]
        with contextlib.suppress(bw.Closed):
            while True:
                for received in take():
                    numbers.append(int.from_bytes(received[:8], "little"))
                    assert received == message(numbers[-1])
        return numbers

    with meanwhile(lambda: (sender.stats(), receiver.stats(), receiver.at_eof()), 0.001):
        _, *taken = together(send_all, *each(receive, 5))
    assert sorted(itertools.chain(*taken)) == list(range(THREADS * count))
    for numbers, index in itertools.product(taken, range(THREADS)):
        from_one = [number for number in numbers if number // count == index]
        assert from_one == sorted(from_one)


def test_every_message_arrives_once_and_in_its_senders_order(world):
    run(world, share_both_directions)


def resize_after_each_call(place):
    (sender, receiver), idle = place.pair(), place.pair()
    pending = idle[0].irecv()

    def send():
        for _ in range(10):
            # Letting go of so many takes a while.
            parts = [bytearray(128) for _ in range(20_000)]
            sending = sender.isend_frames(parts)
            while not sending.done():
                time.sleep(1e-5)
            for part in reversed(parts):
                part.clear()

    # Each look at a transfer lets go of the buffers that its endpoint has finished with.
    with meanwhile(pending.done, 1e-5):
        _, lengths = together(send, lambda: [len(receiver.recv_frames()) for _ in range(10)])
    assert lengths == [20_000] * 10
    assert pending.cancel()


def test_a_buffer_can_be_resized_as_soon_as_its_call_has_returned(world):
    run(world, resize_after_each_call)


class Stops:
    """It is no message, and freeing it stops every other thread."""

    def __del__(self):
        gc.collect(0)


def change_a_list_that_is_being_sent(place):
    sender, receiver = place.pair()
    messages, numbers = [numbered(number) for number in range(300)], itertools.count()

    def change():
        number = next(numbers)
        messages[number % 200] = numbered(number, 16)
        messages[200:] = [numbered(number)] * (number % 200) + [Stops() for _ in range(number % 64 == 0)]

    def send():
        for _ in range(150):
            try:
                sender.send_many(messages)
            except TypeError as error:
                assert error.sent >= 200  # noqa: PT017
        sent = sender.stats()["messages_sent"]
        sender.shutdown()
        return sent

    def receive():
        return sum(message in (message[:8], message[:8] * 2) for message in receiver)

    with meanwhile(change), meanwhile(sender.stats):
        sent, intact = together(send, receive)
    assert intact == sent >= 150 * 200


def test_send_many_sends_whole_messages_from_a_list_that_changes(world):
    run(world, change_a_list_that_is_being_sent)


def change_an_object_that_is_being_sent(place):
    sender, receiver = place.pair()
    table, items, numbers = {}, [], itertools.count()

    def change():
        for number in itertools.islice(numbers, 100):
            if table.pop(str(number % 13), None) is None:
                table[str(number % 13)] = [number % 13]
            items[:] = [str(number)] * (number % 9)

    def send():
        for _ in range(5000):
            sender.send_object((table, items))
        sender.shutdown()

    def receive():
        for _ in range(5000):
            entries, texts = receiver.recv_object()
            assert all(value == [int(key)] for key, value in entries.items())
            assert all(text.isdigit() for text in texts)

    with meanwhile(change):
        together(send, receive)


def test_send_object_sends_a_small_object_that_changes(world):
    world.options.setdefault("secret", "objects need one")
    run(world, change_an_object_that_is_being_sent)


def wait_and_cancel(place):
    sender, receiver = place.pair()
    for number in range(30):
        transfer, message = receiver.irecv(), numbered(number, 100 * KiB if number % 2 else 8)

        def wait(transfer=transfer):
            with contextlib.suppress(InvalidState):
                return transfer.wait()

        def cancel(transfer=transfer, number=number):
            time.sleep(number % 5 * 1e-4)
            return transfer.cancel()

        sending, never_happened, *results = together(lambda m=message: sender.isend(m), cancel, *[wait] * 4)
        assert all(result is results[0] for result in results)
        assert (results[0] is None) == never_happened
        assert (results[0] or receiver.recv()) == message
        sending.wait()


def test_all_who_wait_for_a_transfer_agree_with_its_cancel(world):
    run(world, wait_and_cancel)


def connect_and_accept(place):
    count = 12

    def dial(index):
        for number in range(index * count, (index + 1) * count):
            pooled = bw.connect(place.listener.address, **place.options) if index % 2 else None
            with pooled or place.endpoint.connect(place.listener.address) as conn:
                conn.send(numbered(number))
                assert conn.recv() == numbered(number)

    def dial_all():
        with contextlib.closing(place.listener):
            together(*each(dial))

    def serve(_):
        served = []
        for conn in place.listener:
            with conn:
                served.append(conn.recv())
                conn.send(served[-1])
        return served

    with meanwhile(place.endpoint.stats, 0.001):
        _, *served = together(dial_all, *each(serve, 3))
    assert sorted(itertools.chain(*served)) == sorted(map(numbered, range(THREADS * count)))
    wait_until(lambda: place.endpoint.stats()["connections"] == 0)


def test_each_connection_is_accepted_once(world):
    run(world, connect_and_accept)


def close_an_endpoint_in_use(place):
    for round in range(10):
        endpoint = bw.Endpoint(place.address, **place.options)

        def use(index, endpoint=endpoint):
            made = []
            with contextlib.suppress(bw.Error):
                while True:
                    with endpoint.listen(index) as listener:
                        made += [endpoint.connect(listener.address), listener.accept()]
            return made

        def close(endpoint=endpoint, round=round):
            time.sleep(round * 0.002)
            with contextlib.suppress(bw.Error):
                endpoint.close()
            return []

        assert all(conn.closed for made in together(close, close, *each(use, 4)) for conn in made)
        bw.Endpoint(endpoint.address, **place.options).close()


def test_closing_an_endpoint_ends_every_call_and_frees_the_port(world):
    run(world, close_an_endpoint_in_use)


def close_a_listener_twice(place):
    for _ in range(10):
        listener = bw.listen(place.address, **place.options)
        rebinding = threading.Lock()

        def close(listener=listener, rebinding=rebinding):
            listener.close()
            with rebinding:
                bw.Endpoint(listener.address, **place.options).close()

        together(close, close, close)


def test_the_port_is_free_for_each_thread_that_has_closed_a_listener(world):
    run(world, close_a_listener_twice)


def share_a_selector(place):
    pairs, selector, count = [place.pair() for _ in range(THREADS)], bw.Selector(), 200
    quiet, taken = [receiver for _, receiver in pairs], queue.SimpleQueue()
    ready_peer, always_ready = place.pair()
    ready_peer.close()

    def send_all():
        together(*each(lambda index: [pairs[index][0].send(numbered(at)) for at in range(count)]))
        received = sorted(taken.get(timeout=PATIENCE) for _ in range(THREADS * count))
        selector.close()
        return received

    def serve(_):
        with contextlib.suppress(InvalidState):
            while True:
                for member in selector.select():
                    with contextlib.suppress(bw.Timeout, bw.Closed):
                        taken.put(member.recv(timeout=0))

    for _ in range(60):
        together(lambda: selector.register(always_ready), lambda: selector.unregister(always_ready))
        assert bool(select.select([selector], [], [], 0)[0]) == bool(selector.select(timeout=0))
    selector.unregister(always_ready)
    together(*each(lambda index: selector.register(quiet[index])))
    received, *_ = together(send_all, *each(serve, 3))
    assert received == sorted(map(numbered, [*range(count)] * THREADS))


def test_threads_share_a_selector(world):
    run(world, share_a_selector)


def ask_for_descriptors(place):
    for _ in range(10):
        (sender, receiver), selector = place.pair(), bw.Selector()
        selector.register(receiver)
        descriptors = set(together(*[receiver.fileno, selector.fileno] * 3))
        assert len(descriptors) == 2
        sender.send(b"wake")
        for descriptor in descriptors:
            assert select.select([descriptor], [], [], PATIENCE)[0]


def test_racing_calls_of_fileno_give_one_descriptor_that_works(world):
    run(world, ask_for_descriptors)


def select_when_readable(place):
    selector = bw.Selector()
    selector.register(place.listener)
    for _ in range(100):
        assert selector.select(timeout=0) == []
        with ThreadPoolExecutor(1) as pool:
            dialling = pool.submit(place.endpoint.connect, place.listener.address)
            assert select.select([selector], [], [], PATIENCE)[0]
            assert selector.select(timeout=0) == [place.listener]
        place.listener.accept(timeout=0).abort()
        dialling.result().abort()


def test_select_finds_a_listener_as_soon_as_the_descriptor_shows_it(world):
    run(world, select_when_readable, collects=False)


def drop_on_another_thread(place):
    for dropped in (0, 1):
        ends = list(place.pair())
        gone = weakref.ref(ends[dropped])
        # The connection manager, which made the object, goes to sleep.
        time.sleep(0.05)
        together(lambda ends=ends, dropped=dropped: ends.pop(dropped).closed)
        wait_until(lambda gone=gone: gone() is None, 3)
        with pytest.raises(bw.Closed):
            ends[0].recv(timeout=PATIENCE)


def test_a_dropped_connection_closes_without_the_collector(world):
    run(world, drop_on_another_thread, collects=False)


def fork_beside_traffic(place):
    sender, receiver = place.pair()

    def exchange():
        receiving = receiver.irecv_into(bytearray(8))
        sender.send_many([numbered(1)])
        assert receiving.wait() == 8

    with meanwhile(exchange), meanwhile(exchange), meanwhile(sender.stats):
        for _ in range(8):
            if not (child := os.fork()):
                try:
                    near, far = Place(place.address, place.options).pair()
                    receiving = far.irecv()
                    near.send(b"child")
                    os._exit(receiving.wait() != b"child")
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0


def test_a_child_that_was_forked_beside_busy_threads_can_connect(world):
    run(world, fork_beside_traffic)
