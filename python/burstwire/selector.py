"""Waiting for any of many connections and listeners."""

from types import TracebackType
from typing import Self

from burstwire import _core
from burstwire._threads import RLock
from burstwire.listener import Listener

__all__ = ["Selector"]

Member = _core.Connection | Listener


class Selector:
    """A member is ready for as long as its `recv` or `accept` would return or raise at once."""

    def __init__(self) -> None:
        self._native = _core.Selector()
        self._members: dict[int, Member] = {}
        #: Keeps the two tables alike. A forked child must not take it.
        self._lock = RLock()

    def register(self, x: Member) -> None:
        """Watch a connection or a listener. Doing so twice is harmless."""
        if not isinstance(x, _core.Connection | Listener):
            raise TypeError(f"a selector watches a Connection or a Listener, not {type(x).__name__}")
        self._native.check()
        with self._lock:
            self._members[id(x)] = x
            try:
                self._native.add(id(x), x._backlog.flag if isinstance(x, Listener) else x)
            except BaseException:
                self._members.pop(id(x), None)
                raise

    def unregister(self, x: Member) -> None:
        """Stop watching it, if it was watched."""
        self._native.check()
        with self._lock:
            self._native.remove(id(x))
            self._members.pop(id(x), None)

    def select(self, *, timeout: float | None = None) -> list[Member]:
        """Wait until any member is ready, and return those that are. The list is empty after a timeout."""
        # Another thread may have unregistered one meanwhile.
        return [member for token in self._native.select(timeout) if (member := self._members.get(token))]

    def fileno(self) -> int:
        """A descriptor that is readable for as long as `select` would return members or raise at once."""
        return self._native.fileno()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the selector was inherited through `fork`."""
        return self._native.closed

    def close(self) -> None:
        """Let go of the members, which stay open."""
        self._native.close()
        self._members.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
