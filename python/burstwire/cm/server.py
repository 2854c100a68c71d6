"""The passive side: judging a request."""

import logging

from burstwire.cm import auth
from burstwire.cm.messages import MAX_PRIVATE_DATA, Field, Kind, Message, Reason
from burstwire.cm.session import Handshake, Request, Service, Session, Station
from burstwire.errors import ConfigError, Rejected

_log = logging.getLogger("burstwire")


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


def authenticate(station: Station, request: Message) -> None:
    expected = auth.prove_request(station.secret, request, request.get(Field.COOKIE))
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


def admit(station: Station, session: Session, service: Service, request: Message) -> Handshake:
    """Sets up every path that the client may choose, and makes the reply. Raises `Refusal`."""
    theirs, private_data = request.terms(), request.get(Field.PRIVATE_DATA)
    choice = station.transports.shared_with(request, "client")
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
    fields = choice.fields(with_reasons=True) | {Field.TERMS: ours.pack(), Field.PRIVATE_DATA: answer}
    reply = Message(Kind.REP, session.remote_id, session.id, fields)
    reply.fields[Field.PROOF] = auth.prove_reply(station.secret, request, reply)
    handshake = Handshake(service.reserve(), reply, choice, limits)
    handshake.private_data = private_data
    return handshake


def take_choice(station: Station, session: Session) -> None:
    """Learns which path the client took. It maps the segment before it says anything, so that decides."""
    if not station.core.has_joined_memory(session.id):
        session.pending.choice = session.pending.choice.without("shm", "the client could not map the memory")
