"""Endpoints, and the two calls that need none."""

from types import TracebackType
from typing import Any, Self

from burstwire import _core
from burstwire._core import Connection, check_timeout
from burstwire._node import lookup, pool
from burstwire._node.dial import dial
from burstwire._node.runtime import Options
from burstwire._node.services import OnRequest
from burstwire._transports import TransportOption
from burstwire.address import parse
from burstwire.errors import ConfigError
from burstwire.listener import Listener
from burstwire.params import Limits

__all__ = ["Endpoint", "connect", "listen"]

Secret = str | bytes | None


class Endpoint:
    """One UDP port and at most one UD queue pair, for any number of listeners and connections.

    One that is dropped closes after its listeners and connections.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:0",
        *,
        secret: Secret = None,
        allow_anonymous: bool = False,
        transport: TransportOption = "auto",
        encrypt: bool | None = None,
        **params: Any,
    ) -> None:
        where, options = parse(address), Options.read(secret, allow_anonymous, transport, encrypt, params)
        if where.service:
            raise ConfigError(
                f"bad address {address!r}: an endpoint has no service; give that to its `listen`"
            )
        self._hold = lookup.bind(where, lambda where: pool.open_unshared(where, options))
        self._runtime = self._hold.value
        self._answering: dict[int, Listener] = {}

    @property
    def address(self) -> str:
        """The bound address, with the real port."""
        return self._runtime.address

    @property
    def limits(self) -> Limits:
        """Each parameter in force, as an attribute."""
        return self._runtime.limits

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the endpoint was inherited through `fork`."""
        return self._runtime.closed or self._runtime.core.inherited

    def listen(self, service: int = 0, *, on_request: OnRequest | None = None) -> Listener:
        """Take connections for a service. `on_request(request)` returns reply data or raises `Rejected`.

        A listener with `on_request` is of use without `accept`, so the endpoint keeps it alive.
        """
        listener = Listener(self._runtime, service, on_request, self._runtime.close_if_unused)
        if on_request is not None:
            self._answering[service] = listener
        return listener

    def connect(
        self, address: str, *, private_data: bytes = b"", timeout: float | None = None, wait: bool = False
    ) -> Connection:
        """Connect to a listener. With no timeout it gives up when its retries run out.

        With `wait`, it keeps trying until `timeout` while nothing listens or the name does not resolve.
        """
        return dial(self._runtime.hold, address, private_data, timeout, wait)

    def stats(self) -> dict[str, int]:
        """Counters by name."""
        return self._runtime.stats()

    def close(self, *, timeout: float | None = None) -> None:
        """Close every listener and connection, waiting until the peers' libraries hold what was sent."""
        check_timeout(timeout)
        self._runtime.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _core.has_failed(kind, value):
            self._runtime.abort()
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<burstwire.Endpoint on {self.address}{', closed' if self._runtime.closed else ''}>"


def listen(
    address: str,
    *,
    service: int = 0,
    on_request: OnRequest | None = None,
    secret: Secret = None,
    allow_anonymous: bool = False,
    transport: TransportOption = "auto",
    encrypt: bool | None = None,
    **params: Any,
) -> Listener:
    """Listen on an endpoint that closes by itself after the listener and its connections."""
    where, options = parse(address), Options.read(secret, allow_anonymous, transport, encrypt, params)
    if service and where.service and service != where.service:
        raise ConfigError(f"service={service!r} contradicts the address {address!r}")
    hold = lookup.bind(where, lambda where: pool.for_listen(where, options))
    try:
        with hold as runtime:
            return Listener(runtime, where.service or service, on_request, runtime.close_if_unused)
    except Exception:
        hold.value.close_if_unused()
        raise


def connect(
    address: str,
    *,
    private_data: bytes = b"",
    timeout: float | None = None,
    wait: bool = False,
    secret: Secret = None,
    allow_anonymous: bool = False,
    transport: TransportOption = "auto",
    encrypt: bool | None = None,
    **params: Any,
) -> Connection:
    """Connect to a listener. Calls with equal options share one endpoint, which can reach any host.

    With `wait`, it keeps trying until `timeout` while nothing listens or the name does not resolve.
    """
    options = Options.read(secret, allow_anonymous, transport, encrypt, params)
    return dial(lambda: pool.for_connect(options), address, private_data, timeout, wait)
