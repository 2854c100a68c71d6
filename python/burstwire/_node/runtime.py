"""One open endpoint: its devices, the core and the connection manager, from opening to closing."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from burstwire import _core, _transports, address
from burstwire._node import at_exit
from burstwire._transports import TransportOption, shm
from burstwire._waiting import closed_error
from burstwire.cm import auth
from burstwire.cm.driver import Driver
from burstwire.cm.local import LocalEndpoint
from burstwire.cm.manager import Manager
from burstwire.errors import ConfigError, InvalidState
from burstwire.params import Limits, Registry


class Options(NamedTuple):
    """An endpoint's settings, checked, with the environment folded in."""

    secret: bytes | None
    allow_anonymous: bool
    transport: TransportOption
    registry: Registry

    @classmethod
    def read(
        cls, secret: object, allow_anonymous: object, transport: object, params: dict[str, object]
    ) -> "Options":
        name = "transport"
        if transport == "auto" and (chosen := os.environ.get("BURSTWIRE_TRANSPORT", "").strip().lower()):
            name, transport = "BURSTWIRE_TRANSPORT", chosen
        known = ("auto", *_transports.NAMES)
        if not (
            isinstance(transport, _core.SimNetwork) or (isinstance(transport, str) and transport in known)
        ):
            raise ConfigError(f"{name}={transport!r} is not valid: use one of {', '.join(known)}")
        if not isinstance(allow_anonymous, bool):
            raise ConfigError(f"allow_anonymous={allow_anonymous!r} is not valid: use True or False")
        return cls(auth.read_secret(secret), allow_anonymous, transport, Registry(**params))

    def key(self) -> tuple[object, ...]:
        """Equal for options that one endpoint can serve."""
        try:
            namespace = shm.network_namespace()
        except OSError:
            namespace = 0
        return self.secret, self.allow_anonymous, self.transport, self.registry.limits, namespace


class Runtime:
    def __init__(
        self, where: address.Address, options: Options, random_bytes: Callable[[int], bytes] | None = None
    ) -> None:
        random_bytes = random_bytes or auth.Entropy()
        self.options = options
        self.closed = False
        #: Guards `closed` and the table of services.
        self.lock = threading.RLock()
        #: Each is called once, when the endpoint closes.
        self.on_close: list[Callable[[], None]] = []
        endpoint_id = int.from_bytes(random_bytes(8))
        self.core, self._route, transports, offered = _transports.open_all(
            where, options.transport, options.registry, endpoint_id
        )
        self.limits: Limits = options.registry.limits
        self.local = LocalEndpoint(
            self.core, endpoint_id, self.limits, options.secret, transports, offered, random_bytes
        )
        self.manager = Manager(self.local)
        if isinstance(network := options.transport, _core.SimNetwork) and network.virtual_time:
            self.driver = Driver(self.manager, lambda: network.now_ns / 1e9)
        else:
            self.driver = Driver(self.manager)
            self.driver.start()
            at_exit.register(self)

    @property
    def route(self) -> _core.Route:
        return self._route()

    def check_open(self) -> None:
        self.core.check()
        if self.closed:
            raise closed_error(f"the endpoint {self.route}")

    @contextmanager
    def notifying_close(self, notify: Callable[[], None]) -> Iterator[None]:
        """Calls `notify` if the endpoint closes during the block, and then raises as `check_open` does."""
        self.check_open()
        with self.lock:
            self.check_open()
            self.on_close.append(notify)
        try:
            yield
        finally:
            if not self.core.inherited:
                with self.lock:
                    if not self.closed:
                        self.on_close.remove(notify)
        self.check_open()

    def stats(self) -> dict[str, int]:
        return dict(self.core.counters()) | self.local.counters | {"handshakes": self.manager.handshakes}

    def begin_close(self) -> bool:
        """Returns False if somebody else has begun."""
        with self.lock:
            if self.closed:
                return False
            self.closed = True
        message = f"the endpoint {self.route} is closed"
        self.driver.submit(lambda now: self.manager.cancel_all(lambda: InvalidState(message), now))
        while self.on_close:
            self.on_close.pop()()
        self.core.close_connections()
        return True

    def finish_close(self, timeout: float | None, *, drain: bool = True) -> None:
        try:
            if drain:
                self.core.drain(timeout)
        finally:
            self.driver.stop()
            self.core.stop()
            for transport in self.local.transports.values():
                transport.close()
            at_exit.unregister(self)

    def close(self, timeout: float | None = None) -> None:
        if not self.core.inherited and self.begin_close():
            self.finish_close(timeout)

    def abort(self) -> None:
        if not self.core.inherited:
            self.core.abort_connections()
            if self.begin_close():
                self.finish_close(None, drain=False)
