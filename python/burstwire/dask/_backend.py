"""Listening, connecting and addresses, as Dask expects them."""

import asyncio
import inspect
import logging
import os
from collections.abc import Callable, Coroutine
from typing import Any

import dask.config
from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import BaseListener, CommClosedError, Connector, FatalCommClosedError
from distributed.comm.registry import Backend
from distributed.comm.utils import ensure_concrete_host
from distributed.utils import ensure_ip, get_ip

from burstwire import aio
from burstwire.address import is_wildcard, parse
from burstwire.dask._comm import SENDS_FRAMES, BurstwireComm
from burstwire.errors import AuthError, ConfigError

PREFIX = "burstwire://"
CONFIG = "distributed.comm.burstwire"

_log = logging.getLogger("burstwire")

# A loop holds its tasks weakly, and a handler must outlive its listener.
_tasks: set["asyncio.Task[None]"] = set()


def _options(connection_args: dict[str, Any]) -> dict[str, Any]:
    options = {name.replace("-", "_"): value for name, value in (dask.config.get(CONFIG, None) or {}).items()}
    if connection_args.get("require_encryption"):
        if not (options.get("secret") or os.environ.get("BURSTWIRE_SECRET")):
            raise ConfigError(
                "Dask's configuration requires encryption, which takes a secret: "
                f"set BURSTWIRE_SECRET or {CONFIG}.secret"
            )
        options["encrypt"] = True
    return options


def _as_the_peer_sees(conn: aio.Connection) -> str:
    host, port, _ = parse(conn.local_address)
    return PREFIX + unparse_host_port(get_ip(parse(conn.peer).host) if is_wildcard(host) else host, port)


class BurstwireConnector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> BurstwireComm:
        try:
            conn = await aio.connect(address, private_data=SENDS_FRAMES, **_options(connection_args))
        except AuthError as error:
            raise FatalCommClosedError(str(error)) from error
        except ConnectionError as error:
            raise CommClosedError(str(error)) from error
        return BurstwireComm(conn, _as_the_peer_sees(conn), PREFIX + address, deserialize)


class BurstwireListener(BaseListener):
    prefix = PREFIX

    def __init__(
        self,
        address: str,
        comm_handler: Callable[[BurstwireComm], object],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        self._options = _options(connection_args)
        self._host, self._port = parse_host_port(address, default_port)
        self._handler, self._default_host = comm_handler, default_host
        self._deserialize, self._allow_offload = deserialize, allow_offload
        self._listening: tuple[aio.Listener, asyncio.Task[None]] | None = None

    async def start(self) -> None:
        try:
            address = unparse_host_port(self._host, self._port)
            listener = await aio.listen(address, on_request=lambda _: SENDS_FRAMES, **self._options)
        except ConfigError as error:
            error.add_note(f"Dask takes burstwire's options from its configuration, as in {CONFIG}.secret")
            raise
        host, self._port, _ = parse(listener.address)
        # An empty host takes both families, and Dask knows it by IPv4's name.
        self._host = host if self._host else "0.0.0.0"
        self._listening = listener, self._spawn(self._accept(listener))

    def stop(self) -> None:
        if self._listening:
            (listener, accepting), self._listening = self._listening, None
            listener.close_nowait()
            if not accepting.get_loop().is_closed():
                accepting.cancel()

    @staticmethod
    def _spawn(coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task: asyncio.Task[None] = asyncio.create_task(coroutine)
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)
        return task

    async def _accept(self, listener: aio.Listener) -> None:
        async for conn in listener:
            self._spawn(self._serve(conn))

    async def _serve(self, conn: aio.Connection) -> None:
        # A comm that began its handshake after `stop` would be left waiting for ever.
        if not self._listening:
            return conn.abort()
        comm = BurstwireComm(conn, _as_the_peer_sees(conn), PREFIX + conn.peer, self._deserialize)
        comm.allow_offload = self._allow_offload
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return _log.info("the comm from %s closed before Dask's handshake was complete", conn.peer)
        try:
            if inspect.isawaitable(handling := self._handler(comm)):
                await handling
        except Exception:
            _log.exception("Dask's handler failed on %r", comm)
            comm.abort()

    def get_host_port(self) -> tuple[str, int]:
        return self._host, self._port

    @property
    def listen_address(self) -> str:
        return PREFIX + unparse_host_port(self._host, self._port)

    @property
    def contact_address(self) -> str:
        host = ensure_concrete_host(self._host, self._default_host or self._facing_scheduler())
        return PREFIX + unparse_host_port(host, self._port)

    def _facing_scheduler(self) -> str | None:
        """A worker passes this as `default_host` to TCP's and TLS's listeners only."""
        scheduler = getattr(getattr(self._handler, "__self__", None), "scheduler", None)
        address = getattr(scheduler, "address", None)
        return (
            get_ip(get_address_host(address))
            if isinstance(address, str) and is_wildcard(self._host)
            else None
        )


class BurstwireBackend(Backend):
    """The `burstwire://` scheme. Dask finds it by its entry point."""

    def get_connector(self) -> BurstwireConnector:
        """Return the object with which Dask connects to `burstwire://` addresses."""
        return BurstwireConnector()

    def get_listener(
        self,
        loc: str,
        handle_comm: Callable[[BurstwireComm], object],
        deserialize: bool,
        **connection_args: Any,
    ) -> BurstwireListener:
        """Return a listener for `loc`, a "host:port", that calls `handle_comm` with each new comm."""
        return BurstwireListener(loc, handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        """Return the host of `loc`, a "host:port"."""
        return parse_host_port(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        """Return the host and the port of `loc`, a "host:port"."""
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        """Return `loc`, a "host:port", with an IP address in place of a name."""
        host, port = parse_host_port(loc)
        return unparse_host_port(ensure_ip(host), port)

    def get_local_address_for(self, loc: str) -> str:
        """Return the IP address of this host on its route to `loc`, a "host:port"."""
        return unparse_host_port(get_ip(ensure_ip(parse_host_port(loc)[0])), None)
