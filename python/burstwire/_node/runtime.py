"""One open endpoint: its devices, the core and the connection manager, from opening to closing.

A signal handler can raise at the start of any Python function, after any call and at the end of any loop. So
nothing here counts on its caller to finish: whoever uses an endpoint has a `Hold`, which reference counting
gives back, and the manager's thread completes any close that was begun. Each step of a close can be repeated.
"""

import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from burstwire import _core, _log, _threads, _transports, address
from burstwire._node import at_exit
from burstwire._node.services import Services
from burstwire._transports import TransportOption, shm
from burstwire._waiting import closed_error, wait_for
from burstwire.cm import auth, encryption
from burstwire.cm.driver import Command, Driver
from burstwire.cm.local import LocalEndpoint
from burstwire.cm.manager import Manager
from burstwire.cm.table import State
from burstwire.errors import BindError, ConfigError, Error, InvalidState, PeerLost
from burstwire.params import Limits, Registry

#: Keeps an endpoint open until it is released or dropped.
Hold = _core.Guard["Runtime"]

#: An unused endpoint stays for up to this many seconds, to repeat a DREQ that has had no answer.
_DREQ_LINGER = 1.0
#: A close waits this many seconds for the manager's thread, which an `on_request` can hold up.
_STOP_WAIT = 1.0

_started: set["weakref.ref[Runtime]"] = set()
os.register_at_fork(after_in_child=_started.clear)


class Options(NamedTuple):
    """An endpoint's settings, checked, with the environment folded in."""

    secret: bytes | None
    allow_anonymous: bool
    transport: TransportOption
    registry: Registry
    encrypt: bool | None = None

    @classmethod
    def read(
        cls,
        secret: object,
        allow_anonymous: object,
        transport: object,
        encrypt: object,
        params: dict[str, object],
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
        secret, encrypt = auth.read_secret(secret), encryption.read_option(encrypt)
        if encrypt and not secret and transport != shm.SharedMemory.name:
            raise ConfigError(
                "encrypt=True (or BURSTWIRE_ENCRYPT=1) needs a secret: "
                "give both ends the same `secret` or BURSTWIRE_SECRET"
            )
        return cls(secret, allow_anonymous, transport, Registry(**params), encrypt)

    def key(self) -> tuple[object, ...]:
        """Equal for options that one endpoint can serve."""
        try:
            namespace = shm.network_namespace()
        except (FileNotFoundError, PermissionError):
            namespace = 0
        return (
            self.secret,
            self.allow_anonymous,
            self.transport,
            self.encrypt,
            self.registry.limits,
            namespace,
        )


class Runtime:
    """It has no manager's thread unless it comes from `open_endpoint`."""

    def __init__(
        self,
        where: address.Address,
        options: Options,
        random_bytes: Callable[[int], bytes] | None = None,
        *,
        may_listen: bool = True,
    ) -> None:
        random_bytes = random_bytes or auth.Entropy()
        self.options = options
        self.opened_at = time.monotonic()
        self.closed = False
        #: A close has yet to say whether all was delivered. One that is interrupted leaves that to the next.
        self.owes_verdict = False
        #: Is raised once `closed` is true.
        self.closing = _core.Flag()
        #: Guards `closed`, the holds, the services and their backlogs. Nobody waits while holding it.
        self.lock = _threads.RLock()
        #: At the exit, is told whether that is clean, before the connections close.
        self.before_close: Callable[[bool], None] | None = None
        self._holds: set[object] = set()
        self._linger, self._idle_since = 0.0, 0.0
        self._has_thread = self._has_closed_connections = False
        self._stopped = _core.Flag()
        endpoint_id = int.from_bytes(random_bytes(8))
        self.core, self._route, transports, offered = _transports.open_all(
            where, options.transport, options.registry, endpoint_id, may_listen
        )
        # The name of an interface must be read in the endpoint's own network namespace.
        self._ip_address = None if where.is_ib else str(self.route)
        self.limits: Limits = options.registry.limits
        features = encryption.features(options.secret, options.encrypt)
        self.local = LocalEndpoint(
            self.core,
            self._route,
            endpoint_id,
            self.limits,
            options.secret,
            features,
            transports,
            offered,
            random_bytes,
        )
        self.manager = Manager(self.local)
        self.services = Services(self.manager, self.lock)
        if isinstance(network := options.transport, _core.SimNetwork) and network.virtual_time:
            self.driver = Driver(self.manager, lambda: network.now_ns / 1e9)
        else:
            self.driver = Driver(self.manager)

    @property
    def address(self) -> str:
        return self._ip_address or str(self.route)

    def hold(self, at_release: Command = lambda now: None) -> Hold:
        """The manager's thread runs `at_release`, and in the same round sees whether any hold is left."""
        self.core.check()
        token = object()
        calls = partial(self._holds.discard, token), partial(self.driver.enqueue, at_release), self.core.wake
        hold = _core.Guard(self, calls)
        try:
            with self.lock:
                self._holds.add(token)
                self._idle_since = 0
        except BaseException:
            hold.release()
            raise
        return hold

    def start(self, linger: float) -> None:
        """The endpoint closes by itself once it has had no hold and no connection for `linger` seconds."""
        if isinstance(network := self.options.transport, _core.SimNetwork) and network.virtual_time:
            return
        at_exit.call_last(_close_all)
        _started.add(weakref.ref(self, _started.discard))
        self._linger = linger
        try:
            self._has_thread = True
            _threads.start(self._run)
        except BindError:
            self._has_thread = False
            self.stop()
            raise

    @property
    def route(self) -> _core.Route:
        return self._route()

    def check_open(self) -> None:
        self.core.check()
        if self.closed:
            self._check_not_failed()
            raise closed_error(f"the endpoint {self.route}")

    def _check_not_failed(self) -> None:
        if self.driver.failure:
            raise PeerLost(f"the endpoint {self.route} was aborted: {self.driver.failure}")

    def stats(self) -> dict[str, int]:
        counters = Counter(dict(self.core.counters(), handshakes=self.manager.handshakes))
        counters.update(self.local.counters.copy())
        return dict(counters)

    @property
    def is_gone(self) -> bool:
        """Whether nothing is left for a close to do."""
        return self.core.inherited or wait_for(self._stopped, 0)

    def begin_close(self, *, clean: bool = True) -> None:
        """Unless it is `clean`, the peers get `PeerLost` after what was sent."""
        with self.lock:
            self.closed = True
            self.closing.set(True)
            message, manager = f"the endpoint {self.route} is closed", self.manager
            self.driver.submit(lambda now: manager.cancel_all(lambda: InvalidState(message), now))
            self.services.close()
            if not self._has_closed_connections:
                self._has_closed_connections = True
                self.core.close_connections(clean)

    def close(self, timeout: float | None = None) -> None:
        """Any number of threads may call it, and each waits for the delivery."""
        if self.core.inherited:
            return
        if self.owes_verdict or not self.is_gone:
            self.conclude(timeout)
        else:
            self._check_not_failed()

    def conclude(self, timeout: float | None) -> None:
        """Closes, and raises if anything is unconfirmed, even if another close has said so."""
        self.owes_verdict = True
        with self._stopping():
            try:
                self.begin_close()
                self.core.drain(timeout)
                self.owes_verdict = False
            except Error:
                self.owes_verdict = False
                raise
            finally:
                self.stop()
        self._check_not_failed()

    def close_if_unused(self) -> None:
        """Frees the port now, instead of a moment later on the manager's thread."""
        with self.lock:
            if self._holds:
                return
            self.services.close()
            if self.stats()["connections"]:
                return
            self.begin_close()
        with suppress(Error):  # The manager has warned of whatever was unconfirmed.
            self.close()

    def abort(self) -> None:
        _core.end_if_exiting()
        if not self.is_gone:
            with self._stopping():
                self.core.abort_connections()
                self.stop()

    def stop(self) -> None:
        """Gives back the port and the threads, and aborts what has not been delivered."""
        if self.is_gone:
            return
        self._stopping().release()
        if not self._has_thread or self.driver.is_current():
            self._finish()
        # A signal handler's thread may have the lock, without which the manager's cannot finish.
        elif _threads.is_mine(self.lock) or not wait_for(self._stopped, _STOP_WAIT):
            self._release()

    def _stopping(self) -> _core.Guard[None]:
        """Makes the manager's thread finish the endpoint."""
        return _core.Guard(None, [partial(setattr, self.driver, "stopping", True), self.core.wake])

    def _run(self) -> None:
        self.driver.after_round = self._close_when_idle
        try:
            self.driver.run()
        finally:
            self.driver.after_round = None
            self._finish()

    def _finish(self) -> None:
        try:
            self.begin_close(clean=not self.driver.failure)
            self.driver.run_round(0)
        finally:
            self._release()

    def _release(self) -> None:
        self.begin_close()
        self.core.stop()
        for transport in self.local.transports.values():
            transport.close()
        self._stopped.set(True)

    def _close_when_idle(self, now: float) -> float | None:
        manager = self.manager
        if self._holds or manager.connections or manager.handshakes:
            self._idle_since = 0
            return None
        with self.lock:
            if not self._holds:
                self._idle_since = self._idle_since or now
                linger = _DREQ_LINGER if manager.population[State.DREQ_SENT] else self._linger
                if now < self._idle_since + linger:
                    return self._idle_since + linger
                self.closed = self.driver.stopping = True
        return None


def open_endpoint(
    where: address.Address, options: Options, linger: float = 0, *, may_listen: bool = True
) -> Hold:
    """`where` is not a name. The result is the endpoint's only hold."""
    if sys.is_finalizing():
        raise InvalidState(f"cannot open an endpoint on {where}: the interpreter is shutting down")
    hold = Runtime(where, options, may_listen=may_listen).hold()
    hold.value.start(linger)
    return hold


def started() -> list[Runtime]:
    """The endpoints of this process that have a port and threads."""
    return [runtime for ref in _started.copy() if (runtime := ref()) and not runtime.is_gone]


def _close_all(clean: bool) -> None:
    if not (runtimes := started()):
        return
    _core.begin_exit()
    for runtime in runtimes:
        if not runtime.before_close:
            runtime.begin_close(clean=clean)
    for runtime in runtimes:
        if before_close := runtime.before_close:
            before_close(clean)
            runtime.begin_close(clean=clean)
    for runtime in runtimes:
        try:
            runtime.close()
        except Error as error:
            _log.info("at exit, %s", error)  # The manager has warned of each connection.
