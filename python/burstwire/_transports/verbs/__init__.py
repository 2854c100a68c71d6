"""InfiniBand and RoCE: one UD queue pair for each endpoint, and RC queue pairs for long messages."""

from burstwire import _core, mtu
from burstwire._transports.verbs.fabric import Fabric, UdAddress, has_flags
from burstwire._transports.verbs.lanes import Lanes
from burstwire.cm.messages import Field, Message
from burstwire.cm.session import Session
from burstwire.cm.transport import Carrier, Unusable
from burstwire.errors import Unreachable
from burstwire.params import Limits


class Verbs(Carrier):
    name = "verbs"
    why_not_chosen = "the client could not reach this end over the fabric"
    medium = "the fabric"
    silence_hint = "is that still its queue pair"
    # Beside private data, the reasons would not fit a datagram of 1024 bytes.
    fits_reasons = False
    # Encryption would rule RDMA out, which is what a fabric is for.
    encrypts_by_default = False

    def __init__(self, core: _core.Endpoint, limits: Limits, fabric: Fabric) -> None:
        self.fabric = fabric
        self.refusal = None if fabric.exposed else "that endpoint is bound to loopback"
        self._core, self._lanes = core, Lanes(core, limits)
        #: The peer of each session that uses the fabric or may yet do so, by the session's id.
        self._peers: dict[int, UdAddress] = {}
        #: The sessions whose path record is still to come from the subnet administrator.
        self._unresolved: set[int] = set()

    def obstacle(self, route: _core.Route | None) -> str | None:
        return self._core.fabric_problem()

    def is_loopback(self, route: _core.Route) -> bool:
        return False

    def carries(self, route: _core.Route) -> bool:
        return route.is_ib

    def mtu(self, route: _core.Route) -> int:
        return self.fabric.address.mtu

    def mtu_ladder(self, session: Session) -> tuple[int, ...]:
        peer = self._peers.get(session.id)
        return tuple(mtu.probe_sizes(peer.mtu if peer else session.pending.limits.mtu, verbs=True))

    def is_same_peer(self, dialled: _core.Route, source: _core.Route) -> bool:
        # Within an InfiniBand subnet, a packet shows its sender's LID and no GID.
        start = 1 if dialled.socket_address[2] else 0
        return dialled.socket_address[start:] == source.socket_address[start:]

    def offer(self, session: Session) -> None:
        session.pending.message.fields.update(self.fabric.field(None))
        if session.route.is_ib:
            self._peers[session.id] = UdAddress(session.route, self.fabric.address.mtu)
            self._unresolved.add(session.id)

    def screen(self, message: Message) -> None:
        UdAddress.of(message)

    def answer(self, session: Session, request: Message) -> None:
        self._peers[session.id] = self.fabric.narrow(UdAddress.of(request))
        session.pending.message.fields.update(self.fabric.field(None))

    def join(self, session: Session, reply: Message, now: float) -> None:
        peer = self.fabric.narrow(UdAddress.of(reply))
        has_fallback = session.pending.choice.usable[-1] != self.name
        if dialled := self._peers.get(session.id):
            self._peers[session.id] = dialled._replace(mtu=min(peer.mtu, dialled.mtu))
            if not has_flags(reply):
                # This listener goes by its own port alone, and the two RC queue pairs must agree.
                session.route = dialled.route
        elif has_fallback and (why := self.fabric.recent_failure(peer.route, now)):
            raise Unusable(why)
        else:
            self._peers[session.id] = peer
            self._unresolved.add(session.id)

    def resolve(self, session: Session, now: float) -> bool:
        if session.id not in self._unresolved:
            return True
        if why := self.fabric.mismatch(self._peers[session.id].route):
            raise Unusable(why)
        try:
            peer = self.fabric.resolve(self._peers[session.id], now)
        except Unreachable as error:
            raise Unusable(str(error)) from None
        if peer is None:
            return False
        self._peers[session.id] = peer
        self._unresolved.remove(session.id)
        if session.route.is_ib:
            # An address does not say whether its port needs a routing header, and every port takes one.
            session.route = peer.route.with_grh() if peer.route.socket_address[2] else peer.route
            session.pending.routes = [session.route]
            session.pending.message.fields.update(self.fabric.field(peer))
        return True

    def prove(self, session: Session) -> tuple[_core.Route, dict[int, bytes]]:
        peer = self._peers[session.id]
        return peer.route, self.fabric.field(peer)

    def on_probe(self, session: Session, probe: Message) -> None:
        # Unlike the REQ, a probe has the MTU and the timer of the client's path record.
        if session.id in self._peers and Field.FABRIC in probe.fields:
            self._peers[session.id] = self.fabric.narrow(UdAddress.of(probe))

    def on_failure(self, session: Session, why: str, now: float) -> None:
        self.fabric.note_failure(self._peers[session.id].route, why, now)

    def discard(self, session: Session) -> None:
        self._peers.pop(session.id, None)
        self._unresolved.discard(session.id)

    def on_message(self, session: Session, message: Message) -> None:
        self._lanes.on_message(session, self._peers[session.id], message)

    def on_event(self, session: Session, name: str) -> None:
        if name == "wants_lane":
            self._lanes.ask(session, self._peers[session.id])

    def run_timers(self, now: float) -> float | None:
        return self._lanes.run_timers(now)

    def close(self) -> None:
        self.fabric.close()
