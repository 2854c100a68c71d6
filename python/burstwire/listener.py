"""Listening for connections."""

import errno
import threading
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Self

from burstwire import _core, address
from burstwire._node.runtime import Options, Runtime
from burstwire._waiting import Deadline, closed_error
from burstwire.cm.session import Request
from burstwire.errors import BindError, ConfigError, InvalidState, Timeout

__all__ = ["Listener", "Request"]

OnRequest = Callable[[Request], object]


def check_exposure(ip: str, options: Options) -> None:
    if not (address.is_loopback(ip) or options.secret or options.allow_anonymous):
        raise ConfigError(
            f"listening on {ip} lets other hosts connect: "
            "give a secret (or set BURSTWIRE_SECRET), or pass allow_anonymous=True"
        )


class Backlog:
    """The connections that wait for `accept`. The manager's thread fills it."""

    def __init__(self, size: int, on_request: OnRequest | None) -> None:
        self.on_request = on_request
        self.flag = _core.Flag()
        self.closed = False
        self._size = size
        self._changed = threading.Condition()
        self._ready: deque[_core.Connection] = deque()
        self._handshakes = 0

    def has_room(self) -> bool:
        return len(self._ready) + self._handshakes < self._size

    def reserve(self) -> Self:
        self._handshakes += 1
        return self

    def failed(self, error: Exception) -> None:
        self._handshakes -= 1

    def established(self, connection: _core.Connection) -> None:
        self._handshakes -= 1
        with self._changed:
            if not self.closed:
                self._ready.append(connection)
                self.flag.set(True)
                return self._changed.notify_all()
        connection.abort()

    def take(self, deadline: Deadline) -> _core.Connection | None:
        with self._changed:
            while not self._ready and not self.closed and (wait := deadline.next_wait()):
                self._changed.wait(wait)
            connection = self._ready.popleft() if self._ready else None
            self.flag.set(bool(self._ready) or self.closed)
            return connection

    def close(self) -> None:
        with self._changed:
            self.closed, unwanted, self._ready = True, self._ready, deque()
            self.flag.set(True)
            self._changed.notify_all()
        for connection in unwanted:
            connection.abort()


class Listener:
    """Comes from `burstwire.listen` or `Endpoint.listen`. `for` gives its connections until it is closed."""

    def __init__(
        self, runtime: Runtime, service: int, on_request: OnRequest | None, after_close: Callable[[], None]
    ) -> None:
        if isinstance(service, bool) or not isinstance(service, int) or not 0 <= service <= 0xFFFF:
            raise ConfigError(f"service={service!r} is not valid: use a number from 0 to 65535")
        if on_request is not None and not callable(on_request):
            raise ConfigError(f"on_request must be callable, not {type(on_request).__name__}")
        runtime.check_open()
        route = runtime.route
        check_exposure(str(route) if route.is_ib else route.socket_address[0], runtime.options)
        if not (choice := runtime.local.choice()).usable:
            raise ConfigError(f"cannot listen on {runtime.route}: no transport works ({choice.explain()})")
        self._runtime, self._service, self._after_close = runtime, service, after_close
        self._backlog = Backlog(runtime.limits.backlog, on_request)
        with runtime.lock:
            runtime.check_open()
            if service in runtime.manager.services:
                raise BindError(errno.EADDRINUSE, f"cannot listen on {self._address}: Address already in use")
            runtime.manager.services[service] = self._backlog
            runtime.on_close.append(self._withdraw)

    @property
    def _address(self) -> str:
        return f"{self._runtime.route}/{self._service}" if self._service else str(self._runtime.route)

    @property
    def address(self) -> str:
        """What `connect` takes. On `0.0.0.0` it works only from this host; give others its name or IP."""
        return self._address

    @property
    def closed(self) -> bool:
        """Whether it or its endpoint has been closed, or was inherited through `fork`."""
        return self._backlog.closed or self._runtime.closed or self._runtime.core.inherited

    def accept(self, *, timeout: float | None = None) -> _core.Connection:
        """Take the next connection."""
        self._runtime.core.check()
        if connection := self._backlog.take(Deadline(timeout)):
            return connection
        if self._backlog.closed:
            raise closed_error(f"the listener on {self._address}")
        raise Timeout(f"listener on {self._address}: timed out")

    def fileno(self) -> int:
        """A descriptor that is readable for as long as `accept` would return or raise at once."""
        self._runtime.core.check()
        if self._backlog.closed:
            raise closed_error(f"the listener on {self._address}")
        return self._backlog.flag.fileno()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _core.Connection:
        try:
            return self.accept()
        except InvalidState:
            if self._backlog.closed:
                raise StopIteration from None
            raise

    def close(self) -> None:
        """Stop listening, and abort the connections that were never accepted. The others stay open."""
        if self._runtime.core.inherited:
            return
        with self._runtime.lock:
            if self._backlog.closed or self._runtime.closed:
                return
            self._runtime.on_close.remove(self._withdraw)
            self._withdraw()
        self._after_close()

    def _withdraw(self) -> None:
        del self._runtime.manager.services[self._service]
        self._backlog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<burstwire.Listener on {self._address}{', closed' if self._backlog.closed else ''}>"
