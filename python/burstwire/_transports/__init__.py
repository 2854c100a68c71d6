"""The transports, and opening those that an endpoint can have. `cm/transport.py` says what each provides."""

import errno
from collections.abc import Callable
from typing import NamedTuple

from burstwire import _core, address
from burstwire._interrupts import let_through
from burstwire._transports.shm import SharedMemory
from burstwire._transports.sim import Simulated
from burstwire._transports.tcp import Tcp
from burstwire._transports.udp import Udp
from burstwire._transports.verbs import Verbs, adapter
from burstwire.cm.choice import Choice
from burstwire.cm.transport import Transport
from burstwire.errors import BindError, ConfigError
from burstwire.params import Registry

#: Best first.
NAMES = (SharedMemory.name, Verbs.name, Udp.name, Tcp.name)

#: The values of the `transport` option: "auto", a name, or a simulated network.
TransportOption = str | _core.SimNetwork

#: Failures to bind that move on to a name's next address. Doing so for a port in use would split one name
#: between two programs.
TRY_NEXT_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
#: How many of the system's UDP ports are tried for one whose number is free for TCP too.
_PORT_TRIES = 16


class Opened(NamedTuple):
    core: _core.Endpoint
    #: Gives the endpoint's own address, which on a fabric can change.
    route: Callable[[], _core.Route]
    transports: list[Transport]
    offered: Choice


def open_all(
    where: address.Address, wanted: TransportOption, registry: Registry, endpoint_id: int, may_listen: bool
) -> Opened:
    """The order is fixed: open the devices, let them cap the parameters, and only then size the core."""
    network = wanted if isinstance(wanted, _core.SimNetwork) else None
    wants_shm, wants_verbs = wanted in ("auto", "shm"), wanted in ("auto", "verbs")
    if where.is_ib and not wants_verbs:
        raise ConfigError(f"{where} needs verbs, but transport={wanted!r} was asked for")
    wants_tcp = wanted in ("auto", "tcp")
    devices, rdma = [] if where.is_ib else [_bind(where, network, registry)], adapter.Rdma()
    tcp_port = None
    try:
        if devices and wants_tcp and may_listen:
            tcp_port = _bind_tcp(where, devices, registry)
        for device in devices:
            for name, maximum in device.maxima.items():
                registry.set_param_max(name, maximum, by=f"the {device.name} device")
        if where.is_ib:
            rdma = adapter.open_alone(where, registry)
        elif wants_verbs:
            rdma = adapter.open_beside(devices[0].address, registry, asked_for=wanted == "verbs")
        limits = registry.limits
        core = _core.Endpoint(endpoint_id, devices, limits, wants_shm, network, rdma.adapter)
    except BaseException as error:
        if isinstance(tcp_port, _core.TcpPort):
            tcp_port.close()
        if isinstance(error, BindError) or not isinstance(error, OSError):
            raise
        let_through(error)
        raise BindError(
            error.errno, f"cannot open an endpoint on {where}: {error.strerror or error}"
        ) from None
    finally:
        for device in devices:
            device.close()
        if rdma.adapter:
            rdma.adapter.close()
    route = rdma.fabric.own_route if rdma.fabric and where.is_ib else _fixed(devices[0].address)
    if network:
        return Opened(core, route, [Simulated(core, endpoint_id, limits.mtu)], Choice((Simulated.name,)))

    transports: list[Transport] = [Udp(core, endpoint_id, limits.mtu)]
    offered = Choice(NAMES)
    for name in NAMES:
        if wanted not in ("auto", name):
            offered = offered.without(name, f"transport={wanted!r} was asked for")
    if wants_tcp:
        transports.append(Tcp(core, route(), limits.mtu, tcp_port, asked_for=wanted == "tcp"))
    if rdma.fabric:
        transports.append(Verbs(core, limits, rdma.fabric))
    elif rdma.error:
        offered = offered.without(Verbs.name, rdma.error)
    if core.shm_error:
        offered = offered.without(SharedMemory.name, f"it is not available: {core.shm_error}")
    elif wants_shm:
        transports.append(SharedMemory(core))
    return Opened(core, route, transports, offered)


def _fixed(route: _core.Route) -> Callable[[], _core.Route]:
    return lambda: route


def _bind_tcp(
    where: address.Address, devices: list[_core.Device], registry: Registry
) -> _core.TcpPort | OSError:
    """Takes the number of the UDP device's port. If any port will do, it may replace that device."""
    for tries_left in reversed(range(_PORT_TRIES)):
        try:
            return _core.TcpPort(devices[0].address)
        except OSError as error:
            let_through(error)
            failure = OSError(error.errno, error.strerror)
        if where.port or failure.errno != errno.EADDRINUSE or not tries_left:
            break
        devices[0].close()
        devices[0] = _bind(where, None, registry)
    return failure


def _bind(where: address.Address, network: _core.SimNetwork | None, registry: Registry) -> _core.Device:
    code, reason = None, None
    for ip, port, scope in address.resolve(where, bind=True):
        try:
            if network:
                return network.bind(port)
            return _core.Device.udp(ip, port, scope, registry.limits.socket_buffer)
        except OSError as error:
            let_through(error)
            code, reason = error.errno, error.strerror
            if code not in TRY_NEXT_ADDRESS:
                break
    raise BindError(code, f"cannot open an endpoint on {where}: {reason}")
