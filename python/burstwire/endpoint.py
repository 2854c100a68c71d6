"""`listen` and `connect`, and the `Endpoint` that they run on."""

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
    """One port, and the threads behind it, for any number of listeners and connections.

    Most programs need only `listen` and `connect`, which open endpoints by themselves. Make your own to
    choose the local address, or to close everything at once. `address` is "host:port", where port 0 takes a
    free one. An endpoint on loopback reaches only this host. The options are those of `connect`.

    Raises `ConfigError` for a bad address or option, and `OSError` if the port cannot be bound. Leaving
    `with` closes the endpoint, or aborts its connections after an exception. One that is dropped closes after
    its listeners and connections.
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
        """The "host:port" that it is bound to, with the real port if 0 was asked for."""
        return self._runtime.address

    @property
    def limits(self) -> Limits:
        """The parameters in force: a `burstwire.params.Limits`."""
        return self._runtime.limits

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the endpoint was inherited through `fork`."""
        return self._runtime.closed or self._runtime.core.inherited

    def listen(self, service: int = 0, *, on_request: OnRequest | None = None) -> Listener:
        """Return a `Listener` for `service`, a number from 0 to 65535 that tells this port's listeners apart.

        `on_request` is as for the function `listen`. The endpoint keeps a listener that has one alive, since
        it is of use without `accept`. Raises `OSError` if the service has a listener already.
        """
        listener = Listener(self._runtime, service, on_request, self._runtime.close_if_unused)
        if on_request is not None:
            self._answering[service] = listener
        return listener

    def connect(
        self, address: str, *, private_data: bytes = b"", timeout: float | None = None, wait: bool = False
    ) -> Connection:
        """Connect from this endpoint to the listener at `address`, and return the `Connection`.

        The arguments and the errors are those of the function `connect`.
        """
        return dial(self._runtime.hold, address, private_data, timeout, wait)

    def stats(self) -> dict[str, int]:
        """Return a dict of counters by name, such as "connections" and "handshakes"."""
        return self._runtime.stats()

    def close(self, *, timeout: float | None = None) -> None:
        """Close every listener and connection, and free the port.

        It waits up to `timeout` seconds until the peers' processes hold what was sent, and raises as
        `Connection.close` does.
        """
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
    """Listen on `address`, and return a `Listener` whose `accept` gives the connections.

    `address` is "host:port". Port 0 takes a free one, and the host "*" means every interface. `service`, from
    0 to 65535, lets several listeners share a port: clients add it to the address, as in "host:7000/2". The
    other options are those of `connect`.

    `on_request(request)` is called with a `Request` for each client, on a thread of the library. It returns
    bytes for the client's `private_data` or None, or raises `Rejected` to refuse the client.

    Raises `OSError` if the address is in use. Raises `ConfigError` for a bad address or option, and for an
    address beyond loopback with neither a `secret` nor `allow_anonymous=True`. The port is freed once the
    listener and its connections are closed.
    """
    where, options = parse(address), Options.read(secret, allow_anonymous, transport, encrypt, params)
    if service and where.service and service != where.service:
        raise ConfigError(f"service={service!r} contradicts the address {address!r}")
    hold = lookup.bind(where, lambda where: pool.for_listen(where, options))
    # Not `with`, which on Python 3.14 a signal handler can leave before the block has begun.
    try:
        return Listener(hold.value, where.service or service, on_request, hold.value.close_if_unused)
    except Exception:
        hold.release()
        hold.value.close_if_unused()
        raise
    finally:
        hold.release()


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
    """Connect to the listener at `address`, and return the `Connection`.

    `address` is "host:port" or "host:port/service". Up to 512 bytes of `private_data` reach the listener with
    the request. With `wait=True` the call keeps trying while nothing listens or the name does not resolve, so
    a client may start before its server.

    `secret` is a `str` or `bytes` that both ends must hold, by default `BURSTWIRE_SECRET`. Listening beyond
    loopback needs one, or `allow_anonymous=True`. `transport` is "shm", "verbs", "udp" or "tcp", and "auto"
    takes the first of those that works. `encrypt=None` encrypts UDP and TCP if there is a secret, True
    refuses to let anything leave the host in clear, and False declines. Any other keyword sets a parameter,
    such as `window` or `peer_timeout`: `burstwire.params.Limits` lists them. Calls with equal options share
    one local port.

    Raises `Unreachable` if nothing listens or answers, `Rejected` if the listener refuses, `AuthError` if the
    secrets differ, `Timeout` after `timeout` seconds, and `ConfigError` for a bad address or option.
    """
    options = Options.read(secret, allow_anonymous, transport, encrypt, params)
    return dial(lambda: pool.for_connect(options), address, private_data, timeout, wait)
