"""A call that runs out of memory raises `MemoryError`, loses nothing and holds nothing."""

import asyncio
import itertools
import resource
import types
from pathlib import Path

import pytest

import burstwire as bw
from burstwire import aio
from tests.support import needs, peer
from tests.support.traffic import KiB, MiB, exchange, numbered

try:
    import _testcapi
except ImportError:
    _testcapi = None

#: Sizes that need an `int` of their own: one for the ready path, and one that takes an operation.
SIZES = [1000, 100 * KiB]


def connected(transport, **options):
    with bw.listen("127.0.0.1:0", transport=transport, **options) as listener:
        return bw.connect(listener.address, transport=transport, **options), listener.accept()


class Failing:
    """Makes calls in which Python's allocation number `nth` fails. Any more that follow it succeed."""

    def __init__(self, nth, loop):
        self._span, self._loop = (nth, nth + 1), loop

    def __call__(self, function, *args):
        """The result, or the `MemoryError`."""
        span, result = self._span, None
        _testcapi.set_nomemory(*span)
        try:
            result = function(*args)
        except MemoryError as error:
            result = error
        finally:
            _testcapi.remove_mem_hooks()
        return result

    def in_task(self, function, *args):
        """The allocations of the event loop, between the task's steps, do not fail."""
        results = []

        async def call():
            # The list has its place beforehand.
            results[0] = await function(*args)

        @types.coroutine
        def steps(coroutine):
            results.append(None)
            while not isinstance(step := self(next, coroutine, results), MemoryError) and step is not results:
                yield step
            return step if isinstance(step, MemoryError) else results[0]

        async def main():
            return await steps(call().__await__())

        return self._loop.run_until_complete(main())


def fail_each_allocation(transport, face):
    near, far = connected(transport)
    loop, conn = asyncio.new_event_loop(), aio.Connection(near) if face == "asyncio" else near
    selector = aio.Selector() if face == "asyncio" else bw.Selector()
    selector.register(conn)
    if face == "asyncio":
        # The first wait calls the loop's `add_reader`, in which CPython 3.11 can lose a `MemoryError`.
        loop.run_until_complete(conn.flush())
    failures = 0
    for nth, size in itertools.product(range(40), SIZES):
        fail = Failing(nth, loop)
        attempt = fail.in_task if face == "asyncio" else fail
        message, buffer = numbered(nth, size), bytearray(size)

        def arrive(count=1, message=message):
            far.send_many([message] * count)
            far.flush()

        def has_failed(result):
            nonlocal failures
            failures += isinstance(result, MemoryError)
            return isinstance(result, MemoryError)

        for call, args, expected in [(conn.recv, (), message), (conn.recv_into, (buffer,), size)]:
            arrive()
            result = attempt(call, *args)
            assert (near.recv(timeout=0) == message) if has_failed(result) else (result == expected)

        arrive(20)
        result = attempt(conn.recv_many, 20)
        taken = [] if has_failed(result) else result
        assert taken + [near.recv(timeout=0) for _ in range(20 - len(taken))] == [message] * 20

        arrive()
        for call, expected in [(conn.next_size, size), (selector.select, [conn])]:
            result = attempt(call)
            assert has_failed(result) or result == expected
        assert near.recv(timeout=0) == message

        for call, args, expected in [(conn.irecv, (), message), (conn.irecv_into, (buffer,), size)]:
            arrive()
            if has_failed(transfer := fail(call, *args)):
                transfer = call(*args)
            result = fail(transfer.wait)
            assert has_failed(result) or result == expected
            assert transfer.wait() == expected

        for call, argument in [(conn.send, buffer), (conn.send_parts, [buffer, b""])]:
            if not has_failed(attempt(call, argument)):
                assert far.recv() == buffer
        if not has_failed(transfer := fail(conn.isend, buffer)):
            assert far.recv() == buffer
            transfer.wait()
        has_failed(attempt(conn.flush))

        result = attempt(conn.send_many, [b"x"] * 600 + [buffer])
        for _ in range(getattr(result, "sent", 0) if has_failed(result) else 601):
            far.recv()

        for call in (conn.stats, conn.__repr__):
            has_failed(fail(call))
        exchange(near, far)
        buffer.clear()  # This raises if anything still holds it.
    return failures


@pytest.mark.parametrize("face", ["sync", "asyncio"])
@pytest.mark.parametrize("transport", ["shm", "udp"])
def test_each_of_pythons_allocations_fails_in_turn(spawn, transport, face):
    needs.require(_testcapi is not None, "needs Python's _testcapi module")
    assert spawn().run(fail_each_allocation, transport, face) > 20


def with_spare(spare, function, *args):
    """What the call returns, or its `MemoryError`, when the address space may grow by `spare` bytes."""
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (size + spare, limits[1]))
    try:
        return function(*args)
    except MemoryError as error:
        return error
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_out_in_recv_many(transport):
    near, far = connected(transport)
    far.send_many([numbered(number) for number in range(200_000)])
    far.flush()
    batches, count = [None] * 200_000, 0

    def hoard():
        for index in itertools.count():
            batches[index] = near.recv_many(10**6, timeout=0)

    assert isinstance(with_spare(MiB, hoard), MemoryError)
    for message in itertools.chain.from_iterable(filter(None, batches)):
        assert message == numbered(count)
        count += 1
    assert near.recv(timeout=0) == numbered(count)


def run_out_in_parts(transport):
    near, far = connected(transport)
    for part in (bytearray(50), bytearray(500)):
        assert isinstance(with_spare(24 * MiB, near.send_parts, itertools.repeat(part)), MemoryError)
        part.clear()
    exchange(near, far)


def run_out_in_transfers(transport):
    near, far = connected(transport)

    def start_for_ever():
        while True:
            near.irecv()

    assert isinstance(with_spare(24 * MiB, start_for_ever), MemoryError)
    near.send(b"hello")
    assert far.recv() == b"hello"


@pytest.mark.parametrize("transport", ["shm", "udp"])
@pytest.mark.parametrize("function", [run_out_in_recv_many, run_out_in_parts, run_out_in_transfers])
def test_the_address_space_runs_out(transport, function):
    # With one arena, no thread has address space of its own to go on with.
    with peer.Process(env={"MALLOC_ARENA_MAX": "1"}) as process:
        process.run(function, transport)
