"""Listening for connections."""

import errno
from collections.abc import Callable
from types import TracebackType
from typing import Self, TypeVar

from burstwire import _core, address
from burstwire._node.runtime import Options, Runtime
from burstwire._node.services import Backlog, OnRequest
from burstwire._waiting import Deadline, closed_error, wait_for
from burstwire.cm.session import Request
from burstwire.errors import BindError, ConfigError, InvalidState, Timeout

__all__ = ["Listener", "Request"]

T = TypeVar("T")


def check_exposure(ip: str, options: Options) -> None:
    if not (address.is_loopback(ip) or options.secret or options.allow_anonymous):
        raise ConfigError(
            f"listening on {ip} lets other hosts connect: "
            "give a secret (or set BURSTWIRE_SECRET), or pass allow_anonymous=True"
        )


class Listener:
    """Takes the connections of clients. It comes from `listen` or `Endpoint.listen`.

    `for connection in listener` accepts until the listener is closed. Leaving `with` closes it, and so does
    dropping it, so keep a reference.
    """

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
        self._on_request = on_request
        self._backlog = Backlog(runtime.limits.backlog, self, runtime.lock)
        sweep = runtime.services.sweep
        self._hold = runtime.hold(lambda now: sweep(service))
        try:
            with runtime.lock:
                # The transports come first, because the manager answers for a service as soon as it is added.
                for transport in () if runtime.closed else runtime.local.transports.values():
                    transport.listen(runtime.address)
                is_added = not runtime.closed and runtime.services.add(service, self._backlog)
            runtime.check_open()
            if not is_added:
                raise BindError(errno.EADDRINUSE, f"cannot listen on {self._address}: Address already in use")
        except BaseException:
            self.close()
            raise

    @property
    def _address(self) -> str:
        return self._runtime.address + (f"/{self._service}" if self._service else "")

    @property
    def address(self) -> str:
        """The address to give to `connect`, with the real port.

        A listener on `0.0.0.0` has an address that works only from the same host. Give other hosts its name
        or IP.
        """
        return self._address

    @property
    def closed(self) -> bool:
        """Whether it or its endpoint has been closed, or was inherited through `fork`."""
        return self._backlog.closed or self._runtime.closed or self._runtime.core.inherited

    def accept(self, *, timeout: float | None = None) -> _core.Connection:
        """Wait for the next client, and return its `Connection`.

        Raises `Timeout` after `timeout` seconds, and `ValueError` if the listener is closed. Several threads
        may call it at once.
        """
        deadline = Deadline(timeout)
        while not (connection := self._take(lambda connection: connection)):
            if not wait_for(self._backlog.flag, deadline.left()):
                raise self._timed_out()
        return connection

    def _take(self, wrap: Callable[[_core.Connection], T]) -> T | None:
        self._runtime.core.check()
        if connection := self._backlog.take(lambda taken: wrap(self._runtime.driver.disown(taken))):
            return connection
        if self._backlog.closed:
            raise closed_error(f"the listener on {self._address}")
        return None

    def _timed_out(self) -> Timeout:
        return Timeout(f"listener on {self._address}: timed out")

    def fileno(self) -> int:
        """Return a descriptor that is readable for as long as `accept` would return or raise at once.

        It is for `select`, `poll` and event loops. Do not read or close it.
        """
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
        # The lock makes a second caller wait until the hold is gone, so that the port is free for it too.
        with self._runtime.lock:
            # No signal handler can run between these two lines, and after them the manager would do the rest.
            self._backlog.closed = True
            self._hold.release()
        self._runtime.services.sweep(self._service)
        self._after_close()

    def close_nowait(self) -> None:
        """The same as `close`, which never has to wait."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<burstwire.Listener on {self._address}{', closed' if self._backlog.closed else ''}>"
