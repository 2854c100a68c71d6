"""The active side: making a request, and judging the answers."""

from burstwire import _core
from burstwire.cm import auth, encryption
from burstwire.cm.local import LocalEndpoint
from burstwire.cm.messages import Feature, Field, Kind, Message, Reason, printable, signed
from burstwire.cm.session import Handshake, Outcome, Session
from burstwire.cm.table import State
from burstwire.cm.transport import Carrier
from burstwire.errors import AuthError, Error, Rejected, Unreachable, unreachable

#: A transport is passed over once this many probes were answered only on the handshake's route.
#: A listener that answers on neither route is only busy.
_LONE_ECHOES = 6
_ERRORS: dict[int, type[Error]] = {Reason.USER: Rejected, Reason.BUSY: Rejected, Reason.AUTH: AuthError}


def prepare(
    local: LocalEndpoint, session: Session, service: int, private_data: bytes, outcome: Outcome
) -> None:
    """Gives the session its handshake, with a REQ that offers every transport."""
    choice = local.choice(session.route)
    fields = choice.fields(with_reasons=False) | {
        Field.TERMS: local.terms(session.route, service).pack(),
        Field.HOST: b"",  # Every REQ has this field, even if no transport fills it in.
        Field.PRIVATE_DATA: b"" if local.features & (Feature.ENCRYPTS | Feature.INSISTS) else private_data,
    }
    session.handshake = Handshake(outcome, Message(Kind.REQ, 0, session.id, fields), choice, local.limits)
    session.handshake.own_private_data = private_data
    for transport in local.transports.values():
        transport.offer(session)


def request(local: LocalEndpoint, handshake: Handshake) -> bytes:
    transcript = handshake.transcript = handshake.message.transcript()
    if not handshake.cookie:
        return transcript
    return signed(
        transcript, auth.prove_request(local.secret, transcript, handshake.cookie), handshake.cookie
    )


def take_challenge(local: LocalEndpoint, session: Session, source: _core.Route, message: Message) -> bool:
    """Settles on the route that answered. Returns whether the challenge counts."""
    handshake, cookie = session.pending, message.get(Field.COOKIE)
    carrier = local.carrier(source)
    asked = [route for route in handshake.routes if carrier.carries(route)]
    answered = [route for route in asked if carrier.is_same_peer(route, source)]
    if not asked or cookie == handshake.cookie or len(cookie) > 64 or (handshake.challenges and not answered):
        return False
    route = (answered or asked)[0]
    if route.socket_address != session.route.socket_address:
        terms = local.terms(route, handshake.message.terms().service)
        handshake.message.fields[Field.TERMS] = terms.pack()
    session.route, handshake.routes, handshake.cookie, handshake.held = route, [route], cookie, None
    handshake.challenges += 1
    return True


def take_reply(local: LocalEndpoint, session: Session, reply: Message, now: float) -> Error | None:
    """Sets the connection up, or returns why that cannot be done."""
    handshake, theirs = session.pending, reply.terms()
    expected = auth.prove_reply(local.secret, handshake.transcript, reply.transcript())
    if fault := auth.fault(reply, expected, "listener", "client"):
        local.counters["auth_failures"] += 1
        return AuthError(f"cannot connect to {handshake.dialled}: {fault}")
    choice = local.screen(handshake.choice, reply, "listener")
    handshake.choice, exchange = choice, encryption.take_reply(handshake, reply)
    handshake.limits = local.agree(handshake.message.terms(), theirs)
    session.remote_id, session.peer_id = reply.from_id, theirs.endpoint_id
    handshake.peer_features = theirs.features
    local.set_up(session, lambda transport: transport.join(session, reply, now))
    if not handshake.choice.usable:
        return no_transport(handshake)
    handshake.private_data = exchange.private_data if exchange else reply.get(Field.PRIVATE_DATA)
    keys = encryption.finish(local, session, exchange, theirs.features)
    local.core.open(session.id, session.remote_id, session.route, handshake.limits.window, keys)
    return None


def needs_probe(local: LocalEndpoint, session: Session) -> bool:
    """Whether the best transport that is left is a carrier that the handshake has not crossed."""
    best = local.carriers.get(session.pending.choice.usable[0])
    return best is not None and not best.carries(session.route)


def on_trial(local: LocalEndpoint, session: Session) -> Carrier:
    """The carrier by which the client's next REQ or PROBE goes."""
    if session.state is State.PROBING:
        return local.carriers[session.pending.choice.usable[0]]
    return local.carrier(session.route)


def send_probe(local: LocalEndpoint, session: Session, carrier: Carrier) -> None:
    route, fields = carrier.prove(session)
    session.pending.probed = route
    probe = session.pack(Kind.PROBE, fields)
    local.core.dial(route, probe)
    # A copy on the handshake's route tells a broken path from a busy listener. The first probe nearly
    # always crosses, so it goes alone.
    if session.retries:
        local.core.send_control(session.route, probe)


def take_echo(local: LocalEndpoint, session: Session, source: _core.Route) -> bool:
    """Returns whether the echo proves the probed route. If so, the session has moved there."""
    handshake = session.pending
    if handshake.probed is not None and on_trial(local, session).carries(source):
        session.move_to(handshake.probed)
        return True
    handshake.echoed |= local.carrier(session.route).carries(source)
    return False


def probe_has_failed(handshake: Handshake, has_retries: bool) -> bool:
    """Counts a probe that has timed out, and returns whether to pass its transport over."""
    handshake.lone_echoes, handshake.echoed = handshake.lone_echoes + handshake.echoed, False
    if has_retries:
        return handshake.lone_echoes >= _LONE_ECHOES and len(handshake.choice.usable) > 1
    return handshake.lone_echoes > 0


def no_transport(handshake: Handshake) -> Unreachable:
    why = handshake.choice.explain()
    return Unreachable(f"cannot connect to {handshake.dialled}: no transport works ({why})")


def rejection_error(handshake: Handshake, message: Message) -> Error:
    reason = int.from_bytes(message.get(Field.REASON)[:1])
    text = printable(encryption.rejection_text(handshake, message))
    if reason == Reason.NO_PATH and handshake.unencrypted:
        return handshake.unencrypted
    if reason == Reason.USER:
        text = f"the listener rejected the request: {text}".removesuffix(": ")
    text = f"cannot connect to {handshake.dialled}: {text}"
    if reason in _ERRORS:
        return _ERRORS[reason](text)
    return unreachable(text, transient=reason in (Reason.NO_LISTENER, Reason.WITHDRAWN))
