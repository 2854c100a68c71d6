"""An endpoint's listeners as its manager sees them. Nothing here keeps a `Listener` alive."""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, Self, TypeVar, cast

from burstwire import _core
from burstwire.cm.manager import Manager
from burstwire.cm.session import Outcome, Request
from burstwire.errors import Rejected

T = TypeVar("T")

OnRequest = Callable[[Request], object]


class _Owner(Protocol):
    #: It stays with the listener, because it often refers to whatever holds that.
    _on_request: OnRequest | None


def _refuse(request: Request) -> None:
    raise Rejected("it is closed")


class Backlog(Outcome):
    """The connections that wait for `accept`. The manager's thread fills it."""

    def __init__(self, size: int, owner: _Owner, lock: AbstractContextManager[object]) -> None:
        #: Is raised while `accept` would return or raise at once.
        self.flag = _core.Flag()
        self.closed = False
        self._size, self._owner = size, weakref.ref(owner)
        #: The endpoint's. A signal handler or a `__del__` could take two locks in either order.
        self.lock = lock
        self._ready: deque[_core.Connection] = deque()
        self._handshakes = 0

    @property
    def on_request(self) -> OnRequest | None:
        return owner._on_request if (owner := self._owner()) else _refuse

    @property
    def is_wanted(self) -> bool:
        return not self.closed and self._owner() is not None

    def has_room(self) -> bool:
        return len(self._ready) + self._handshakes < self._size

    def reserve(self) -> Self:
        self._handshakes += 1
        return self

    def failed(self, error: Exception) -> None:
        self._handshakes -= 1

    def established(self, connection: _core.Connection) -> None:
        self._handshakes -= 1
        with self.lock:
            self._ready.append(connection)
            self._settle()

    def take(self, wrap: Callable[[_core.Connection], T]) -> T | None:
        """The first connection, wrapped. If this raises, it is still the first."""
        connection = None
        try:
            with self.lock:
                if self._ready and not self.closed:
                    # A signal handler could run after `popleft`, and its result would be lost.
                    connection = self._ready[0]
                    del self._ready[0]
                    self._settle()
            return connection and wrap(connection)
        except BaseException:
            if connection:
                with self.lock:
                    self._ready.appendleft(connection)
                    self._settle()
            raise

    def close(self) -> None:
        with self.lock:
            self.closed = True
            self._settle()

    def _settle(self) -> None:
        self.flag.set(True if self._ready else self.closed)
        if self.closed:
            for connection in list(self._ready):
                connection.abort()
            self._ready.clear()


class Services:
    """The backlogs by service number. Any thread may call, and a call that was cut short can be repeated."""

    def __init__(self, manager: Manager, lock: AbstractContextManager[object]) -> None:
        self._backlogs = cast(dict[int, Backlog], manager.services)
        self._lock = lock

    def add(self, number: int, backlog: Backlog) -> bool:
        """Returns False if the number is taken."""
        with self._lock:
            self.sweep(number)
            return self._backlogs.setdefault(number, backlog) is backlog

    def sweep(self, number: int) -> None:
        """Withdraws the service if its listener has been closed or dropped."""
        with self._lock:
            if (backlog := self._backlogs.get(number)) and not backlog.is_wanted:
                backlog.close()
                self._backlogs.pop(number, None)

    def close(self) -> None:
        with self._lock:
            for backlog in list(self._backlogs.values()):
                backlog.close()
            self._backlogs.clear()
