"""Opening an RDMA port for an endpoint."""

import os

from burstwire import _core, mtu
from burstwire.cm.fabric import Fabric, Port
from burstwire.errors import ConfigError
from burstwire.params import Registry

_DEVICES = "/sys/class/infiniband_verbs"


def absence() -> str | None:
    """Why there can be no verbs here, as far as that shows without loading libibverbs."""
    try:
        if any(name.startswith("uverbs") for name in os.listdir(_DEVICES)):
            return None
    except OSError:
        pass
    return f"this host has no RDMA device ({_DEVICES} lists none)"


def start(registry: Registry, local_ip: str | None, *, exposed: bool) -> tuple[_core.Adapter, Fabric]:
    """Opens the port, lets it cap the parameters, and only then sizes its queues. Raises `OSError`."""
    limits = registry.limits
    gid_index = None if limits.gid_index < 0 else limits.gid_index
    adapter = _core.Adapter(limits.ib_device or None, limits.ib_port or None, gid_index, local_ip)
    device, number, gid_index = adapter.choice
    by = f"{device} port {number}"
    try:
        for name, maximum in adapter.maxima:
            registry.set_param_max(name, maximum, by=by)
        route, max_inline = adapter.start(registry.limits)
        registry.set_param_max("max_inline", max_inline, by=by)
    except ConfigError as error:
        adapter.close()
        raise OSError(str(error)) from None
    for name, chosen in ("ib_device", device), ("ib_port", number), ("gid_index", gid_index):
        if registry.get_param(name) != chosen:
            registry.set_param(name, chosen)
    size = mtu.round_down(min(limits.mtu, registry.limits.ib_mtu))
    return adapter, Fabric(Port(route, size), device, number, exposed=exposed)
