"""The passive side: judging a request."""

from burstwire import _core, _log
from burstwire.cm import auth
from burstwire.cm.fabric import Port
from burstwire.cm.messages import MAX_PRIVATE_DATA, Field, Kind, Message, Reason, signed
from burstwire.cm.session import Handshake, Request, Service, Session, Station
from burstwire.errors import ConfigError, Rejected


class Refusal(Exception):
    def __init__(self, reason: Reason, text: str) -> None:
        self.reason, self.text = reason, text


def check_private_data(data: object, name: str) -> bytes:
    try:
        value = memoryview(data).tobytes()  # type: ignore[arg-type]
    except TypeError:
        raise ConfigError(f"{name} must be bytes-like, not {type(data).__name__}") from None
    if len(value) > MAX_PRIVATE_DATA:
        raise ConfigError(f"{name} has {len(value)} bytes, but at most {MAX_PRIVATE_DATA} fit a handshake")
    return value


def authenticate(station: Station, request: Message, transcript: bytes) -> None:
    expected = auth.prove_request(station.secret, transcript, request.get(Field.COOKIE))
    if fault := auth.fault(request, expected, "client", "listener"):
        station.counters["auth_failures"] += 1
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
    station: Station, session: Session, service: Service, request: Message, transcript: bytes
) -> Handshake:
    """Sets up every path that the client may choose, and makes the reply. Raises `Refusal`."""
    theirs, private_data = request.terms(), request.get(Field.PRIVATE_DATA)
    choice = station.choice().over(session.route).shared_with(request, "client")
    if "verbs" in choice.usable and station.fabric:
        session.far = station.fabric.narrow(Port.of(request))
    if not station.host or request.get(Field.HOST) != station.host:
        choice = choice.without(
            "shm", "the two ends are on different hosts or in different network namespaces"
        )
    ours = station.terms(session.route, theirs.service)
    limits = station.agree(ours, theirs)
    answer = _ask(service, Request(str(session.route), private_data)) if choice.usable else b""
    if "shm" in choice.usable:
        try:
            station.core.offer_memory(session.id, session.peer_id, session.remote_id, limits.window)
        except OSError as error:
            choice = choice.without("shm", f"memory could not be shared: {error}")
    if not choice.usable:
        raise Refusal(Reason.NO_PATH, f"no transport works (as the listener sees it, {choice.explain()})")
    station.core.open(session.id, session.remote_id, session.route, limits.window)
    # Beside private data, the reasons would not fit a datagram of 1024 bytes.
    fields = choice.fields(with_reasons=not session.route.is_ib)
    fields |= {Field.TERMS: ours.pack(), Field.PRIVATE_DATA: answer}
    if session.far and station.fabric:
        fields |= station.fabric.field(None)
    reply = Message(Kind.REP, session.remote_id, session.id, fields)
    handshake = Handshake(service.reserve(), reply, choice, limits)
    handshake.private_data, unsigned = private_data, reply.transcript()
    handshake.reply = signed(unsigned, auth.prove_reply(station.secret, transcript, unsigned))
    return handshake


def take_probe(station: Station, session: Session, probe: Message) -> None:
    """The client has heard the subnet administrator by now."""
    if session.far and station.fabric:
        session.far = station.fabric.narrow(Port.of(probe))


def take_choice(station: Station, session: Session, source: _core.Route | None) -> None:
    """Learns which path the client took, from whatever came first by way of `source`.

    It maps the segment before it says anything, and once it has chosen the fabric it says all there.
    """
    if station.core.has_joined_memory(session.id):
        return
    session.pending.choice = session.pending.choice.without("shm", "the client could not map the memory")
    if session.far and source and source.is_ib:
        session.move_to(source)
    elif not session.route.is_ib:
        session.rule_out_verbs("the client could not reach this end over the fabric")
