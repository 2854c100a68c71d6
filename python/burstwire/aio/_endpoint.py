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
    """Comes from `aio.listen` or `Endpoint.listen`. `async for` gives its connections until it is closed."""

    def __init__(self, sync: burstwire.Listener) -> None:
        self._sync = sync

    @property
    def address(self) -> str:
        """What `connect` takes. On `0.0.0.0` it works only from this host; give others its name or IP."""
        return self._sync.address

    @property
    def closed(self) -> bool:
        """Whether it or its endpoint has been closed, or was inherited through `fork`."""
        return self._sync.closed

    @opening
    async def accept(self, *, timeout: float | None = None) -> Connection:
        """Take the next connection. If this is cancelled, none is lost."""
        deadline = deadline_after(timeout)
        self._sync._runtime.core.check()
        # The connection is taken last, so that nothing can raise between that and the return.
        while await _raised(self._sync._backlog.flag, deadline):
            if connection := self._sync._take(Connection):
                return connection
        raise self._sync._timed_out()

    def fileno(self) -> int:
        """A descriptor that is readable for as long as `accept` would return or raise at once."""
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
    """One UDP port, for any number of listeners and connections.

    On an IP address it is open at once. On a host name it opens with `await` or `async with`.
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
        """The bound address, with the real port."""
        return self._sync.address

    @property
    def limits(self) -> Limits:
        """Each parameter in force, as an attribute."""
        return self._sync.limits

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or the endpoint was inherited through `fork`."""
        return self._closed_unopened if self._opened is None else self._opened.closed

    @opening
    async def listen(self, service: int = 0, *, on_request: OnRequest | None = None) -> Listener:
        """Take connections for a service. `on_request` is a plain function, run on the library's thread."""
        return Listener(self._sync.listen(service, on_request=_plain(on_request)))

    @opening
    async def connect(
        self, address: str, *, private_data: bytes = b"", timeout: float | None = None, wait: bool = False
    ) -> Connection:
        """Connect to a listener. With no timeout it gives up when its retries run out.

        With `wait`, it keeps trying until `timeout` while nothing listens or the name does not resolve.
        """
        return await _dial(self._sync._runtime.hold, address, private_data, timeout, wait)

    def stats(self) -> dict[str, int]:
        """Counters by name."""
        return self._sync.stats()

    async def close(self, *, timeout: float | None = None) -> None:
        """Close every listener and connection, waiting until the peers' libraries hold what was sent."""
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
    """Listen on an endpoint that closes by itself after the listener and its connections."""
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
    """Connect to a listener. Calls with equal options share one endpoint, which can reach any host.

    With `wait`, it keeps trying until `timeout` while nothing listens or the name does not resolve.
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
