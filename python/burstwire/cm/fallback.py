"""The routes of a client's REQ: those that were dialled, and their stand-ins on another carrier.

The stand-ins are tried once the dialled routes have failed, or beside them once those have been silent for a
while. The REQ is the same on all of them, so it does not matter which the listener takes.
"""

import errno

from burstwire import _core
from burstwire.cm.local import LocalEndpoint
from burstwire.cm.messages import Message
from burstwire.cm.recent import Recent
from burstwire.cm.session import Session
from burstwire.cm.table import State
from burstwire.cm.transport import Carrier
from burstwire.errors import Error, unreachable

#: The seconds of silence after which the next retry also takes the stand-ins.
_SILENCE = 0.25
#: For this many seconds after a stand-in was needed, further handshakes with that listener try it at once.
_REMEMBERED = 10.0
#: A stand-in may cost a descriptor, so only this many handshakes try one on the strength of silence alone.
_MAX_TRIALS = 128
#: Failures that a host or a listener which starts later would cure.
_TRANSIENT = {
    errno.ECONNREFUSED,
    errno.ECONNRESET,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
    errno.ETIME,
    errno.ETIMEDOUT,
}


class Fallback:
    def __init__(self, local: LocalEndpoint) -> None:
        self._local = local
        #: By dialled route: whether it has lately brought an answer, and whether its stand-in has had to.
        self._answered: Recent[bool] = Recent(_SILENCE)
        self._blocked: Recent[bool] = Recent(_REMEMBERED)
        self._trials: dict[int, Session] = {}
        last = local.offered.usable[-1] if local.offered.usable else ""
        #: Only the worst of the transports stands in for others.
        self._carrier = local.carriers.get(last)

    def _stand_ins(self, routes: list[_core.Route], id: int) -> list[_core.Route]:
        carrier = self._carrier
        return [other for route in routes if carrier and (other := carrier.stand_in(route, id))]

    def dialled(self, routes: list[_core.Route], id: int) -> list[_core.Route]:
        """The routes to start with. A client that has only one transport needs no other's."""
        return (len(self._local.offered.usable) == 1 and self._stand_ins(routes, id)) or routes

    def begin(self, session: Session, routes: list[_core.Route], now: float) -> None:
        handshake = session.pending
        handshake.routes, handshake.dialled_routes, handshake.began = routes, routes, now
        if self._blocked.get(routes[0], now):
            self._add_stand_ins(session)

    def _is_stand_in(self, session: Session, route: _core.Route) -> bool:
        if not (self._carrier and self._carrier.carries(route)):
            return False
        dialled = session.pending.dialled_routes
        return route not in dialled and route in self._stand_ins(dialled, session.id)

    def _add_stand_ins(self, session: Session) -> None:
        handshake = session.pending
        spare = self._stand_ins(handshake.dialled_routes, session.id)
        handshake.routes = list(dict.fromkeys([*handshake.routes, *spare]))

    def on_timer(self, session: Session, now: float) -> None:
        handshake = session.pending
        # A listener that answers other handshakes is only busy.
        is_early = now < handshake.began + _SILENCE or self._answered.get(handshake.dialled_routes[0], now)
        if handshake.challenges or handshake.has_no_stand_in or is_early:
            return
        if len(self._trials) >= _MAX_TRIALS:
            self._trials = {id: each for id, each in self._trials.items() if each.state is State.REQ_SENT}
        if len(self._trials) < _MAX_TRIALS:
            self._trials[session.id] = session
            self._add_stand_ins(session)

    def on_failure(self, session: Session, route: _core.Route, code: int) -> Error | None:
        """Strikes off a route that cannot work. Returns an error once none is left."""
        handshake, carrier = session.pending, self._local.carrier(route)
        is_stand_in = self._is_stand_in(session, route)
        if not (
            carrier.is_final(code) or (is_stand_in and code == errno.ETIMEDOUT and not handshake.challenges)
        ):
            return None
        struck = [
            each
            for each in handshake.routes
            if carrier.carries(each) and each.socket_address[:2] == route.socket_address[:2]
        ]
        if not struck:
            return None
        handshake.routes = [each for each in handshake.routes if each not in struck]
        handshake.transient |= code in _TRANSIENT
        handshake.failures[carrier.name] = code, carrier.explain(route, code)
        if is_stand_in:
            self._trials.pop(session.id, None)
            handshake.has_no_stand_in = code not in _TRANSIENT
        elif not (handshake.challenges or handshake.routes or carrier is self._carrier):
            self._add_stand_ins(session)
        if handshake.routes:
            return None
        if is_stand_in and not handshake.challenges:
            carrier = self._local.carrier(handshake.dialled_routes[0])
        cause = handshake.failures[carrier.name][1] + self.postscript(session, carrier)
        return unreachable(f"cannot connect to {handshake.dialled}: {cause}", transient=handshake.transient)

    def postscript(self, session: Session, first: Carrier) -> str:
        """What the stand-ins add to the story of a handshake that has failed on the `first` carrier."""
        failures = session.pending.failures
        if self._carrier is None or self._carrier is first or self._carrier.name not in failures:
            return ""
        code, cause = failures[self._carrier.name]
        is_alike = first.name in failures and failures[first.name][0] == code
        return f"; the same goes for {self._carrier.medium}" if is_alike else f"; {cause}"

    def silence_hint(self, route: _core.Route) -> str:
        """What to check when a client of this route hears nothing. Any thread may ask."""
        routes = self.dialled([route], 0) + self._stand_ins([route], 0)
        first, last = self._local.carrier(routes[0]), self._local.carrier(routes[-1])
        return first.silence_hint if first is last else f"its port open for {first.medium} or {last.medium}"

    def holds_back(self, session: Session, source: _core.Route, challenge: Message) -> bool:
        """Whether to ask on the dialled routes once more, before a stand-in's CHALLENGE counts.

        They may have been refused only because the listener had not started yet.
        """
        handshake = session.pending
        has_others = any(not self._is_stand_in(session, route) for route in handshake.routes)
        if has_others or handshake.has_held or not self._is_stand_in(session, source):
            return False
        handshake.routes = handshake.dialled_routes + handshake.routes
        handshake.held, handshake.has_held = (source, challenge), True
        return True

    def on_answer(self, session: Session, source: _core.Route, now: float) -> None:
        dialled = session.pending.dialled_routes[0]
        if self._is_stand_in(session, source):
            self._blocked.note(dialled, True, now)
        else:
            self._answered.note(dialled, True, now)
            self._blocked.forget(dialled)

    def on_reply(self, session: Session, source: _core.Route) -> None:
        """Takes the carrier by which the REP has come, and passes over what that rules out."""
        handshake, local = session.pending, self._local
        self._trials.pop(session.id, None)
        if self._is_stand_in(session, source):
            session.route = source
        elif self._is_stand_in(session, session.route):
            session.route = handshake.dialled_routes[0]
        else:
            return
        first = local.carrier(handshake.dialled_routes[0])
        for name in handshake.choice.usable:
            if why := local.transports[name].obstacle(session.route):
                if name == first.name:
                    silence = f"the listener did not answer over {first.medium}; is {first.silence_hint}?"
                    why = handshake.failures.get(name, (0, silence))[1]
                local.pass_over(session, name, why)
