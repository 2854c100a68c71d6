"""What an endpoint on this host gets, with the present environment."""

import socket
from typing import NamedTuple

from burstwire import _core, _verbs_info
from burstwire._node.runtime import Options, Runtime
from burstwire.address import Address
from burstwire.cli._common import TRANSPORTS
from burstwire.cm import encryption
from burstwire.params import Limits, Registry


class Host(NamedTuple):
    #: After the devices have capped it.
    registry: Registry
    #: Why each transport is not offered, or None if it is.
    obstacles: dict[str, str | None]
    #: What the kernel grants when asked for `socket_buffer`, by the sysctl that caps it.
    buffers: dict[str, int]
    rdma: _verbs_info.Survey
    #: What BURSTWIRE_ENCRYPT says.
    encrypt: bool | None

    @property
    def limits(self) -> Limits:
        return self.registry.limits


def examine(transport: str = "auto") -> Host:
    """Opens an endpoint like that of `connect`. It has no listener, and sends nothing."""
    encrypt, options = encryption.read_option(None), Options.read(None, False, transport, False, {})
    runtime = Runtime(Address("*", 0), options, may_listen=False)
    try:
        choice, received = runtime.local.offered, runtime.stats()["socket_buffer"]
    finally:
        runtime.close()
    rdma = _survey(runtime.limits)
    reasons = {"verbs": rdma["problem"]} | dict(choice.passed_over)
    obstacles = {
        name: None if name in choice.usable else reasons.get(name) or "the endpoint does not offer it"
        for name in TRANSPORTS
    }
    buffers = {"net.core.rmem_max": received, "net.core.wmem_max": _send_buffer(runtime.limits.socket_buffer)}
    return Host(options.registry, obstacles, buffers, rdma, encrypt)


def _survey(limits: Limits) -> _verbs_info.Survey:
    """The RDMA devices, and what an endpoint with these parameters on a wildcard address would choose."""
    gid_index = limits.gid_index if limits.gid_index >= 0 else None
    return _core.rdma_survey(limits.ib_device or None, limits.ib_port or None, gid_index)


def _send_buffer(size: int) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size)
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2  # Linux doubles it for bookkeeping
