"""The unfinished calls in one direction of a connection, which a stopped event loop must not hold up."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from burstwire import _core
from burstwire.aio._reactor import current, deadline_after


class Direction:
    """A call keeps its turn until its own task ends it, which that of a stopped loop may never do."""

    __slots__ = ("_loops",)

    def __init__(self) -> None:
        self._loops: dict[_core.Operation, asyncio.AbstractEventLoop] = {}

    def take_over(self) -> None:
        """Ends the calls of a loop that is closed, or that has stopped while another one runs here."""
        if not self._loops:
            return
        here = asyncio._get_running_loop()
        # Each call comes through here first, so the newest one's loop is that of them all.
        try:
            if next(reversed(self._loops.values()), here) is here:
                return
        except RuntimeError:
            pass  # The collector, on any thread, has just ended a task of a closed loop.
        for operation, loop in self._loops.copy().items():
            if loop.is_closed() or (here is not None and not loop.is_running()):
                operation.abandon()
                self._loops.pop(operation, None)

    def run(self, operation: _core.Operation, timeout: float | None) -> Awaitable[Any]:
        try:
            if self._loops:
                self.take_over()
            return current().finish(operation, deadline_after(timeout), loops=self._loops)
        except BaseException:
            # The traceback would keep it, and so its turn.
            operation.cancel()
            raise
