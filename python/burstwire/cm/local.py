"""What the connection manager knows of its own endpoint."""

import functools
from collections import Counter
from collections.abc import Callable

from burstwire import _core
from burstwire.cm.choice import Choice
from burstwire.cm.messages import Feature, Message, Terms
from burstwire.cm.session import Session
from burstwire.cm.transport import Carrier, Transport, Unusable
from burstwire.params import Limits

_COUNTERS = (
    "auth_failures",
    "bad_handshakes",
    "challenges",
    "handshake_retries",
    "handshakes_abandoned",
    "probes_failed",
    "requests_refused",
)


class LocalEndpoint:
    def __init__(
        self,
        core: _core.Endpoint,
        route: Callable[[], _core.Route],
        id: int,
        limits: Limits,
        secret: bytes | None,
        features: int,
        transports: list[Transport],
        offered: Choice,
        random_bytes: Callable[[int], bytes],
    ) -> None:
        self.core, self.id, self.limits, self.secret = core, id, limits, secret
        self.features = features | Feature.PATHS
        #: For tests: a key is replaced after 2 to this power packets, if that is sooner than usual.
        self.epoch_bits: int | None = None
        #: Gives its own address, which some carriers can change.
        self.route = route
        #: Those that are open, by name. One that is not `offered` may still carry handshakes.
        self.transports = {transport.name: transport for transport in transports}
        self.carriers = {each.name: each for each in transports if isinstance(each, Carrier)}
        self.offered = offered
        self.random_bytes = random_bytes
        self.counters = Counter(dict.fromkeys(_COUNTERS, 0))

    def carrier(self, route: _core.Route) -> Carrier:
        for carrier in self.carriers.values():
            if carrier.carries(route):
                return carrier
        raise LookupError(f"no transport of this endpoint carries {route}")

    def choice(self, route: _core.Route | None = None) -> Choice:
        """The transports that work at present, for any peer or for the one at `route`."""
        choice = self.offered
        for name in choice.usable:
            if why := self.transports[name].obstacle(route):
                choice = choice.without(name, why)
        return choice

    def screen(self, choice: Choice, message: Message, peer: str) -> Choice:
        """What the peer's REQ or REP leaves of `choice`. Raises `Malformed`."""
        choice = choice.shared_with(message, peer)
        for name in choice.usable:
            try:
                self.transports[name].screen(message)
            except Unusable as why:
                choice = choice.without(name, str(why))
        return choice

    def set_up(self, session: Session, step: Callable[[Transport], None]) -> None:
        """Runs a step of each transport that is left, and passes over those for which it fails."""
        for name in session.pending.choice.usable:
            try:
                step(self.transports[name])
            except Unusable as why:
                self.pass_over(session, name, str(why))

    def pass_over(self, session: Session, name: str, why: str) -> None:
        session.pending.choice = session.pending.choice.without(name, why)
        if name not in self.carriers or not self.carriers[name].carries(session.route):
            self.transports[name].discard(session)

    def discard(self, session: Session, *, keeping: tuple[str, ...] = ()) -> None:
        for name, transport in self.transports.items():
            if name not in keeping:
                transport.discard(session)

    def terms(self, route: _core.Route, service: int) -> Terms:
        mtu = self.carrier(route).mtu(route)
        return Terms(self.id, self.features, self.limits.window, self.limits.max_message_size, mtu, service)

    def agree(self, ours: Terms, theirs: Terms) -> Limits:
        sizes = (min(ours.window, theirs.window), min(ours.max_message_size, theirs.max_message_size))
        return _narrowed(self.limits, *sizes, min(ours.mtu, theirs.mtu))


@functools.lru_cache(64)
def _narrowed(limits: Limits, window: int, max_message_size: int, mtu: int) -> Limits:
    """Cached, so that thousands of connections share one object."""
    return limits._replace(window=window, max_message_size=max_message_size, mtu=mtu)


def with_mtu(limits: Limits, mtu: int) -> Limits:
    return limits if mtu == limits.mtu else _narrowed(limits, limits.window, limits.max_message_size, mtu)
