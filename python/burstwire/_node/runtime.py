"""One open endpoint: its devices, the core and the connection manager, from opening to closing."""

import errno
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from burstwire import _adapter, _core, _log, address
from burstwire._node import at_exit
from burstwire._waiting import closed_error
from burstwire.cm import auth, paths
from burstwire.cm.driver import Driver
from burstwire.cm.fabric import Fabric
from burstwire.cm.manager import Manager
from burstwire.cm.session import COUNTERS, Station
from burstwire.errors import BindError, ConfigError, InvalidState
from burstwire.params import Limits, Registry

Transport = str | _core.SimNetwork

#: Failures to bind that move on to a name's next address. Doing so for a port in use would split one name
#: between two programs.
TRY_NEXT_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Options(NamedTuple):
    """An endpoint's settings, checked, with the environment folded in."""

    secret: bytes | None
    allow_anonymous: bool
    transport: Transport
    registry: Registry

    @classmethod
    def read(
        cls, secret: object, allow_anonymous: object, transport: object, params: dict[str, object]
    ) -> "Options":
        name = "transport"
        if transport == "auto" and (chosen := os.environ.get("BURSTWIRE_TRANSPORT", "").strip().lower()):
            name, transport = "BURSTWIRE_TRANSPORT", chosen
        known = ("auto", *paths.TRANSPORTS)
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
            namespace = paths.network_namespace()
        except OSError:
            namespace = 0
        return self.secret, self.allow_anonymous, self.transport, self.registry.limits, namespace


def _open_device(where: address.Address, options: Options) -> _core.Device:
    code, reason = None, None
    for ip, port, scope in address.resolve(where, bind=True):
        try:
            if isinstance(options.transport, _core.SimNetwork):
                return options.transport.bind(port)
            return _core.Device.udp(ip, port, scope, options.registry.limits.socket_buffer)
        except OSError as error:
            code, reason = error.errno, error.strerror
            if code not in TRY_NEXT_ADDRESS:
                break
    raise BindError(code, f"cannot open an endpoint on {where}: {reason}")


class _Verbs(NamedTuple):
    adapter: _core.Adapter | None = None
    fabric: Fabric | None = None
    #: Why there is neither.
    error: str | None = None


def _verbs_beside(device: _core.Device, options: Options) -> _Verbs:
    """Whatever goes wrong here, the other transports still work."""
    if options.transport not in ("auto", "verbs"):
        return _Verbs()
    ip = device.address.socket_address[0]
    if options.transport == "auto":
        if absence := _adapter.absence():
            return _Verbs(error=absence)
        if address.is_loopback(ip):
            return _Verbs(error="the endpoint is bound to loopback")
    try:
        return _Verbs(*_adapter.start(options.registry, ip, exposed=not address.is_loopback(ip)))
    except OSError as error:
        _log.info("the endpoint %s has no verbs: %s", device.address, error)
        return _Verbs(error=str(error))


def _verbs_alone(where: address.Address, options: Options) -> _Verbs:
    if options.transport not in ("auto", "verbs"):
        raise ConfigError(f"{where} needs verbs, but transport={options.transport!r} was asked for")
    if where.port:
        raise ConfigError(f"cannot open an endpoint on {where}: the device numbers its queue pairs; write 0")
    gid, lid = where.gid_and_lid
    try:
        adapter, fabric = _adapter.start(options.registry, None if gid == "*" else gid, exposed=True)
    except OSError as error:
        raise BindError(errno.ENODEV, f"cannot open an endpoint on {where}: {error}") from None
    found_gid, _, found_lid = fabric.port.route.socket_address
    if gid not in ("*", found_gid) or lid not in (0, found_lid):
        adapter.close()
        raise BindError(
            errno.EADDRNOTAVAIL,
            f"cannot open an endpoint on {where}: the port found is {fabric.port.route}; "
            "choose another with ib_device, ib_port and gid_index",
        )
    return _Verbs(adapter, fabric)


def _transports(wanted: Transport, shm_error: str | None, verbs_error: str | None) -> paths.Choice:
    if isinstance(wanted, _core.SimNetwork):
        return paths.Choice(("sim",))
    choice = paths.Choice(paths.TRANSPORTS)
    for other in paths.TRANSPORTS:
        if wanted not in ("auto", other):
            choice = choice.without(other, f"transport={wanted!r} was asked for")
    choice = choice.without("verbs", verbs_error) if verbs_error else choice
    return choice.without("shm", f"it is not available: {shm_error}") if shm_error else choice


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
        network = options.transport if isinstance(options.transport, _core.SimNetwork) else None
        endpoint_id = int.from_bytes(random_bytes(8))

        # The order is fixed: open the devices, cap the parameters, and only then size anything.
        devices, verbs = [] if where.is_ib else [_open_device(where, options)], _Verbs()
        try:
            for device in devices:
                for name, maximum in device.maxima.items():
                    options.registry.set_param_max(name, maximum, by=f"the {device.name} device")
            verbs = _verbs_beside(devices[0], options) if devices else _verbs_alone(where, options)
            self.limits: Limits = options.registry.limits
            shared_memory = options.transport in ("auto", "shm")
            self.core = _core.Endpoint(
                endpoint_id, devices, self.limits, shared_memory, network, verbs.adapter
            )
        except BindError:
            raise
        except OSError as error:
            raise BindError(
                error.errno, f"cannot open an endpoint on {where}: {error.strerror or error}"
            ) from None
        finally:
            for device in devices:
                device.close()
            if verbs.adapter:
                verbs.adapter.close()
        self.route = verbs.fabric.port.route if verbs.fabric and where.is_ib else devices[0].address

        transports = _transports(options.transport, self.core.shm_error, verbs.error)
        host = paths.host_identity() if "shm" in transports.usable else b""
        counters = Counter(dict.fromkeys(COUNTERS, 0))
        simulated = network is not None
        self.manager = Manager(
            Station(
                self.core,
                endpoint_id,
                self.limits,
                options.secret,
                transports,
                host,
                simulated,
                random_bytes,
                counters,
                verbs.fabric,
            )
        )
        if network and network.virtual_time:
            self.driver = Driver(self.manager, lambda: network.now_ns / 1e9)
        else:
            self.driver = Driver(self.manager)
            self.driver.start()
            at_exit.register(self)

    def check_open(self) -> None:
        self.core.check()
        if self.closed:
            raise closed_error(f"the endpoint {self.route}")

    def stats(self) -> dict[str, int]:
        station = self.manager.station
        return dict(self.core.counters()) | station.counters | {"handshakes": self.manager.handshakes}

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
            if fabric := self.manager.station.fabric:
                fabric.close()
            at_exit.unregister(self)

    def close(self, timeout: float | None = None) -> None:
        if not self.core.inherited and self.begin_close():
            self.finish_close(timeout)

    def abort(self) -> None:
        if not self.core.inherited:
            self.core.abort_connections()
            if self.begin_close():
                self.finish_close(None, drain=False)
