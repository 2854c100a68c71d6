"""What the manager knows of one connection, and of its own endpoint."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from burstwire import _core
from burstwire.backoff import Backoff
from burstwire.cm import paths
from burstwire.cm.fabric import Fabric, Port
from burstwire.cm.messages import Message, Terms
from burstwire.cm.table import State
from burstwire.params import Limits

COUNTERS = (
    "auth_failures",
    "bad_handshakes",
    "challenges",
    "handshake_retries",
    "handshakes_abandoned",
    "probes_failed",
    "requests_refused",
)


class Request(NamedTuple):
    """What `on_request` sees of a client."""

    peer: str
    private_data: bytes


class Outcome(Protocol):
    """Whoever waits for a handshake to end."""

    def established(self, connection: _core.Connection) -> None: ...

    def failed(self, error: Exception) -> None: ...


class Service(Protocol):
    """A listener, as the manager sees it."""

    on_request: Callable[[Request], object] | None

    def has_room(self) -> bool: ...

    def reserve(self) -> Outcome:
        """Counts a handshake against the backlog until it ends."""


class Station(NamedTuple):
    """This endpoint."""

    core: _core.Endpoint
    endpoint_id: int
    limits: Limits
    secret: bytes | None
    transports: paths.Choice
    host: bytes
    simulated: bool
    random_bytes: Callable[[int], bytes]
    counters: Counter[str]
    fabric: Fabric | None = None

    def choice(self) -> paths.Choice:
        """The transports that work at present."""
        problem = self.fabric and self.core.fabric_problem()
        return self.transports.without("verbs", problem) if problem else self.transports

    def terms(self, route: _core.Route, service: int) -> Terms:
        limits = self.limits
        if self.fabric and route.is_ib:
            mtu = self.fabric.port.mtu
        else:
            mtu = limits.mtu if self.simulated else paths.udp_limit(limits.mtu, route, self.endpoint_id)
        return Terms(self.endpoint_id, 0, limits.window, limits.max_message_size, mtu, service)

    def agree(self, ours: Terms, theirs: Terms) -> Limits:
        sizes = (min(ours.window, theirs.window), min(ours.max_message_size, theirs.max_message_size))
        return _narrowed(self.limits, *sizes, min(ours.mtu, theirs.mtu))


@functools.lru_cache(64)
def _narrowed(limits: Limits, window: int, max_message_size: int, mtu: int) -> Limits:
    """Cached, so that thousands of connections share one object."""
    return limits._replace(window=window, max_message_size=max_message_size, mtu=mtu)


def with_mtu(limits: Limits, mtu: int) -> Limits:
    return _narrowed(limits, limits.window, limits.max_message_size, mtu)


class Details(NamedTuple):
    """What a `Connection` shows of its handshake."""

    peer: str
    transport: str
    private_data: bytes
    limits: Limits
    passed_over: tuple[tuple[str, str], ...]


class Handshake:
    """The part of a session that is dropped once the connection is up."""

    def __init__(self, outcome: Outcome, message: Message, choice: paths.Choice, limits: Limits) -> None:
        self.outcome = outcome
        #: Our REQ or REP.
        self.message = message
        #: A client's: of the REQ that it sent last.
        self.transcript = b""
        #: A listener's: its REP as it is sent.
        self.reply = b""
        self.choice = choice
        self.limits = limits
        self.private_data = b""
        #: A client's: the address as it was given, and the routes that may still answer.
        self.dialled = ""
        self.routes: list[_core.Route] = []
        self.cookie = b""
        self.challenges = 0
        self.error: Exception | None = None
        #: Where the handshake ran, if the connection has moved to the fabric since.
        self.first_route: _core.Route | None = None
        #: The subnet administrator is yet to be heard on the way to `Session.far`.
        self.locating = False
        #: Whether the last probe's twin came back over UDP, and how many did so alone.
        self.echoed = False
        self.lone_echoes = 0


class Session:
    __slots__ = (
        "backoff",
        "due",
        "far",
        "fields",
        "handshake",
        "id",
        "peer_id",
        "remote_id",
        "retries",
        "route",
        "state",
    )

    def __init__(self, id: int, route: _core.Route, remote_id: int = 0, peer_id: int = 0) -> None:
        self.id = id
        self.route = route
        self.remote_id = remote_id
        #: The id of the peer's endpoint.
        self.peer_id = peer_id
        #: The peer's place on the fabric, while verbs is in the running or in use.
        self.far: Port | None = None
        self.state = State.IDLE
        self.handshake: Handshake | None = None
        #: Of the RTU or REJ that may have to be repeated.
        self.fields: dict[int, bytes] = {}
        self.backoff: Backoff | None = None
        self.retries = 0
        self.due: float | None = None

    def move_to(self, route: _core.Route) -> None:
        self.pending.first_route, self.route = self.route, route

    def rule_out_verbs(self, why: str) -> None:
        self.far, self.pending.choice = None, self.pending.choice.without("verbs", why)

    @property
    def pending(self) -> Handshake:
        assert self.handshake is not None, f"no handshake in state {self.state}"
        return self.handshake
