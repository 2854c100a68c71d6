"""UDP, which also carries the handshake of a connection to an IP address if it gets through."""

import errno
import functools
import time

from burstwire import _core, _log, mtu
from burstwire.cm.session import Session
from burstwire.cm.transport import Carrier

_USUAL_LINK_MTU = 1500
#: Asking the kernel takes a socket, so a run of handshakes shares the answer for this many seconds.
_LINK_MTU_LIFE = 0.01
_HINTS = {
    errno.EACCES: "a firewall rejects UDP to {ip}, or that is a broadcast address",
    errno.ECONNREFUSED: "nothing listens on that port of {ip}, or a firewall rejects UDP to it",
    errno.EHOSTUNREACH: "there is no route to {ip}, or that host is down, or a firewall rejects UDP to it",
    errno.ENETUNREACH: "the network of {ip} is unreachable, or a firewall rejects UDP to it",
    errno.EINVAL: "this endpoint's own address cannot reach it; bind to a wildcard, or use burstwire.connect",
}


class Udp(Carrier):
    name = "udp"
    medium = "UDP"
    silence_hint = "its UDP port open"

    def __init__(self, core: _core.Endpoint, endpoint_id: int, configured_mtu: int) -> None:
        self._core, self._endpoint_id, self._configured_mtu = core, endpoint_id, configured_mtu

    def obstacle(self, route: _core.Route | None) -> str | None:
        if route is None or self.carries(route):
            return None
        return "the address is on the fabric" if route.is_ib else "the client came by TCP"

    def carries(self, route: _core.Route) -> bool:
        return not (route.is_ib or route.is_tcp)

    def explain(self, route: _core.Route, code: int) -> str:
        hint = _HINTS.get(code)
        return hint.format(ip=route.socket_address[0]) if hint else super().explain(route, code)

    def on_event(self, session: Session, name: str) -> None:
        try:
            self._core.dial_lane(session.id)
        except OSError as error:
            _log.info("no TCP socket to %s, so long messages go as datagrams: %s", session.route, error)

    def mtu(self, route: _core.Route) -> int:
        return _link_limit(self._configured_mtu, route, self._endpoint_id, time.monotonic() // _LINK_MTU_LIFE)

    def mtu_ladder(self, session: Session) -> tuple[int, ...]:
        return _ladder(session.pending.limits.mtu)


@functools.lru_cache(64)
def _link_limit(configured: int, route: _core.Route, _endpoint_id: int, _moment: float) -> int:
    """The largest datagram that the first link towards a peer takes. Nothing is sent.

    Endpoints may be in different network namespaces, so each has its own answers.
    """
    link_mtu, ipv6 = route.link_mtu() or _USUAL_LINK_MTU, ":" in route.socket_address[0]
    # On a link below our minimum nothing larger than a handshake crosses, and the connection says so.
    return mtu.udp_limit(configured, max(link_mtu, mtu.MINIMUM + 48), ipv6)


@functools.lru_cache(64)
def _ladder(limit: int) -> tuple[int, ...]:
    return tuple(mtu.probe_sizes(limit, verbs=False))
