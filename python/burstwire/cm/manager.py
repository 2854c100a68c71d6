"""Runs the table for all of an endpoint's connections. Time is passed in, and only one thread calls.

Nothing in a handshake may release the GIL: beside a busy thread, getting it back takes 5 ms each time.
"""

import errno
import heapq
import math
from collections.abc import Callable
from typing import Any

from burstwire import _core, _log
from burstwire.backoff import Backoff
from burstwire.cm import auth, client, messages, paths, server
from burstwire.cm.fabric import Port
from burstwire.cm.lanes import Lanes
from burstwire.cm.messages import Field, Kind, Malformed, Message, Reason, rejection
from burstwire.cm.session import Details, Outcome, Service, Session, Station, with_mtu
from burstwire.cm.table import DIALLING, RETRYING, WAITING, Action, Input, State, step
from burstwire.errors import Unreachable

_TIME_WAIT = auth.COOKIE_LIFE + 1
_LONGEST_WAIT = 60.0
#: The first retry waits a millisecond longer for every so many exchanges under way, whose answers queue.
_EXCHANGES_PER_MS = 4
_MAX_COOKIES = 4096
#: Sessions that only wait out their time. Past this many, requests wait too.
_MAX_REMEMBERED = 1 << 18
#: The fabric is given up once this many probes have come back over UDP alone. A listener that answers
#: neither way is only busy.
_LONE_ECHOES = 6
_LOCATE_EVERY = 0.002
_INPUTS = {
    Kind.REP: Input.REP,
    Kind.RTU: Input.RTU,
    Kind.REJ: Input.REJ,
    Kind.DREQ: Input.DREQ,
    Kind.DREP: Input.DREP,
}
_BARE = {
    Action.SEND_RTU: Kind.RTU,
    Action.SEND_REJ: Kind.REJ,
    Action.SEND_DREQ: Kind.DREQ,
    Action.SEND_DREP: Kind.DREP,
}


class Manager:
    def __init__(self, station: Station) -> None:
        self.station = station
        self.services: dict[int, Service] = {}
        #: Connections that the core still holds, and sessions in each state.
        self.connections = 0
        self.population = dict.fromkeys(State, 0)
        #: When a session last changed its state, which a stranger's packet cannot cause.
        self.last_change = -math.inf
        self._now = 0.0
        self._sessions: dict[int, Session] = {}
        #: The passive ones again, by the client's endpoint id and connection id.
        self._requests: dict[tuple[int, int], Session] = {}
        self._timers: list[tuple[float, int]] = []
        self._cookies = auth.Cookies(station.random_bytes(32))
        self._cookies_held: dict[_core.Route, tuple[bytes, float]] = {}
        retrying = 1.5 * station.limits.backoff_cap * (station.limits.retries + 1)
        #: A client that missed our answer asks again with a fresh cookie, for as long as its retries last.
        self._unanswered_wait = min(max(retrying, _TIME_WAIT), _LONGEST_WAIT)
        self._jitter = int.from_bytes(station.random_bytes(4))
        self._lanes = Lanes(station, self._jitter)

    @property
    def handshakes(self) -> int:
        count = self.population
        return count[State.REQ_SENT] + count[State.PROBING] + count[State.REP_SENT]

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
        session = Session(self._new_id(), routes[0])
        session.handshake = handshake = client.prepare(self.station, session, service, private_data, outcome)
        handshake.dialled, handshake.routes = dialled, routes
        cookie, received = self._cookies_held.get(routes[0], (b"", 0.0))
        if len(routes) == 1 and now < received + auth.COOKIE_LIFE / 2:
            handshake.cookie = cookie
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
        due, also = self._run_session_timers(now), self._lanes.run_timers(now)
        return due if also is None else also if due is None else min(due, also)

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
                case ("wants_lane", id) if id in self._sessions:
                    self._lanes.ask(self._sessions[id])
                case ("lost", id, reason) if id in self._sessions:
                    _log.info("connection to %s: %s", self._sessions[id].route, reason)
                case ("released", id, lost, unreported):
                    self._on_released(self._sessions.get(id), lost, unreported)
                case ("device_down", reason):
                    _log.error("%s", reason)
        except Malformed:
            self.station.counters["bad_handshakes"] += 1

    def _on_released(self, session: Session | None, lost: bool, unreported: int) -> None:
        self.connections -= 1
        if unreported:
            peer = session.route if session else "its peer"
            _log.warning("a connection to %s ended with %d bytes unconfirmed", peer, unreported)
        if session:
            self._feed(session, Input.LOST if lost else Input.CLOSE)

    def _on_message(self, route: _core.Route, message: Message) -> None:
        if message.kind is Kind.REQ:
            return self._on_request(route, message)
        session = self._sessions.get(message.to_id)
        if session is None:
            session = Session(message.to_id, route, message.from_id)
            session.fields = rejection(Reason.WITHDRAWN)
        if session.state is State.REQ_SENT:
            self._on_answer(session, route, message)
        elif message.from_id != session.remote_id:
            pass
        elif event := _INPUTS.get(message.kind):
            self._feed(session, event, route)
        elif message.kind is Kind.PROBE and session.state is State.REP_SENT:
            server.take_probe(self.station, session, message)
            self._feed(session, Input.PROBE, route)
        elif message.kind is Kind.ECHO and session.state is State.PROBING:
            self._on_echo(session, route)
        elif message.kind in (Kind.RC_REQ, Kind.RC_REP) and session.state is State.ESTABLISHED:
            self._lanes.on_message(session, message)

    def _on_echo(self, session: Session, route: _core.Route) -> None:
        if not route.is_ib:
            session.pending.echoed = True
        elif session.far:
            session.move_to(session.far.route)
            self._feed(session, Input.ECHO)

    def _fall_back(self, session: Session, why: str) -> None:
        """The fabric does not lead to the listener."""
        self.station.counters["probes_failed"] += 1
        if session.far and self.station.fabric:
            self.station.fabric.note_failure(session.far.route, why, self._now)
        session.rule_out_verbs(why)
        if session.state is State.PROBING and session.pending.choice.usable:
            _log.info("passing over verbs to %s: %s", session.route, why)
            self._feed(session, Input.FALL_BACK)
        else:
            self._give_up(session, client.no_transport(session.pending))

    def _on_answer(self, session: Session, route: _core.Route, message: Message) -> None:
        if message.kind is Kind.CHALLENGE:
            if client.take_challenge(self.station, session, route, message):
                if len(self._cookies_held) >= _MAX_COOKIES:
                    self._cookies_held.clear()
                self._cookies_held[session.route] = (session.pending.cookie, self._now)
                self._feed(session, Input.CHALLENGE)
        elif message.kind is Kind.REJ:
            session.pending.error = client.rejection_error(session.pending, message)
            self._feed(session, Input.REJ)
        elif message.kind is Kind.REP:
            if error := client.take_reply(self.station, session, message, self._now):
                self._give_up(session, error)
                self._on_message(route, message)  # Now a stranger's, so it is refused.
            elif session.pending.choice.usable[0] == "verbs" and not session.route.is_ib:
                self._feed(session, Input.UNPROVED_REP)
            else:
                self._feed(session, Input.REP)

    def _on_request(self, route: _core.Route, request: Message) -> None:
        def answer(kind: Kind, fields: dict[int, bytes]) -> None:
            self.station.core.send_control(route, Message(kind, request.from_id, 0, fields).pack())

        if not request.shares_version():
            return answer(Kind.REJ, rejection(Reason.VERSION, "no wire version in common"))
        if route.is_ib and not (self.station.fabric and self.station.fabric.exposed):
            self.station.counters["requests_refused"] += 1
            return answer(Kind.REJ, rejection(Reason.NO_LISTENER, "that endpoint is bound to loopback"))
        terms = request.terms()
        if self.station.fabric and "verbs" in request.text(Field.PATHS).split(","):
            Port.of(request)  # It must raise before anything is remembered.
        if known := self._requests.get((terms.endpoint_id, request.from_id)):
            return self._feed(known, Input.REQ)
        if not self._cookies.is_good(request.get(Field.COOKIE), str(route), self._now):
            self.station.counters["challenges"] += 1
            return answer(Kind.CHALLENGE, {Field.COOKIE: self._cookies.make(str(route), self._now)})
        transcript = request.transcript()
        try:
            server.authenticate(self.station, request, transcript)
        except server.Refusal as refusal:
            _log.info("refused %s: %s", route, refusal.text)
            return answer(Kind.REJ, rejection(refusal.reason, refusal.text))
        if self.population[State.REJ_SENT] + self.population[State.TIME_WAIT] >= _MAX_REMEMBERED:
            self.station.counters["requests_refused"] += 1
            return None
        session = Session(self._new_id(), route, request.from_id, terms.endpoint_id)
        self._requests[session.peer_id, session.remote_id] = session
        try:
            session.handshake = server.admit(
                self.station, session, self._service(terms.service), request, transcript
            )
        except server.Refusal as refusal:
            self.station.counters["requests_refused"] += 1
            session.fields = rejection(refusal.reason, refusal.text)
        self._feed(session, Input.ACCEPT if session.handshake else Input.REFUSE)

    def _service(self, number: int) -> Service:
        service = self.services.get(number)
        if service is None:
            raise server.Refusal(Reason.NO_LISTENER, f"there is no listener for service {number}")
        if full := self._over_limit():
            raise server.Refusal(Reason.BUSY, f"the listener's endpoint {full}")
        if not service.has_room():
            backlog = self.station.limits.backlog
            raise server.Refusal(Reason.BUSY, f"the listener's backlog of {backlog} connections is full")
        return service

    def _over_limit(self) -> str | None:
        limits = self.station.limits
        if self.handshakes >= limits.max_handshakes:
            return f"has reached max_handshakes, which is {limits.max_handshakes}"
        if self.connections + self.handshakes >= limits.max_connections:
            return f"has reached max_connections, which is {limits.max_connections}"
        return None

    def _on_undelivered(self, route: _core.Route, code: int, message: Message) -> None:
        session = self._sessions.get(message.from_id)
        if session is None:
            return
        if session.state is State.PROBING:
            if route.is_ib and code == errno.EHOSTUNREACH:
                self._fall_back(session, f"the fabric has no way to {route}")
            elif code == errno.ECONNREFUSED:
                self._give_up(
                    session, Unreachable(f"cannot connect to {session.route}: the listener is gone")
                )
        elif session.state is not State.REQ_SENT:
            if code == errno.ECONNREFUSED:
                self._feed(session, Input.GIVE_UP)
        elif error := client.take_failure(session.pending, route, code):
            self._give_up(session, error)

    def _on_timer(self, session: Session) -> None:
        handshake = session.handshake
        if handshake and handshake.locating and session.state in DIALLING:
            self._start_backoff(session)
            return self._feed(session, Input.TIMEOUT)
        has_retries = session.retries < self.station.limits.retries
        if handshake and session.far and session.state is State.PROBING:
            handshake.lone_echoes, handshake.echoed = handshake.lone_echoes + handshake.echoed, False
            enough = handshake.lone_echoes >= _LONE_ECHOES and "udp" in handshake.choice.usable
            if handshake.lone_echoes and (enough or not has_retries):
                return self._fall_back(session, f"{session.far.route} answered no probe over the fabric")
        if session.state in WAITING or has_retries:
            session.retries += 1
            self.station.counters["handshake_retries"] += session.state in RETRYING
            self._feed(session, Input.TIMEOUT)
        elif session.state in DIALLING:
            doubt = "is that still its queue pair" if session.route.is_ib else "its UDP port open"
            tries = f"{session.retries + 1} tries; is the host up, and {doubt}?"
            self._give_up(
                session, Unreachable(f"cannot connect to {session.pending.dialled}: no answer to {tries}")
            )
        else:
            self._feed(session, Input.GIVE_UP)

    def _give_up(self, session: Session, error: Exception) -> None:
        session.pending.error = error
        self._feed(session, Input.GIVE_UP)

    def _new_id(self) -> int:
        while (id := int.from_bytes(self.station.random_bytes(8))) == 0 or id in self._sessions:
            pass
        return id

    def _feed(self, session: Session, event: Input, source: _core.Route | None = None) -> None:
        before = session.state
        if (
            before is State.REP_SENT
            and event is not Input.RTU
            and self.station.core.has_joined_memory(session.id)
        ):
            self._feed(session, Input.RTU)
            before = session.state
        session.state, actions = step(before, event)
        if session.state is not before:
            self._enter(session, before)
        if session.state is not before or (event is Input.TIMEOUT and before in RETRYING):
            self._set_timer(session)
        for action in actions:
            self._perform(session, action, source)

    def _enter(self, session: Session, before: State) -> None:
        self.last_change = self._now
        self.population[before] -= before is not State.IDLE
        self.population[session.state] += session.state is not State.IDLE
        session.retries, session.backoff = 0, None
        if before is State.IDLE:
            self._sessions[session.id] = session
        elif session.state is State.IDLE:
            del self._sessions[session.id]
            if self._requests.get((session.peer_id, session.remote_id)) is session:
                del self._requests[session.peer_id, session.remote_id]
        if before in DIALLING:
            chosen = session.pending.choice.usable if session.state is State.ESTABLISHED else ()
            session.fields = {Field.PATHS: chosen[0].encode()} if chosen else rejection(Reason.WITHDRAWN)
        elif before is State.REP_SENT and session.state is State.REJ_SENT:
            session.fields = rejection(Reason.WITHDRAWN, "the listener gave up waiting for our answer")
        if session.state in RETRYING:
            self._start_backoff(session)

    def _start_backoff(self, session: Session) -> None:
        limits = self.station.limits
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

    def _is_located(self, session: Session) -> bool:
        try:
            if client.locate(self.station, session, self._now):
                return True
        except Unreachable as error:
            self._fall_back(session, str(error))
            return False
        session.due = self._now + _LOCATE_EVERY
        heapq.heappush(self._timers, (session.due, session.id))
        return False

    def _perform(self, session: Session, action: Action, source: _core.Route | None) -> None:
        core = self.station.core
        if kind := _BARE.get(action):
            fields = session.fields if kind in (Kind.RTU, Kind.REJ) else {}
            core.send_control(session.route, Message(kind, session.remote_id, session.id, fields).pack())
        elif action in (Action.SEND_REQ, Action.SEND_PROBE) and not self._is_located(session):
            pass
        elif action is Action.SEND_PROBE:
            client.send_probe(self.station, session)
        elif action is Action.SEND_ECHO:
            core.send_control(
                source or session.route, Message(Kind.ECHO, session.remote_id, session.id, {}).pack()
            )
        elif action is Action.SEND_REQ:
            request = client.request(self.station, session.pending)
            for route in session.pending.routes:
                core.send_control(route, request)
        elif action is Action.SEND_REP:
            core.send_control(session.route, session.pending.reply)
        elif action is Action.DISCONNECT:
            core.disconnected(session.id)
        elif action is Action.ESTABLISH:
            self._establish(session, source)
        else:
            self._abandon(session)

    def _establish(self, session: Session, source: _core.Route | None) -> None:
        handshake = session.pending
        if handshake.message.kind is Kind.REP:
            server.take_choice(self.station, session, source)
        choice, peer = handshake.choice, str(handshake.first_route or session.route)
        if session.far and session.route.is_ib:
            handshake.limits = with_mtu(handshake.limits, session.far.mtu)
        else:
            session.far = None
        path = paths.path_to(session.route, session.peer_id, handshake.limits.mtu)
        try:
            if not choice.usable:
                raise OSError(choice.explain())
            details = Details(
                peer, choice.usable[0], handshake.private_data, handshake.limits, choice.passed_over
            )
            connection = self.station.core.establish(session.id, path, details)
        except OSError as error:
            _log.warning("the connection to %s could not be set up: %s", peer, error)
            handshake.error = Unreachable(f"cannot connect to {peer}: {error}")
            self._abandon(session)
            return self._feed(session, Input.CLOSE)
        self.connections += 1
        session.handshake = None
        handshake.outcome.established(connection)

    def _abandon(self, session: Session) -> None:
        handshake, session.handshake = session.pending, None
        self.station.counters["handshakes_abandoned"] += 1
        self.station.core.discard(session.id)
        handshake.outcome.failed(
            handshake.error or Unreachable(f"{session.route} did not finish its handshake")
        )
