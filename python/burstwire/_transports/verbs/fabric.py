"""An endpoint's place on an InfiniBand or RoCE fabric, and the way from there to a peer's."""

import socket
import struct
from typing import TYPE_CHECKING, NamedTuple

from burstwire import _core, _log, mtu
from burstwire.cm.messages import Field, Malformed, Message
from burstwire.errors import Timeout, Unreachable

if TYPE_CHECKING:
    from burstwire.sa import Resolver


_ADDRESS = struct.Struct("<16sHIHB")
#: On InfiniBand a byte of flags follows the address. The first release neither sends nor reads it.
_NEEDS_GRH = 0x01
#: A failed probe or a silent administrator is not waited for again within this many seconds.
_MEMORY = 30.0
_MAX_FAILURES = 4096
#: About 3 s in all, which a listener's retries outlast.
_QUERY = {"start_ms": 250, "cap_ms": 1000, "retries": 3}


class UdAddress(NamedTuple):
    """A UD queue pair, and what the path to it allows."""

    route: _core.Route
    mtu: int
    #: The least RC ack timer that covers a packet's lifetime there and back.
    ack_timer: int = 0

    def pack(self) -> bytes:
        gid, queue_pair, lid = self.route.socket_address
        packed = socket.inet_pton(socket.AF_INET6, gid if ":" in gid else f"::ffff:{gid}")
        flags = bytes([_NEEDS_GRH if self.route.needs_grh else 0]) if lid else b""
        return _ADDRESS.pack(packed, lid, queue_pair, self.mtu, self.ack_timer) + flags

    @classmethod
    def of(cls, message: Message) -> "UdAddress":
        if len(value := message.get(Field.FABRIC)) < _ADDRESS.size:
            raise Malformed("the fabric address is missing")
        gid, lid, queue_pair, size, ack_timer = _ADDRESS.unpack_from(value)
        if size not in mtu.IB_MTUS or queue_pair >> 24 or ack_timer > 31:
            raise Malformed("the fabric address is out of range")
        route = _core.Route.ib(socket.inet_ntop(socket.AF_INET6, gid), queue_pair, lid, 0)
        needs_grh = lid and has_flags(message) and value[_ADDRESS.size] & _NEEDS_GRH
        return cls(route.with_grh() if needs_grh else route, size, ack_timer)


def has_flags(message: Message) -> bool:
    """Whether the sender tells of its need for a routing header. If so, it also answers one with one."""
    return len(message.get(Field.FABRIC)) > _ADDRESS.size


class Fabric:
    """Only the manager's thread calls, and nothing here waits."""

    def __init__(
        self,
        address: UdAddress,
        device: str,
        number: int,
        *,
        exposed: bool,
        adapter: _core.Adapter | None = None,
    ) -> None:
        self.address = address
        #: Whether a handshake may start on the fabric.
        self.exposed = exposed
        self._device, self._number, self._adapter = device, number, adapter
        self._gid, _, self._lid = address.route.socket_address
        self._resolver: Resolver | None = None
        self._silent_until = 0.0
        self._failures: dict[tuple[str, int], tuple[float, str]] = {}

    def own_route(self) -> _core.Route:
        """Any thread may call. The number changes on a device that cannot reset a queue pair."""
        if not self._adapter or not (queue_pair := self._adapter.new_queue_pair):
            return self.address.route
        route = _core.Route.ib(self._gid, queue_pair, self._lid, 0)
        return route.with_grh() if self.address.route.needs_grh else route

    def field(self, peer: UdAddress | None) -> dict[int, bytes]:
        """Our own address, with what we know of the path to `peer`."""
        return {Field.FABRIC: (peer or self.address)._replace(route=self.own_route()).pack()}

    def narrow(self, peer: UdAddress) -> UdAddress:
        return peer._replace(mtu=mtu.negotiate(self.address.mtu, peer.mtu))

    def mismatch(self, route: _core.Route) -> str | None:
        """Why no packet can get from our port to that one, where the addresses alone show it."""
        gid, _, lid = route.socket_address
        if lid and not self._lid:
            return f"{route} is on InfiniBand, and {self._device} is a RoCE device"
        if not self._lid and (":" in gid) != (":" in self._gid):
            return f"the GIDs {self._gid} and {gid} are of different IP versions; choose with gid_index"
        return None

    def recent_failure(self, route: _core.Route, now: float) -> str | None:
        until, why = self._failures.get(route.socket_address[::2], (0.0, ""))
        return why if now < until else None

    def note_failure(self, route: _core.Route, why: str, now: float) -> None:
        if len(self._failures) >= _MAX_FAILURES:
            self._failures.clear()
        self._failures[route.socket_address[::2]] = now + _MEMORY, why
        if self._resolver:
            self._resolver.forget(_destination(route))

    def resolve(self, peer: UdAddress, now: float) -> UdAddress | None:
        """On InfiniBand, what the subnet administrator says of the path, or None while it is being asked.

        With no answer, the ports' own values stand. Raises `Unreachable` if there is no path.
        """
        if not self._lid:
            return peer
        from burstwire import sa

        gid, queue_pair, lid = peer.route.socket_address
        try:
            resolver = self._open_resolver(now)
            record = resolver.path(_destination(peer.route), timeout=0) if resolver else None
        except Timeout:
            return None
        except sa.NoAnswer as error:
            self._do_without(error, now)
            record = None
        if record:
            route = _core.Route.ib(gid, queue_pair, record.dlid, record.service_level)
            # A hop limit above 1 says that the path crosses a router.
            if peer.route.needs_grh or record.hop_limit > 1:
                route = route.with_grh()
            return UdAddress(route, mtu.negotiate(peer.mtu, record.mtu), min(record.packet_lifetime + 1, 31))
        if not lid:
            raise Unreachable(f"no subnet administrator gives the LID of {gid}; write ib://LID@[GID]:QPN")
        return peer

    def _open_resolver(self, now: float) -> "Resolver | None":
        from burstwire import sa

        if now < self._silent_until:
            return None
        pkey = self._adapter.choice[3] if self._adapter else None
        try:
            self._resolver = self._resolver or sa.Resolver(self._device, self._number, pkey=pkey, **_QUERY)
        except Unreachable as error:
            self._do_without(error, now)
            self._silent_until = float("inf")
        return self._resolver

    def _do_without(self, error: Unreachable, now: float) -> None:
        _log.warning("%s; using the port's own MTU, and `service_level` or else level 0", error)
        self._silent_until = now + _MEMORY

    def close(self) -> None:
        if self._resolver:
            self._resolver.close()


def _destination(route: _core.Route) -> int | str:
    gid, _, lid = route.socket_address
    return lid if gid == "::" else gid if ":" in gid else f"::ffff:{gid}"
