"""How tasks wait: on one descriptor per event loop."""

import asyncio
import contextvars
import math
import time
import weakref
from collections.abc import Callable, Sized
from typing import Any, TypeVar

from burstwire import _core

T = TypeVar("T")

#: Seconds between looks at the waits whose wake-up another peer could have cleared.
_SWEEP = 5.0

_DONE, _BLOCKED = _core.Progress.DONE, _core.Progress.BLOCKED
_PAUSED_IN_GRACE = _core.Progress.PAUSED_IN_GRACE

# A loop keeps its reactor alive, as a reader, until it closes. The reactor keeps the loop's id from reuse.
_reactors: "weakref.WeakValueDictionary[int, Reactor]" = weakref.WeakValueDictionary()


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else _core.check_timeout(timeout) + time.monotonic()


def current() -> "Reactor":
    loop = asyncio.get_running_loop()
    if (reactor := _reactors.get(id(loop))) is None:
        reactor = _reactors[id(loop)] = Reactor(loop)
    return reactor


async def result_of(transfer: _core.Transfer[T]) -> T:
    """What `await transfer` runs. The task takes none of the transfer's steps, so it is safe to cancel."""
    await current().until(transfer, transfer.done, math.inf)
    return transfer.wait()


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


async def _suspend(future: "asyncio.Future[None]", deadline: float) -> None:
    """Until the future is woken or the deadline is near: a loop's timers may be coarse."""
    if deadline == math.inf:
        return await future
    timer = future.get_loop().call_later(deadline - time.monotonic(), _wake, future)
    try:
        await future
    finally:
        timer.cancel()


class Reactor:
    """Its callbacks only wake tasks. Bytes move in a task's own step, where no cancellation can intervene."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._core = loop, _core.Reactor()
        self._waiters: dict[int, asyncio.Future[None]] = {}
        self._polling = self._sweeping = self._probing = False
        # The callbacks outlive the task that starts them, and must not keep its context.
        self._context = contextvars.Context()
        self._context.run(loop.add_reader, self._core.fileno(), self._on_readable)
        # Only asyncio's own loops show their queue. On others, our own tasks are all that we know of.
        self._runnable: Sized = getattr(loop, "_ready", ())
        self._resuming = 0

    def must_yield(self) -> bool:
        """Whether the loop has not turned for a whole slice. If so, the caller awaits `pause`."""
        if not _core.slice_is_spent():
            return False
        if self._probing:
            return True
        # The task may have been suspended elsewhere for most of that time. The next slice will tell.
        self._loop.call_soon(self._end_probe, context=self._context)
        self._probing = True
        _core.begin_slice()
        return False

    def _end_probe(self) -> None:
        self._probing = False

    async def pause(self) -> None:
        await asyncio.sleep(0)
        _core.begin_slice()

    async def finish(
        self,
        operation: _core.Operation,
        deadline: float,
        recheck: float = math.inf,
        loops: dict[_core.Operation, asyncio.AbstractEventLoop] | None = None,
    ) -> Any:
        """Run an operation to its end, looking at it at least every `recheck` seconds.

        Meanwhile it is listed in `loops`, with this loop.
        """
        try:
            if loops is not None:
                loops[operation] = self._loop
            if self.must_yield():
                await self.pause()
            while True:
                may_wait = time.monotonic() < deadline
                # This comes first, because nothing may fail once the operation has taken effect.
                self._keep_polling()
                progress = operation.advance(self._core if may_wait else None, self._is_idle())
                if progress == _DONE or not (may_wait or progress == _PAUSED_IN_GRACE):
                    return operation.result(progress == _DONE)
                if progress == _BLOCKED:
                    await self._wait(operation.token, min(deadline, time.monotonic() + recheck))
                else:
                    await self.pause()
        except BaseException:
            operation.cancel()
            raise
        finally:
            if loops:
                loops.pop(operation, None)

    async def until(
        self,
        awaited: _core.Flag | _core.Selector | _core.Transfer[Any],
        attempt: Callable[[], T | None],
        deadline: float,
    ) -> T | None:
        """The first true result of `attempt`, which is tried whenever `awaited` changes."""
        if self.must_yield():
            await self.pause()
        while not (result := attempt()) and time.monotonic() < deadline:
            self._keep_polling()
            token = self._core.watch(awaited)
            try:
                if result := attempt():
                    break
                await self._wait(token, deadline)
            finally:
                self._core.forget(token)
        return result

    def _is_idle(self) -> bool:
        return not self._resuming and len(self._runnable) <= self._polling + self._probing

    async def _wait(self, token: int, deadline: float) -> None:
        try:
            future = self._waiters[token] = self._loop.create_future()
            try:
                self._keep_polling()
                if not self._sweeping:
                    self._schedule_sweep()
                await _suspend(future, deadline)
            finally:
                if self._waiters.pop(token, None) is None:
                    self._resuming -= 1
        finally:
            self._core.forget(token)
        _core.begin_slice()

    def _keep_polling(self) -> None:
        """Every `watch` takes the endpoints back from their threads, and only `poll` returns them."""
        if self._waiters and not self._polling and not self._loop.is_closed():
            self._loop.call_soon(self._poll, context=self._context)
            self._polling = True

    def _poll(self) -> None:
        self._polling = False
        if (tokens := self._core.poll(self._is_idle())) is None:
            return
        for token in tokens:
            if (future := self._waiters.pop(token, None)) is not None:
                self._resuming += 1
                _wake(future)
        self._keep_polling()

    def _on_readable(self) -> None:
        self._core.acknowledge()
        if not self._polling:
            self._poll()

    def _schedule_sweep(self) -> None:
        self._sweeping = False
        if self._waiters:
            self._loop.call_later(_SWEEP, self._sweep, context=self._context)
            self._sweeping = True

    def _sweep(self) -> None:
        self._core.sweep()
        self._schedule_sweep()
