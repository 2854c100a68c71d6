"""The passive side: judging a request, and obeying the client's choice of transport."""

from burstwire import _core, _log
from burstwire._interrupts import let_through
from burstwire.cm import auth, encryption
from burstwire.cm.choice import Choice
from burstwire.cm.local import LocalEndpoint
from burstwire.cm.messages import MAX_PRIVATE_DATA, VERSIONS, Field, Kind, Malformed, Message, Reason, signed
from burstwire.cm.session import Exchange, Handshake, Request, Service, Session
from burstwire.errors import ConfigError, Rejected


class Refusal(Exception):
    def __init__(self, reason: Reason, text: str) -> None:
        self.reason, self.text = reason, text


def check_private_data(data: object, name: str) -> bytes:
    try:
        value = memoryview(data).tobytes()  # type: ignore[arg-type]
    except TypeError as error:
        let_through(error)
        raise ConfigError(f"{name} must be bytes-like, not {type(data).__name__}") from None
    if len(value) > MAX_PRIVATE_DATA:
        raise ConfigError(f"{name} has {len(value)} bytes, but at most {MAX_PRIVATE_DATA} fit a handshake")
    return value


def authenticate(local: LocalEndpoint, request: Message, transcript: bytes) -> None:
    expected = auth.prove_request(local.secret, transcript, request.get(Field.COOKIE))
    if fault := auth.fault(request, expected, "client", "listener"):
        local.counters["auth_failures"] += 1
        raise Refusal(Reason.AUTH, fault)


def _ask(service: Service, request: Request) -> bytes:
    if service.on_request is None:
        return b""
    try:
        answer = service.on_request(request)
        return b"" if answer is None else check_private_data(answer, "the result of on_request")
    except Rejected as rejected:
        raise Refusal(Reason.USER, str(rejected)) from None
    except BaseException:  # Even SystemExit must not end the thread that all connections depend on.
        _log.exception("on_request failed for %s, so the request is rejected", request.peer)
        raise Refusal(Reason.USER, "its on_request failed") from None


def admit(
    local: LocalEndpoint,
    session: Session,
    service: Service,
    request: Message,
    transcript: bytes,
    choice: Choice,
    exchange: Exchange | None,
) -> None:
    """Gives the session its handshake: sets up what the client may choose, and makes the REP.

    Raises `Refusal`.
    """
    theirs, private_data = (
        request.terms(),
        exchange.private_data if exchange else request.get(Field.PRIVATE_DATA),
    )
    if not exchange:
        choice, why = encryption.narrow(local, choice, request)
        if why and not choice.usable:
            local.counters["auth_failures"] += 1
            raise Refusal(Reason.AUTH, why)
    ours = local.terms(session.route, theirs.service)
    origin = local.carrier(session.route).origin(session.route, request)
    answer = _ask(service, Request(str(origin), private_data)) if choice.usable else b""
    fields: dict[int, bytes] = {Field.TERMS: ours.pack(), Field.PRIVATE_DATA: answer}
    versions = VERSIONS[0], min(VERSIONS[1], request.versions[1])
    reply = Message(Kind.REP, session.remote_id, session.id, fields, versions)
    session.handshake = handshake = Handshake(service.reserve(), reply, choice, local.agree(ours, theirs))
    handshake.first_route = origin
    handshake.peer_features = theirs.features
    local.set_up(session, lambda transport: transport.answer(session, request))
    if not handshake.choice.usable:
        why = f"no transport works (as the listener sees it, {handshake.choice.explain()})"
        session.handshake = None
        handshake.outcome.failed(Rejected(why))
        raise Refusal(Reason.NO_PATH, why)
    if exchange:
        reply.fields.update(encryption.reply_fields(local, session, exchange, answer))
    keys = encryption.finish(local, session, exchange, theirs.features)
    local.core.open(session.id, session.remote_id, session.route, handshake.limits.window, keys)
    reply.fields.update(handshake.choice.fields(with_reasons=local.carrier(session.route).fits_reasons))
    handshake.private_data, unsigned = private_data, reply.transcript()
    handshake.reply = signed(unsigned, auth.prove_reply(local.secret, transcript, unsigned))


def take_rtu(local: LocalEndpoint, session: Session, rtu: Message, source: _core.Route) -> None:
    """Notes the transport that the RTU names. One that names none counts as data that has overtaken it."""
    if name := rtu.get(Field.PATHS).decode(errors="replace"):
        if name not in session.pending.choice.usable or not local.transports[name].is_chosen(session, source):
            raise Malformed("the RTU names a transport that the client cannot have taken")
        session.transport = name


def evident_choice(local: LocalEndpoint, session: Session, source: _core.Route | None) -> str:
    """The client's choice as it shows without an RTU, or "". `source` is where a packet came from, if any."""
    for name in session.pending.choice.usable:
        if local.transports[name].is_chosen(session, source):
            return name
    return ""


def obey(local: LocalEndpoint, session: Session, source: _core.Route | None) -> None:
    """Takes the transport that the client chose, and passes over those that rank above it."""
    chosen = session.transport = session.transport or evident_choice(local, session, source)
    for name in session.pending.choice.usable:
        if name == chosen:
            break
        local.pass_over(session, name, local.transports[name].why_not_chosen)
    if source is not None and chosen in local.carriers and not local.carriers[chosen].carries(session.route):
        session.move_to(source)
