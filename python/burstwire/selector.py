"""Waiting for any of many connections and listeners."""

from types import TracebackType
from typing import Self

from burstwire import _core
from burstwire._threads import RLock
from burstwire.listener import Listener

__all__ = ["Selector"]

Member = _core.Connection | Listener


class Selector:
    """Waits in one thread for any of many connections and listeners.

    `register` each of them, and call `select` in a loop. A member is ready for as long as its `recv` or
    `accept` would return or raise at once, so `unregister` a connection when it has ended.
    """

    def __init__(self) -> None:
        self._native = _core.Selector()
        self._members: dict[int, Member] = {}
        #: Keeps the two tables alike. A forked child must not take it.
        self._lock = RLock()

    def register(self, x: Member) -> None:
        """Watch `x`, a `Connection` or a `Listener`. Doing so twice is harmless."""
        if not isinstance(x, _core.Connection | Listener):
            hint = "; use aio.Selector" if type(x).__module__.startswith("burstwire.aio") else ""
            raise TypeError(f"a selector watches a Connection or a Listener, not {type(x).__name__}{hint}")
        self._native.check()
        with self._lock:
            self._members[id(x)] = x
            try:
                self._native.add(id(x), x._backlog.flag if isinstance(x, Listener) else x)
            except BaseException:
                self._members.pop(id(x), None)
                raise

    def unregister(self, x: Member) -> None:
        """Stop watching `x`. It does nothing if `x` is not watched."""
        self._native.check()
        with self._lock:
            self._native.remove(id(x))
            self._members.pop(id(x), None)

    def select(self, *, timeout: float | None = None) -> list[Member]:
        """Wait until any member is ready, and return a list of those that are.

        After `timeout` seconds it returns an empty list. Raises `ValueError` if the selector is closed.
        """
        # Another thread may have unregistered one meanwhile.
        return [member for token in self._native.select(timeout) if (member := self._members.get(token))]

    def fileno(self) -> int:
        """Return a descriptor that is readable for as long as `select` would return members or raise."""
        return self._native.fileno()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the selector was inherited through `fork`."""
        return self._native.closed

    def close(self) -> None:
        """Stop watching every member. The members stay open, and a `select` that is waiting raises."""
        self._native.close()
        self._members.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
