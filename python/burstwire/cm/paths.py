"""Which transports two endpoints have in common, and how large their datagrams may be."""

import functools
import hashlib
import os
import time
from typing import NamedTuple

from burstwire import _core, mtu
from burstwire.cm.messages import Field, Message, clip, printable

#: Best first.
TRANSPORTS = ("shm", "verbs", "udp")

_USUAL_LINK_MTU = 1500
#: Asking the kernel takes a socket, so a run of handshakes shares the answer for this many seconds.
_LINK_MTU_LIFE = 0.01


class Path(NamedTuple):
    """Where an established connection's packets go. On shared memory those are only its keepalives."""

    route: _core.Route
    endpoint_id: int
    initial_mtu: int
    mtu_ladder: tuple[int, ...]


class Choice(NamedTuple):
    """The transports that are still in the running, best first, and why each of the others is not."""

    usable: tuple[str, ...]
    passed_over: tuple[tuple[str, str], ...] = ()

    def without(self, transport: str, why: str) -> "Choice":
        return _without(self, transport, why) if transport in self.usable else self

    def over(self, route: _core.Route) -> "Choice":
        return self.without("udp", "the address is on the fabric") if route.is_ib else self

    def shared_with(self, message: Message, peer: str) -> "Choice":
        return _shared(self, message.get(Field.PATHS), message.get(Field.PASSED_OVER), peer)

    def fields(self, with_reasons: bool) -> dict[int, bytes]:
        return _fields(self, with_reasons).copy()

    def explain(self) -> str:
        return "; ".join(f"{transport}: {why}" for transport, why in self.passed_over)


# Handshakes mostly come in runs that are alike, so what follows from their content is cached.
@functools.lru_cache(64)
def _without(choice: Choice, transport: str, why: str) -> Choice:
    usable = tuple(other for other in choice.usable if other != transport)
    return Choice(usable, (*choice.passed_over, (transport, why)))


@functools.lru_cache(64)
def _shared(choice: Choice, paths: bytes, passed_over: bytes, peer: str) -> Choice:
    offered = printable(paths).split(",")
    reasons = dict(line.partition(": ")[::2] for line in printable(passed_over).splitlines())
    for transport in choice.usable:
        if transport not in offered:
            choice = choice.without(
                transport, f"at the {peer}, {reasons.get(transport, 'it is not offered')}"
            )
    return choice


@functools.lru_cache(64)
def _fields(choice: Choice, with_reasons: bool) -> dict[int, bytes]:
    fields: dict[int, bytes] = {Field.PATHS: ",".join(choice.usable).encode()}
    if with_reasons:
        fields[Field.PASSED_OVER] = clip(
            "\n".join(f"{name}: {why[:120]}" for name, why in choice.passed_over)
        )
    return fields


def host_identity() -> bytes:
    """Equal only where abstract Unix sockets are shared. Empty if that cannot be known."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return hashlib.sha256(boot.read() + str(network_namespace()).encode()).digest()[:16]
    except OSError:
        return b""


def network_namespace() -> int:
    return os.stat("/proc/thread-self/ns/net").st_ino


def udp_limit(configured: int, route: _core.Route, endpoint_id: int) -> int:
    """The largest datagram that an endpoint's first link towards a peer takes. Nothing is sent."""
    return _udp_limit(configured, route, endpoint_id, time.monotonic() // _LINK_MTU_LIFE)


@functools.lru_cache(64)
def _udp_limit(configured: int, route: _core.Route, _endpoint_id: int, _moment: float) -> int:
    """Endpoints may be in different network namespaces, so each has its own answers."""
    link_mtu, ipv6 = route.link_mtu() or _USUAL_LINK_MTU, ":" in route.socket_address[0]
    # On a link below our minimum nothing larger than a handshake crosses, and the connection says so.
    return mtu.udp_limit(configured, max(link_mtu, mtu.MINIMUM + 48), ipv6)


@functools.lru_cache(64)
def path_to(route: _core.Route, endpoint_id: int, limit: int) -> Path:
    return Path(route, endpoint_id, mtu.initial(limit), tuple(mtu.probe_sizes(limit, route.is_ib)))
