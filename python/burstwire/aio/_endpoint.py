"""Endpoints, listeners and connecting."""

import asyncio
import inspect
import math
import time
from collections.abc import Callable, Generator
from types import TracebackType
from typing import Any, Self, TypeVar

import burstwire
from burstwire import _core
from burstwire._node import lookup, pool
from burstwire._node.dial import Attempt, Borrow, Target
from burstwire._node.retry import Retry
from burstwire._node.runtime import Options, Runtime
from burstwire._node.services import OnRequest
from burstwire._transports import TransportOption
from burstwire._waiting import wait_for
from burstwire.address import Address, parse
from burstwire.aio._connection import Connection
from burstwire.aio._opening import opening
from burstwire.aio._reactor import current, deadline_after
from burstwire.cm.server import check_private_data
from burstwire.endpoint import Secret
from burstwire.errors import ConfigError, InvalidState, Timeout, Unreachable
from burstwire.params import Limits

T = TypeVar("T")

#: Seconds between looks at an endpoint that is closing.
_SETTLE_RECHECK = 0.002


class Listener:
    """Takes the connections of clients. It comes from `listen` or `Endpoint.listen`.

    `async for connection in listener` accepts until the listener is closed. Leaving `async with` closes it,
    and so does dropping it, so keep a reference.
    """

    def __init__(self, sync: burstwire.Listener) -> None:
        self._sync = sync

    @property
    def address(self) -> str:
        """The address to give to `connect`, with the real port.

        A listener on `0.0.0.0` has an address that works only from the same host. Give other hosts its name
        or IP.
        """
        return self._sync.address

    @property
    def closed(self) -> bool:
        """Whether it or its endpoint has been closed, or was inherited through `fork`."""
        return self._sync.closed

    @opening
    async def accept(self, *, timeout: float | None = None) -> Connection:
        """Wait for the next client, and return its `Connection`.

        Raises `Timeout` after `timeout` seconds, and `ValueError` if the listener is closed. Await the call,
        or use it in `async with`. If it is cancelled, no connection is lost.
        """
        deadline = deadline_after(timeout)
        self._sync._runtime.core.check()
        # The connection is taken last, so that nothing can raise between that and the return.
        while await _raised(self._sync._backlog.flag, deadline):
            if connection := self._sync._take(Connection):
                return connection
        raise self._sync._timed_out()

    def fileno(self) -> int:
        """Return a descriptor that is readable for as long as `accept` would return or raise at once.

        It is for `select`, `poll` and event loops. Do not read or close it.
        """
        return self._sync.fileno()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except InvalidState:
            if self._sync._backlog.closed:
                raise StopAsyncIteration from None
            raise

    async def close(self) -> None:
        """Stop listening, and abort the connections that were never accepted. The others stay open."""
        self._sync.close()

    def close_nowait(self) -> None:
        """The same as `close`, which never has to wait, for callers that cannot await."""
        self._sync.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._sync).replace("burstwire.", "burstwire.aio.", 1)


class Endpoint:
    """One port, and the threads behind it, for any number of listeners and connections.

    Most programs need only `listen` and `connect`, which open endpoints by themselves. Make your own to
    choose the local address, or to close everything at once. `address` is "host:port", where port 0 takes a
    free one. An endpoint on loopback reaches only this host. The options are those of `connect`. With a host
    name in `address`, the endpoint opens only with `await` or `async with`.

    Raises `ConfigError` for a bad address or option, and `OSError` if the port cannot be bound. Leaving
    `async with` closes the endpoint, or aborts its connections after an exception. One that is dropped closes
    after its listeners and connections.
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
        def open_on(address: str) -> burstwire.Endpoint:
            return burstwire.Endpoint(
                address,
                secret=secret,
                allow_anonymous=allow_anonymous,
                transport=transport,
                encrypt=encrypt,
                **params,
            )

        self._asked, self._open_on = address, open_on
        self._closed_unopened = False
        self._opened = None if lookup.is_name(parse(address)) else open_on(address)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    @property
    def _sync(self) -> burstwire.Endpoint:
        if self._opened is None:
            self._check_not_closed()
            raise InvalidState(f"the endpoint on {self._asked} has a name to look up: `await` it first")
        return self._opened

    @property
    def address(self) -> str:
        """The "host:port" that it is bound to, with the real port if 0 was asked for."""
        return self._sync.address

    @property
    def limits(self) -> Limits:
        """The parameters in force: a `burstwire.params.Limits`."""
        return self._sync.limits

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the endpoint was inherited through `fork`."""
        return self._closed_unopened if self._opened is None else self._opened.closed

    @opening
    async def listen(self, service: int = 0, *, on_request: OnRequest | None = None) -> Listener:
        """Return a `Listener` for `service`, a number from 0 to 65535 that tells this port's listeners apart.

        Await the call, or use it in `async with`. `on_request` is as for the function `listen`. The endpoint
        keeps a listener that has one alive, since it is of use without `accept`. Raises `OSError` if the
        service has a listener already.
        """
        return Listener(self._sync.listen(service, on_request=_plain(on_request)))

    @opening
    async def connect(
        self, address: str, *, private_data: bytes = b"", timeout: float | None = None, wait: bool = False
    ) -> Connection:
        """Connect from this endpoint to the listener at `address`, and return the `Connection`.

        Await the call, or use it in `async with`. The arguments and the errors are those of the function
        `connect`.
        """
        return await _dial(self._sync._runtime.hold, address, private_data, timeout, wait)

    def stats(self) -> dict[str, int]:
        """Return a dict of counters by name, such as "connections" and "handshakes"."""
        return self._sync.stats()

    async def close(self, *, timeout: float | None = None) -> None:
        """Close every listener and connection, and free the port.

        It waits up to `timeout` seconds until the peers' processes hold what was sent, and raises as
        `Connection.close` does.
        """
        deadline = deadline_after(timeout)
        if self._opened is None:
            self._closed_unopened = True
            return
        runtime = self._opened._runtime
        if runtime.is_gone:
            return runtime.close()
        try:
            runtime.owes_verdict = True
            runtime.begin_close()
            while not runtime.core.is_settled() and time.monotonic() < deadline:
                await asyncio.sleep(_SETTLE_RECHECK)
            runtime.conclude(0)
        except BaseException:
            runtime.stop()
            raise

    async def __aenter__(self) -> Self:
        if self._opened is None:
            self._opened = await _bind(self._asked, self._open_once)
        return self

    def _open_once(self, address: str) -> burstwire.Endpoint:
        """Another task may have opened or closed the endpoint while this one looked its name up."""
        self._check_not_closed()
        return self._opened or self._open_on(address)

    def _check_not_closed(self) -> None:
        if self._closed_unopened:
            raise InvalidState(f"the endpoint on {self._asked} is closed")

    async def __aexit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _core.has_failed(kind, value):
            self._sync._runtime.abort()
        else:
            await self.close()

    def __repr__(self) -> str:
        if self._opened is None:
            return f"<burstwire.aio.Endpoint on {self._asked}, not open>"
        return repr(self._opened).replace("burstwire.", "burstwire.aio.", 1)


@opening
async def listen(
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

    Await the call, or use it in `async with`. `address` is "host:port". Port 0 takes a free one, and the host
    "*" means every interface. `service`, from 0 to 65535, lets several listeners share a port: clients add it
    to the address, as in "host:7000/2". The other options are those of `connect`.

    `on_request(request)` is called with a `Request` for each client, on a thread of the library. It returns
    bytes for the client's `private_data` or None, or raises `Rejected` to refuse the client. It must be a
    plain function, not a coroutine.

    Raises `OSError` if the address is in use. Raises `ConfigError` for a bad address or option, and for an
    address beyond loopback with neither a `secret` nor `allow_anonymous=True`. The port is freed once the
    listener and its connections are closed.
    """
    params |= {
        "secret": secret,
        "allow_anonymous": allow_anonymous,
        "transport": transport,
        "encrypt": encrypt,
    }
    params |= {"service": service, "on_request": _plain(on_request)}
    return Listener(await _bind(address, lambda address: burstwire.listen(address, **params)))


@opening
async def connect(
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

    Await the call, or use it in `async with`. `address` is "host:port" or "host:port/service". Up to 512
    bytes of `private_data` reach the listener with the request. With `wait=True` the call keeps trying while
    nothing listens or the name does not resolve, so a client may start before its server.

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
    return await _dial(lambda: pool.for_connect(options), address, private_data, timeout, wait)


def _plain(on_request: OnRequest | None) -> OnRequest | None:
    if inspect.iscoroutinefunction(on_request):
        raise ConfigError(
            "on_request must be a plain function, because it runs on the library's thread; "
            "for a check that has to wait, accept the connection and read its private_data"
        )
    return on_request


async def _raised(flag: _core.Flag, deadline: float) -> bool:
    return bool(await current().until(flag, lambda: wait_for(flag, 0), deadline))


async def _find(where: Address, deadline: float, *, bind: bool) -> lookup.Candidates | None:
    if not lookup.is_name(where):
        return None
    pending = lookup.begin(where, bind=bind)
    await _raised(pending.done, deadline)
    return pending.result()


async def _bind(address: str, open_on: Callable[[str], T]) -> T:
    """Only the look-up runs on another thread, so that a cancellation leaves nothing open."""
    where = parse(address)
    if found := await _find(where, math.inf, bind=True):
        return lookup.bind_first(where, found, lambda where: open_on(str(where)))
    return open_on(address)


async def _dial(
    borrow: Borrow, address: str, private_data: bytes, timeout: float | None, wait: bool
) -> Connection:
    deadline, retry = deadline_after(timeout), Retry(wait, timeout)
    where, private_data = parse(address), check_private_data(private_data, "private_data")
    current()  # If the loop's descriptor cannot be made, no handshake has begun.
    while True:
        try:
            target = Target.at(where, await _find(where, deadline, bind=False), private_data)
            with borrow() as runtime:
                return await _try_once(runtime, target, deadline)
        except (Unreachable, Timeout) as error:
            if not retry.absorbs(error):
                raise
        with borrow() as runtime:
            runtime.check_open()
            await _raised(runtime.closing, deadline_after(retry.next_pause(runtime.limits)))
            runtime.check_open()
        retry.begin_try()


async def _try_once(runtime: Runtime, target: Target, deadline: float) -> Connection:
    done = _core.Flag()
    attempt = Attempt(runtime, target, lambda: done.set(True))
    try:
        attempt.start()
        await _raised(done, deadline)
        return Connection(attempt.take())
    except BaseException:
        if not runtime.core.inherited:
            attempt.withdraw()
        raise
