"""Opening an RDMA port for an endpoint."""

import errno
import os
from typing import NamedTuple

from burstwire import _core, _log, address, mtu
from burstwire._interrupts import let_through
from burstwire._transports.verbs.fabric import Fabric, UdAddress
from burstwire.errors import BindError, ConfigError
from burstwire.params import Registry

_DEVICES = "/sys/class/infiniband_verbs"


class Rdma(NamedTuple):
    adapter: _core.Adapter | None = None
    fabric: Fabric | None = None
    #: Why the endpoint has neither an adapter nor a fabric.
    error: str | None = None


def absence() -> str | None:
    """Why there can be no verbs here, as far as that shows without loading libibverbs."""
    try:
        if any(name.startswith("uverbs") for name in os.listdir(_DEVICES)):
            return None
    except OSError as error:
        let_through(error)
        pass
    return f"this host has no RDMA device ({_DEVICES} lists none)"


def open_beside(route: _core.Route, registry: Registry, *, asked_for: bool) -> Rdma:
    """For the endpoint on an IP address. A failure is returned, since its other transports still work."""
    ip = route.socket_address[0]
    if not asked_for:
        if why := absence():
            return Rdma(error=why)
        if address.is_loopback(ip):
            return Rdma(error="the endpoint is bound to loopback")
    try:
        return Rdma(*_start(registry, ip, exposed=not address.is_loopback(ip)))
    except OSError as error:
        let_through(error)
        _log.info("the endpoint %s has no verbs: %s", route, error)
        return Rdma(error=str(error))


def open_alone(where: address.Address, registry: Registry) -> Rdma:
    """For the endpoint on an `ib://` address."""
    if where.port:
        raise ConfigError(f"cannot open an endpoint on {where}: the device numbers its queue pairs; write 0")
    gid, lid = where.gid_and_lid
    try:
        adapter, fabric = _start(registry, None if gid == "*" else gid, exposed=True)
    except OSError as error:
        let_through(error)
        raise BindError(errno.ENODEV, f"cannot open an endpoint on {where}: {error}") from None
    found_gid, _, found_lid = fabric.address.route.socket_address
    if gid not in ("*", found_gid) or lid not in (0, found_lid):
        adapter.close()
        raise BindError(
            errno.EADDRNOTAVAIL,
            f"cannot open an endpoint on {where}: the port found is {fabric.address.route}; "
            "choose another with ib_device, ib_port and gid_index",
        )
    return Rdma(adapter, fabric)


def _start(registry: Registry, local_ip: str | None, *, exposed: bool) -> tuple[_core.Adapter, Fabric]:
    """Opens the port, lets it cap the parameters, and only then sizes its queues. Raises `OSError`."""
    limits = registry.limits
    gid_index = None if limits.gid_index < 0 else limits.gid_index
    adapter = _core.Adapter(
        limits.ib_device or None, limits.ib_port or None, gid_index, local_ip, limits.pkey or None
    )
    device, number, gid_index, pkey = adapter.choice
    by = f"{device} port {number}"
    try:
        for name, maximum in adapter.maxima:
            registry.set_param_max(name, maximum, by=by)
        route, max_inline = adapter.start(registry.limits)
        registry.set_param_max("max_inline", max_inline, by=by)
    except ConfigError as error:
        adapter.close()
        raise OSError(str(error)) from None
    for name, chosen in ("ib_device", device), ("ib_port", number), ("gid_index", gid_index), ("pkey", pkey):
        if registry.get_param(name) != chosen:
            registry.set_param(name, chosen)
    size = mtu.round_down(min(limits.mtu, registry.limits.ib_mtu))
    return adapter, Fabric(UdAddress(route, size), device, number, exposed=exposed, adapter=adapter)
