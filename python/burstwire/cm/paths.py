"""Which transports two endpoints have in common, and how large their datagrams may be."""

import hashlib
import os
from typing import NamedTuple

from burstwire import _core, mtu
from burstwire.cm.messages import Field, Message, clip

#: Best first.
TRANSPORTS = ("shm", "verbs", "udp")

_USUAL_LINK_MTU = 1500


class Path(NamedTuple):
    """Where an established connection's packets go. On shared memory those are only its keepalives."""

    route: _core.Route
    endpoint_id: int
    initial_mtu: int
    mtu_ladder: list[int]


class Choice(NamedTuple):
    """The transports that are still in the running, best first, and why each of the others is not."""

    usable: tuple[str, ...]
    passed_over: tuple[tuple[str, str], ...] = ()

    def without(self, transport: str, why: str) -> "Choice":
        if transport not in self.usable:
            return self
        usable = tuple(other for other in self.usable if other != transport)
        return Choice(usable, (*self.passed_over, (transport, why)))

    def over(self, route: _core.Route) -> "Choice":
        return self.without("udp", "the address is on the fabric") if route.is_ib else self

    def shared_with(self, message: Message, peer: str) -> "Choice":
        offered = message.text(Field.PATHS).split(",")
        reasons = dict(line.partition(": ")[::2] for line in message.text(Field.PASSED_OVER).splitlines())
        choice = self
        for transport in self.usable:
            if transport not in offered:
                choice = choice.without(
                    transport, f"at the {peer}, {reasons.get(transport, 'it is not offered')}"
                )
        return choice

    def fields(self, with_reasons: bool) -> dict[int, bytes]:
        fields: dict[int, bytes] = {Field.PATHS: ",".join(self.usable).encode()}
        if with_reasons:
            fields[Field.PASSED_OVER] = clip(
                "\n".join(f"{name}: {why[:120]}" for name, why in self.passed_over)
            )
        return fields

    def explain(self) -> str:
        return "; ".join(f"{transport}: {why}" for transport, why in self.passed_over)


def host_identity() -> bytes:
    """Equal only where abstract Unix sockets are shared. Empty if that cannot be known."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return hashlib.sha256(boot.read() + str(network_namespace()).encode()).digest()[:16]
    except OSError:
        return b""


def network_namespace() -> int:
    return os.stat("/proc/thread-self/ns/net").st_ino


def udp_limit(configured: int, route: _core.Route) -> int:
    """The largest datagram that the first link towards a peer takes. Nothing is sent."""
    link_mtu, ipv6 = route.link_mtu() or _USUAL_LINK_MTU, ":" in route.socket_address[0]
    # On a link below our minimum nothing larger than a handshake crosses, and the connection says so.
    return mtu.udp_limit(configured, max(link_mtu, mtu.MINIMUM + 48), ipv6)


def path_to(route: _core.Route, endpoint_id: int, limit: int) -> Path:
    return Path(route, endpoint_id, mtu.initial(limit), mtu.probe_sizes(limit, route.is_ib))
