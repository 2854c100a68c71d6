"""Runs the table for all of an endpoint's connections. Time is passed in, and only one thread calls.

Nothing in a handshake may release the GIL: beside a busy thread, getting it back takes 5 ms each time.
"""

import errno
import heapq
import math
from collections.abc import Callable
from typing import Any

from burstwire import _core, _log, mtu
from burstwire._core_types import Details, Path
from burstwire.backoff import Backoff
from burstwire.cm import auth, client, encryption, messages, server
from burstwire.cm.fallback import Fallback
from burstwire.cm.local import LocalEndpoint, with_mtu
from burstwire.cm.messages import Field, Kind, Malformed, Message, Reason, rejection
from burstwire.cm.recent import Recent
from burstwire.cm.session import Outcome, Service, Session
from burstwire.cm.table import DIALLING, RETRYING, WAITING, Action, Input, State, step
from burstwire.cm.transport import Unusable
from burstwire.errors import Unreachable, unreachable

_TIME_WAIT = auth.COOKIE_LIFE + 1
_LONGEST_WAIT = 60.0
#: The first retry waits a millisecond longer for every so many exchanges under way, whose answers queue.
_EXCHANGES_PER_MS = 4
#: Sessions that only wait out their time. Past this many, requests wait too.
_MAX_REMEMBERED = 1 << 18
#: Seconds between looks at a route that a carrier is still resolving.
_RESOLVE_EVERY = 0.002
_INPUTS = {
    Kind.REP: Input.REP,
    Kind.RTU: Input.RTU,
    Kind.REJ: Input.REJ,
    Kind.PROBE: Input.PROBE,
    Kind.DREQ: Input.DREQ,
    Kind.DREP: Input.DREP,
}
#: The fields of a REJ from a client that has given up.
_WITHDRAWN = rejection(Reason.WITHDRAWN)


class Manager:
    def __init__(self, local: LocalEndpoint) -> None:
        self.local = local
        #: The one table that other threads write, through `Services`. The manager never iterates it.
        self.services: dict[int, Service] = {}
        #: Connections that the core still holds, and sessions in each state. Other threads only read them.
        self.connections = 0
        self.population = dict.fromkeys(State, 0)
        #: When a session last changed its state, which a stranger's packet cannot cause.
        self.last_change = -math.inf
        self._now = 0.0
        self._sessions: dict[int, Session] = {}
        #: The listeners' sessions again, by the client's endpoint id and connection id.
        self._requests: dict[tuple[int, int], Session] = {}
        self._timers: list[tuple[float, int]] = []
        self._cookies = auth.Cookies(local.random_bytes(32))
        #: The latest CHALLENGE from each listener.
        self._cookies_held: Recent[Message] = Recent(auth.COOKIE_LIFE / 2)
        self.fallback = Fallback(local)
        retrying = 1.5 * local.limits.backoff_cap * (local.limits.retries + 1)
        #: A client that missed our answer asks again with a fresh cookie, for as long as its retries last.
        self._unanswered_wait = min(max(retrying, _TIME_WAIT), _LONGEST_WAIT)
        self._jitter = int.from_bytes(local.random_bytes(4))

    @property
    def handshakes(self) -> int:
        count = self.population
        return count[State.REQ_SENT] + count[State.PROBING] + count[State.REP_SENT]

    def is_answering(self, private_data: bytes) -> bool:
        """Whether a client with this private data has been accepted, and its handshake has yet to end."""
        sessions = self._requests.values() if self.population[State.REP_SENT] else ()
        return any(it.state is State.REP_SENT and it.pending.private_data == private_data for it in sessions)

    def connect(
        self,
        dialled: str,
        routes: list[_core.Route],
        service: int,
        private_data: bytes,
        outcome: Outcome,
        now: float,
    ) -> int:
        """Starts a handshake, and returns its id for `cancel`."""
        self._now = now
        if full := self._over_limit():
            outcome.failed(Unreachable(f"cannot connect to {dialled}: this endpoint {full}"))
            return 0
        routes = self.fallback.dialled(routes, id := self._new_id())
        session = Session(id, routes[0])
        client.prepare(self.local, session, service, private_data, outcome)
        handshake = session.pending
        handshake.dialled = dialled
        self.fallback.begin(session, routes, now)
        challenge = self._cookies_held.get(routes[0], now)
        if challenge and len(routes) == 1 and not encryption.take_challenge(self.local, session, challenge):
            handshake.cookie = challenge.get(Field.COOKIE)
        self._feed(session, Input.CONNECT)
        return session.id

    def cancel(self, id: int, error: Exception, now: float) -> None:
        self._now = now
        session = self._sessions.get(id)
        if session and session.state in DIALLING:
            self._give_up(session, error)

    def cancel_all(self, error: Callable[[], Exception], now: float) -> None:
        for id in list(self._sessions):
            self.cancel(id, error(), now)

    def run_timers(self, now: float) -> float | None:
        """Returns when to call again."""
        due = self._run_session_timers(now)
        for transport in self.local.transports.values():
            if (also := transport.run_timers(now)) is not None and (due is None or also < due):
                due = also
        return due

    def _run_session_timers(self, now: float) -> float | None:
        self._now = now
        while self._timers:
            due, id = self._timers[0]
            session = self._sessions.get(id)
            if session and session.due == due and due > now:
                return due
            heapq.heappop(self._timers)
            if session and session.due == due:
                self._on_timer(session)
        return None

    def handle(self, event: tuple[Any, ...], now: float) -> None:
        """Takes one of the core's events."""
        self._now = now
        try:
            match event:
                case ("control", route, data):
                    self._on_message(route, messages.parse(data))
                case ("undelivered", route, code, data):
                    self._on_undelivered(route, code, messages.parse_header(data))
                case ("early", id, route) if id in self._sessions:
                    self._feed(self._sessions[id], Input.RTU, route)
                case ("moved", id, route) if id in self._sessions:
                    _log.info("connection to %s: the peer has moved to %s", self._sessions[id].name, route)
                    self._sessions[id].route = route
                case ("lost", id, reason) if id in self._sessions:
                    _log.info("connection to %s: %s", self._sessions[id].name, reason)
                case ("released", id, lost, unreported):
                    self._on_released(self._sessions.get(id), lost, unreported)
                case ("device_down", reason):
                    _log.error("%s", reason)
                case (name, id) if (session := self._sessions.get(id)) and session.transport:
                    self.local.transports[session.transport].on_event(session, name)
        except Malformed:
            self.local.counters["bad_handshakes"] += 1

    def _on_released(self, session: Session | None, lost: bool, unreported: int) -> None:
        self.connections -= 1
        if unreported:
            peer = session.name if session else "its peer"
            _log.warning("a connection to %s ended with %d bytes unconfirmed", peer, unreported)
        if session:
            self._feed(session, Input.LOST if lost else Input.CLOSE)

    def _on_message(self, route: _core.Route, message: Message) -> None:
        if message.kind is Kind.REQ:
            return self._on_request(route, message)
        session = self._sessions.get(message.to_id) or Session(message.to_id, route, message.from_id)
        if session.state is State.REQ_SENT:
            self._on_answer(session, route, message)
        elif message.from_id != session.remote_id:
            pass
        elif not session.is_genuine(message):
            self.local.counters["forged"] += 1
        elif event := _INPUTS.get(message.kind):
            if session.state is State.REP_SENT and event is Input.RTU:
                server.take_rtu(self.local, session, message, route)
            elif session.state is State.REP_SENT and event is Input.PROBE:
                for carrier in self.local.carriers.values():
                    carrier.on_probe(session, message)
            self._feed(session, event, route)
        elif message.kind is Kind.ECHO:
            if session.state is State.PROBING and client.take_echo(self.local, session, route):
                self._feed(session, Input.ECHO)
        elif message.kind is not Kind.CHALLENGE and session.state is State.ESTABLISHED:
            self.local.transports[session.transport].on_message(session, message)

    def _fall_back(self, session: Session, why: str) -> None:
        """The carrier on trial does not lead to the listener."""
        handshake, carrier = session.pending, client.on_trial(self.local, session)
        self.local.counters["probes_failed"] += 1
        carrier.on_failure(session, why, self._now)
        self.local.pass_over(session, carrier.name, why)
        if session.state is not State.PROBING or not handshake.choice.usable:
            return self._give_up(session, client.no_transport(handshake))
        _log.info("passing over %s to %s: %s", carrier.name, session.route, why)
        if not client.needs_probe(self.local, session):
            return self._feed(session, Input.FALL_BACK)
        session.retries, handshake.probed, handshake.lone_echoes, handshake.echoed = 0, None, 0, False
        self._send_afresh(session)

    def _on_answer(self, session: Session, route: _core.Route, message: Message) -> None:
        self.fallback.on_answer(session, route, self._now)
        if message.kind is Kind.CHALLENGE and self.fallback.holds_back(session, route, message):
            self._send_afresh(session)
        elif message.kind is Kind.CHALLENGE:
            if client.take_challenge(self.local, session, route, message):
                self._on_challenge(session, message)
        elif message.kind is Kind.REJ:
            session.pending.error = client.rejection_error(session.pending, message)
            self._feed(session, Input.REJ)
        elif message.kind is Kind.REP:
            self.fallback.on_reply(session, route)
            if error := client.take_reply(self.local, session, message, self._now):
                session.pending.error, session.route, session.remote_id = error, route, message.from_id
                self._feed(session, Input.UNUSABLE_REP)
            else:
                self._feed(
                    session, Input.UNPROVED_REP if client.needs_probe(self.local, session) else Input.REP
                )

    def _on_challenge(self, session: Session, challenge: Message) -> None:
        if error := encryption.take_challenge(self.local, session, challenge):
            return self._give_up(session, error)
        # A slow listener answers every retry with another cookie. Those can wait for the timer.
        if session.pending.challenges <= 2:
            self._cookies_held.note(session.route, challenge, self._now)
            self._feed(session, Input.CHALLENGE)

    def _on_request(self, route: _core.Route, request: Message) -> None:
        def answer(kind: Kind, fields: dict[int, bytes]) -> None:
            self.local.core.send_control(route, Message(kind, request.from_id, 0, fields).pack())

        if not request.shares_version():
            return answer(Kind.REJ, rejection(Reason.VERSION, "no wire version in common"))
        if why := self.local.carrier(route).refusal:
            self.local.counters["requests_refused"] += 1
            return answer(Kind.REJ, rejection(Reason.NO_LISTENER, why))
        terms = request.terms()
        if known := self._requests.get((terms.endpoint_id, request.from_id)):
            return self._feed(known, Input.REQ)
        encrypts = encryption.is_due(self.local, request)
        has_cookie = self._cookies.is_good(request.get(Field.COOKIE), str(route), self._now)
        if not has_cookie or encrypts != (Field.NOISE in request.fields):
            self.local.counters["challenges"] += 1
            wanted: dict[int, bytes] = {Field.NOISE: b""} if encrypts else {}
            return answer(Kind.CHALLENGE, wanted | {Field.COOKIE: self._cookies.make(str(route), self._now)})
        transcript = request.transcript()
        try:
            server.authenticate(self.local, request, transcript)
        except server.Refusal as refusal:
            _log.refusal(route, refusal.text)
            return answer(Kind.REJ, rejection(refusal.reason, refusal.text))
        if self.population[State.REJ_SENT] + self.population[State.TIME_WAIT] >= _MAX_REMEMBERED:
            self.local.counters["requests_refused"] += 1
            return None
        # A malformed request raises here at the latest, before anything is remembered of it.
        choice = self.local.screen(self.local.choice(route), request, "client")
        exchange = encryption.take_request(self.local, request)
        session = Session(self._new_id(), route, request.from_id, terms.endpoint_id)
        self._requests[session.peer_id, session.remote_id] = session
        try:
            server.admit(
                self.local, session, self._service(terms.service), request, transcript, choice, exchange
            )
        except server.Refusal as refusal:
            self.local.counters["requests_refused"] += 1
            _log.refusal(route, refusal.text)
            if exchange and refusal.reason is Reason.USER:
                session.rejection = encryption.rejection_fields(exchange, refusal.text)
            else:
                session.rejection = rejection(refusal.reason, refusal.text)
        self._feed(session, Input.ACCEPT if session.handshake else Input.REFUSE)

    def _service(self, number: int) -> Service:
        service = self.services.get(number)
        if service is None:
            raise server.Refusal(Reason.NO_LISTENER, f"there is no listener for service {number}")
        if full := self._over_limit():
            raise server.Refusal(Reason.BUSY, f"the listener's endpoint {full}")
        if not service.has_room():
            backlog = self.local.limits.backlog
            raise server.Refusal(Reason.BUSY, f"the listener's backlog of {backlog} connections is full")
        return service

    def _over_limit(self) -> str | None:
        limits, handshakes = self.local.limits, self.handshakes
        if handshakes >= limits.max_handshakes:
            return f"has reached max_handshakes, which is {limits.max_handshakes}"
        if self.connections + handshakes >= limits.max_connections:
            return f"has reached max_connections, which is {limits.max_connections}"
        return None

    def _on_undelivered(self, route: _core.Route, code: int, message: Message) -> None:
        session = self._sessions.get(message.from_id)
        if session is None:
            return
        if session.state is State.PROBING:
            if (carrier := client.on_trial(self.local, session)).carries(route):
                if carrier.is_final(code):
                    self._fall_back(session, f"{carrier.medium} has no way to {route}")
            elif code == errno.ECONNREFUSED:
                text = f"cannot connect to {session.route}: the listener is gone"
                self._give_up(session, unreachable(text, transient=True))
        elif code == errno.EPIPE and session.state is not State.REQ_SENT:
            # The route itself has ended, so nothing more can come by it.
            if route == session.route:
                self._feed(session, Input.GIVE_UP)
        elif session.state is not State.REQ_SENT:
            # Anybody who has seen the REP can forge a report of it, and the client may be sending already.
            if code == errno.ECONNREFUSED and not (session.control_key and session.handshake):
                self._feed(session, Input.GIVE_UP)
        else:
            before = set(session.pending.routes)
            if error := self.fallback.on_failure(session, route, code):
                self._give_up(session, error)
            elif session.pending.held:
                self._take_held(session)
            elif not before.issuperset(session.pending.routes):
                self._send_afresh(session)

    def _take_held(self, session: Session) -> None:
        held, session.pending.held = session.pending.held, None
        if held:
            self._on_answer(session, *held)

    def _on_timer(self, session: Session) -> None:
        handshake = session.handshake
        if handshake and handshake.resolving:
            return self._send_afresh(session)
        if session.state is State.REQ_SENT:
            if session.pending.held:
                self._take_held(session)
                return self._set_timer(session) if session.state is State.REQ_SENT else None
            self.fallback.on_timer(session, self._now)
        has_retries = session.retries < self.local.limits.retries
        if session.state is State.PROBING and client.probe_has_failed(session.pending, has_retries):
            medium = client.on_trial(self.local, session).medium
            return self._fall_back(session, f"{session.pending.probed} answered no probe over {medium}")
        if session.state in WAITING or has_retries:
            session.retries += 1
            self.local.counters["handshake_retries"] += session.state in RETRYING
            self._feed(session, Input.TIMEOUT)
        elif session.state in DIALLING:
            carrier = self.local.carrier(session.route)
            tries = f"{session.retries + 1} tries"
            media = dict.fromkeys(self.local.carrier(route).medium for route in session.pending.routes)
            tries += f" over {' and '.join(media)}" if len(media) > 1 else ""
            tries += self.fallback.postscript(session, carrier)
            tries += f"; is the host up, and {'its port open' if len(media) > 1 else carrier.silence_hint}?"
            text = f"cannot connect to {session.pending.dialled}: no answer to {tries}"
            self._give_up(session, unreachable(text, transient=True))
        else:
            self._feed(session, Input.GIVE_UP)

    def _send_afresh(self, session: Session) -> None:
        """Sends the REQ or PROBE with the shortest wait, and counts no retry."""
        self._start_backoff(session)
        self._feed(session, Input.TIMEOUT)

    def _give_up(self, session: Session, error: Exception) -> None:
        session.pending.error = error
        self._feed(session, Input.GIVE_UP)

    def _new_id(self) -> int:
        while (id := int.from_bytes(self.local.random_bytes(8))) == 0 or id in self._sessions:
            pass
        return id

    def _feed(self, session: Session, event: Input, source: _core.Route | None = None) -> None:
        before = session.state
        # A client can take a transport without sending a packet. That counts as an RTU that came first.
        if (
            before is State.REP_SENT
            and event is not Input.RTU
            and server.evident_choice(self.local, session, None)
        ):
            self._feed(session, Input.RTU)
            before = session.state
        session.state, actions = step(before, event)
        if session.state is not before:
            self._enter(session, before)
            self._set_timer(session)
        elif event is Input.TIMEOUT and before in RETRYING:
            self._set_timer(session)
        for action in actions:
            _PERFORM[action](self, session, source)

    def _enter(self, session: Session, before: State) -> None:
        self.last_change = self._now
        session.retries, session.backoff = 0, None
        if before is State.IDLE:
            self._sessions[session.id] = session
        else:
            self.population[before] -= 1
        if session.state is not State.IDLE:
            self.population[session.state] += 1
        else:
            del self._sessions[session.id]
            self.local.discard(session)
            if self._requests.get((session.peer_id, session.remote_id)) is session:
                del self._requests[session.peer_id, session.remote_id]
        if session.state in RETRYING:
            self._start_backoff(session)

    def _start_backoff(self, session: Session) -> None:
        limits = self.local.limits
        start = limits.rtu_time if session.state is State.REP_SENT else limits.reply_time
        cap_ms = round(limits.backoff_cap * 1000)
        delay_ms = min((self.handshakes + self.population[State.DREQ_SENT]) // _EXCHANGES_PER_MS, cap_ms)
        session.backoff = Backoff(round(start * 1000), cap_ms, jitter=self._jitter, delay_ms=delay_ms)

    def _set_timer(self, session: Session) -> None:
        session.due = None
        if session.backoff or session.state in WAITING:
            unanswered = session.state is State.REJ_SENT or session.handshake
            wait = self._unanswered_wait if unanswered else _TIME_WAIT
            session.due = self._now + (next(session.backoff) / 1000 if session.backoff else wait)
            heapq.heappush(self._timers, (session.due, session.id))

    def _send(
        self, session: Session, kind: Kind, fields: dict[int, bytes], route: _core.Route | None = None
    ) -> None:
        self.local.core.send_control(route or session.route, session.pack(kind, fields))

    def _reject(self, session: Session) -> None:
        if session.rejection:
            return self._send(session, Kind.REJ, session.rejection)
        # A client that has given up may have no keys, so its token shows that this is its word.
        if session.handshake:
            self.local.core.discard(session.id)
        token = self.local.core.reveal_token(session.id)
        self._send(session, Kind.REJ, _WITHDRAWN | {Field.TOKEN: token} if token else _WITHDRAWN)

    def _choose(self, session: Session) -> None:
        session.transport = session.pending.choice.usable[0]

    def _withdraw(self, session: Session) -> None:
        session.rejection = rejection(Reason.WITHDRAWN, "the listener gave up waiting for our answer")

    def _send_when_resolved(self, session: Session) -> None:
        """Sends the client's REQ or PROBE, or sets the timer to look again whether its route is known."""
        handshake, carrier = session.pending, client.on_trial(self.local, session)
        try:
            handshake.resolving = not carrier.resolve(session, self._now)
            if handshake.resolving:
                session.due = self._now + _RESOLVE_EVERY
                heapq.heappush(self._timers, (session.due, session.id))
            elif session.state is State.PROBING:
                client.send_probe(self.local, session, carrier)
            else:
                request = client.request(self.local, handshake)
                for route in handshake.routes:
                    self.local.core.dial(route, request)
        except Unusable as why:
            self._fall_back(session, str(why))

    def _establish(self, session: Session) -> None:
        handshake, carrier = session.pending, self.local.carrier(session.route)
        choice, peer = handshake.choice, str(handshake.first_route or session.route)
        ladder = carrier.mtu_ladder(session)
        features, is_client = handshake.peer_features, handshake.message.kind is Kind.REQ
        path = Path(
            session.route, session.peer_id, mtu.initial(ladder[0]), ladder, features, choice.usable, is_client
        )
        limits = with_mtu(handshake.limits, ladder[0])
        details = Details(
            peer,
            str(self.local.route()),
            session.transport,
            bool(session.transport) and encryption.is_encrypted(self.local, session),
            self.local.secret is not None,
            handshake.private_data,
            limits,
            choice.passed_over,
        )
        try:
            if not session.transport:
                raise OSError(choice.explain())
            # A connection that a closing listener had not heard of would end cleanly with the endpoint.
            with handshake.outcome.lock:
                if not handshake.outcome.closed:
                    connection = self.local.core.establish(session.id, path, details)
                    self.local.discard(session, keeping=(session.transport, carrier.name))
                    self.connections += 1
                    session.handshake, session.peer = None, peer
                    return handshake.outcome.established(connection)
        except OSError as error:
            _log.warning("the connection to %s could not be set up: %s", peer, error)
            handshake.error = Unreachable(f"cannot connect to {peer}: {error}")
        self._abandon(session)
        self._feed(session, Input.CLOSE)

    def _abandon(self, session: Session) -> None:
        handshake, session.handshake = session.pending, None
        self.local.counters["handshakes_abandoned"] += 1
        self.local.discard(session)
        self.local.core.discard(session.id)
        handshake.outcome.failed(
            handshake.error or Unreachable(f"{session.route} did not finish its handshake")
        )


#: Each is given the manager, the session, and where the packet that caused the action came from, if one did.
_PERFORM: dict[Action, Callable[[Manager, Session, _core.Route | None], None]] = {
    Action.SEND_REQ: lambda cm, session, _: cm._send_when_resolved(session),
    Action.SEND_PROBE: lambda cm, session, _: cm._send_when_resolved(session),
    Action.SEND_REP: lambda cm, session, _: cm.local.core.send_control(session.route, session.pending.reply),
    Action.SEND_ECHO: lambda cm, session, source: cm._send(session, Kind.ECHO, {}, source),
    Action.SEND_RTU: lambda cm, session, _: cm._send(
        session, Kind.RTU, {Field.PATHS: session.transport.encode()}
    ),
    Action.SEND_REJ: lambda cm, session, _: cm._reject(session),
    Action.SEND_DREQ: lambda cm, session, _: cm._send(session, Kind.DREQ, {}),
    Action.SEND_DREP: lambda cm, session, _: cm._send(session, Kind.DREP, {}),
    Action.CHOOSE: lambda cm, session, _: cm._choose(session),
    Action.OBEY: lambda cm, session, source: server.obey(cm.local, session, source),
    Action.WITHDRAW: lambda cm, session, _: cm._withdraw(session),
    Action.ESTABLISH: lambda cm, session, _: cm._establish(session),
    Action.ABANDON: lambda cm, session, _: cm._abandon(session),
    Action.DISCONNECT: lambda cm, session, _: cm.local.core.disconnected(session.id),
}
