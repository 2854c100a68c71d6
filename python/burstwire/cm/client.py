"""The active side: making a request, and judging the answers."""

import errno
import os

from burstwire import _core
from burstwire.cm import auth
from burstwire.cm.fabric import Port
from burstwire.cm.messages import Field, Kind, Message, Reason, signed
from burstwire.cm.session import Handshake, Outcome, Session, Station
from burstwire.errors import AuthError, Error, Rejected, Unreachable

#: Failures of a send that a retry will not cure.
_FINAL = {
    errno.EACCES,
    errno.EADDRNOTAVAIL,
    errno.EAFNOSUPPORT,
    errno.ECONNREFUSED,
    errno.EHOSTUNREACH,
    errno.EINVAL,
    errno.ENETUNREACH,
}
_HINTS = {
    errno.ECONNREFUSED: "nothing listens on that port",
    errno.EINVAL: "this endpoint's own address cannot reach it; bind to a wildcard, or use burstwire.connect",
}
_ERRORS: dict[int, type[Error]] = {Reason.USER: Rejected, Reason.BUSY: Rejected, Reason.AUTH: AuthError}


def prepare(
    station: Station, session: Session, service: int, private_data: bytes, outcome: Outcome
) -> Handshake:
    choice = station.choice().over(session.route)
    fields = choice.fields(with_reasons=False) | {
        Field.TERMS: station.terms(session.route, service).pack(),
        Field.HOST: station.host,
        Field.PRIVATE_DATA: private_data,
    }
    if "shm" in choice.usable:
        station.core.expect_memory(session.id)
    handshake = Handshake(outcome, Message(Kind.REQ, 0, session.id, fields), choice, station.limits)
    if fabric := station.fabric:
        fields |= fabric.field(None)
        if session.route.is_ib:
            session.far, handshake.locating = Port(session.route, fabric.port.mtu), True
    return handshake


def locate(station: Station, session: Session, now: float) -> bool:
    """Whether the way over the fabric is known yet. Raises `Unreachable` if there is none."""
    handshake, fabric = session.pending, station.fabric
    if not (handshake.locating and fabric and session.far):
        return True
    if why := fabric.mismatch(session.far.route):
        raise Unreachable(why)
    if (far := fabric.locate(session.far, now)) is None:
        return False
    session.far, handshake.locating = far, False
    if session.route.is_ib:
        session.route, handshake.routes = far.route, [far.route]
        handshake.message.fields.update(fabric.field(far))
    return True


def request(station: Station, handshake: Handshake) -> bytes:
    transcript = handshake.transcript = handshake.message.transcript()
    if not handshake.cookie:
        return transcript
    return signed(
        transcript, auth.prove_request(station.secret, transcript, handshake.cookie), handshake.cookie
    )


def _same_place(dialled: _core.Route, source: _core.Route) -> bool:
    # Within an InfiniBand subnet, a packet shows its sender's LID and no GID.
    start = 1 if dialled.is_ib and dialled.socket_address[2] else 0
    return dialled.socket_address[start:] == source.socket_address[start:]


def take_challenge(station: Station, session: Session, source: _core.Route, message: Message) -> bool:
    """Settles on the route that answered. Returns whether the request should go again at once."""
    handshake, cookie = session.pending, message.get(Field.COOKIE)
    answered = [route for route in handshake.routes if _same_place(route, source)]
    if cookie == handshake.cookie or len(cookie) > 64 or (handshake.challenges and not answered):
        return False
    if (route := (answered or handshake.routes)[0]) != session.route:
        session.route = route
        terms = station.terms(session.route, handshake.message.terms().service)
        handshake.message.fields[Field.TERMS] = terms.pack()
    handshake.routes, handshake.cookie = [session.route], cookie
    handshake.challenges += 1
    # A slow listener answers every retry with another cookie. Those can wait for the timer.
    return handshake.challenges <= 2


def take_reply(station: Station, session: Session, reply: Message, now: float) -> Error | None:
    """Sets the connection up, or returns why that cannot be done."""
    handshake, theirs = session.pending, reply.terms()
    expected = auth.prove_reply(station.secret, handshake.transcript, reply.transcript())
    if fault := auth.fault(reply, expected, "listener", "client"):
        station.counters["auth_failures"] += 1
        return AuthError(f"cannot connect to {handshake.dialled}: {fault}")
    session.remote_id, session.peer_id = reply.from_id, theirs.endpoint_id
    limits = station.agree(handshake.message.terms(), theirs)
    choice = handshake.choice.shared_with(reply, "listener")
    if "verbs" in choice.usable and (fabric := station.fabric):
        far = fabric.narrow(Port.of(reply))
        if session.far:
            session.far = session.far._replace(mtu=min(far.mtu, session.far.mtu))
        elif "udp" in choice.usable and (why := fabric.recent_failure(far.route, now)):
            choice = choice.without("verbs", why)
        else:
            session.far, handshake.locating = far, True
    if "shm" in choice.usable:
        try:
            station.core.join_memory(session.id, session.peer_id, session.remote_id, limits.window)
        except OSError as error:
            choice = choice.without("shm", f"the listener's memory could not be mapped: {error}")
    handshake.choice, handshake.limits = choice, limits
    if not choice.usable:
        return no_transport(handshake)
    handshake.private_data = reply.get(Field.PRIVATE_DATA)
    station.core.open(session.id, session.remote_id, session.route, limits.window)
    return None


def send_probe(station: Station, session: Session) -> None:
    if session.far and station.fabric:
        probe = Message(Kind.PROBE, session.remote_id, session.id, station.fabric.field(session.far)).pack()
        station.core.send_control(session.far.route, probe)
        # A twin over UDP tells a broken fabric from a busy listener. The first probe nearly always crosses.
        if session.retries:
            station.core.send_control(session.route, probe)


def no_transport(handshake: Handshake) -> Unreachable:
    why = handshake.choice.explain()
    return Unreachable(f"cannot connect to {handshake.dialled}: no transport works ({why})")


def rejection_error(handshake: Handshake, message: Message) -> Error:
    reason = int.from_bytes(message.get(Field.REASON)[:1])
    text = message.text(Field.TEXT)
    if reason == Reason.USER:
        text = f"the listener rejected the request: {text}".removesuffix(": ")
    return _ERRORS.get(reason, Unreachable)(f"cannot connect to {handshake.dialled}: {text}")


def take_failure(handshake: Handshake, route: _core.Route, code: int) -> Error | None:
    """Strikes off a route that cannot work. Returns an error once none is left."""
    if code not in _FINAL:
        return None
    handshake.routes = [
        other for other in handshake.routes if other.socket_address[:2] != route.socket_address[:2]
    ]
    if handshake.routes:
        return None
    return Unreachable(f"cannot connect to {handshake.dialled}: {_HINTS.get(code) or os.strerror(code)}")
