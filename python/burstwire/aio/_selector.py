"""Waiting for any of many connections and listeners in one task."""

import weakref
from types import TracebackType
from typing import Self

from burstwire import _core
from burstwire.aio._connection import Connection
from burstwire.aio._endpoint import Listener
from burstwire.aio._reactor import Reactor, current, deadline_after

Member = Connection | Listener


def _take_over(member: Member) -> None:
    if isinstance(member, Connection):
        member._receives.take_over()


class Selector:
    """Waits in one task for any of many connections and listeners.

    `register` each of them, and call `select` in a loop. A member is ready for as long as its `recv` or
    `accept` would return or raise at once, so `unregister` a connection when it has ended.
    """

    def __init__(self) -> None:
        self._native = _core.Selector()
        self._members: dict[int, Member] = {}
        self._last_used_by: weakref.ref[Reactor] | None = None

    def register(self, x: Member) -> None:
        """Watch `x`, a `Connection` or a `Listener` of `burstwire.aio`. Doing so twice is harmless."""
        if not isinstance(x, Connection | Listener):
            kind = f"{type(x).__module__}.{type(x).__name__}"
            raise TypeError(f"this selector watches a Connection or a Listener of burstwire.aio, not {kind}")
        self._members[id(x)] = x
        try:
            _take_over(x)
            self._native.add(id(x), x._sync._backlog.flag if isinstance(x, Listener) else x._sync)
        except BaseException:
            self._members.pop(id(x), None)
            raise

    def unregister(self, x: Member) -> None:
        """Stop watching `x`. It does nothing if `x` is not watched."""
        self._native.remove(id(x))
        self._members.pop(id(x), None)

    async def select(self, *, timeout: float | None = None) -> list[Member]:
        """Wait until any member is ready, and return a list of those that are.

        After `timeout` seconds it returns an empty list. Raises `ValueError` if the selector is closed.
        """
        deadline, reactor = deadline_after(timeout), current()
        if self._last_used_by is None or self._last_used_by() is not reactor:
            for member in list(self._members.values()):
                _take_over(member)
            self._last_used_by = weakref.ref(reactor)
        tokens = await reactor.until(self._native, lambda: self._native.select(0), deadline)
        return [self._members[token] for token in tokens or ()]

    def fileno(self) -> int:
        """Return a descriptor that is readable for as long as `select` would return members or raise."""
        return self._native.fileno()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the selector was inherited through `fork`."""
        return self._native.closed

    async def close(self) -> None:
        """Stop watching every member. The members stay open, and a `select` that is waiting raises."""
        self._native.close()
        self._members.clear()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.close()
