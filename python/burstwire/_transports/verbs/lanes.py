"""Lanes: the RC queue pairs of connections that ask for one. Until it is set up, they use datagrams."""

import struct

from burstwire import _core, _log
from burstwire._transports.verbs.fabric import UdAddress
from burstwire.backoff import Backoff, draw_jitter
from burstwire.cm.messages import Field, Kind, Malformed, Message, clip
from burstwire.cm.session import Session
from burstwire.cm.table import State
from burstwire.params import Limits

#: The queue pair, its first sequence number, its MTU, and the reads that it serves at once.
_END = struct.Struct("<IIHB")


class _Request:
    def __init__(self, session: Session, ours: tuple[int, int, int, int], backoff: Backoff) -> None:
        self.session, self.ours, self.backoff = session, ours, backoff
        self.tries, self.due = 0, 0.0


class Lanes:
    """Each end answers an RC_REQ only once it has connected, so requests may cross, repeat and be lost."""

    def __init__(self, core: _core.Endpoint, limits: Limits) -> None:
        self._core, self._limits, self._jitter = core, limits, draw_jitter()
        self._requests: dict[int, _Request] = {}

    def ask(self, session: Session, peer: UdAddress) -> None:
        try:
            ours = self._core.open_lane(session.id, peer.mtu)
        except OSError as error:
            return self._give_up(session, str(error))
        limits = self._limits
        waits = Backoff(
            round(limits.reply_time * 1000), round(limits.backoff_cap * 1000), jitter=self._jitter
        )
        self._requests[session.id] = _Request(session, ours, waits)

    def run_timers(self, now: float) -> float | None:
        if not self._requests:
            return None
        for request in [request for request in self._requests.values() if request.due <= now]:
            session = request.session
            if session.state is not State.ESTABLISHED:
                del self._requests[session.id]
            elif request.tries > self._limits.retries:
                self._give_up(session, f"no answer to {request.tries} tries")
            else:
                request.tries, request.due = request.tries + 1, now + next(request.backoff) / 1000
                self._send(session, Kind.RC_REQ, {Field.LANE: _END.pack(*request.ours)})
        return min((request.due for request in self._requests.values()), default=None)

    def on_message(self, session: Session, peer: UdAddress, message: Message) -> None:
        if message.kind is Kind.RC_REQ:
            fields: dict[int, bytes] = {Field.ANSWERS: message.get(Field.LANE)[: _END.size]}
            try:
                fields[Field.LANE] = _END.pack(*self._join(session, peer, message))
            except OSError as error:
                fields[Field.TEXT] = clip(str(error))[:160]  # It must fit the smallest MTU.
            return self._send(session, Kind.RC_REP, fields)
        request = self._requests.get(session.id)
        if request is None or message.get(Field.ANSWERS) != _END.pack(*request.ours):
            return None
        if not message.get(Field.LANE):
            return self._give_up(session, f"at the peer, {message.text(Field.TEXT)}")
        try:
            self._join(session, peer, message)
        except OSError as error:
            return self._give_up(session, str(error))
        del self._requests[session.id]
        return self._core.settle_lane(session.id, request.ours)

    def _join(self, session: Session, peer: UdAddress, message: Message) -> tuple[int, int, int, int]:
        try:
            theirs = _END.unpack_from(message.get(Field.LANE))
        except struct.error:
            raise Malformed("no RC queue pair is named") from None
        return self._core.join_lane(session.id, peer.mtu, theirs, peer.ack_timer)

    def _send(self, session: Session, kind: Kind, fields: dict[int, bytes]) -> None:
        self._core.send_control(session.route, session.pack(kind, fields))

    def _give_up(self, session: Session, why: str) -> None:
        _log.info("no RC queue pair to %s, so long messages go as datagrams: %s", session.route, why)
        self._requests.pop(session.id, None)
        self._core.settle_lane(session.id, None)
