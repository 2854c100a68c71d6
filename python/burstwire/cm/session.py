"""What the manager knows of one connection."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from burstwire import _core
from burstwire.backoff import Backoff
from burstwire.cm.choice import Choice
from burstwire.cm.messages import Message
from burstwire.cm.table import State
from burstwire.params import Limits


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


class Handshake:
    """The part of a session that is dropped once the connection is up."""

    def __init__(self, outcome: Outcome, message: Message, choice: Choice, limits: Limits) -> None:
        self.outcome = outcome
        #: The REQ or REP that this end sends.
        self.message = message
        #: On a client, the transcript of the REQ that it sent last.
        self.transcript = b""
        #: On a listener, its REP as it is sent.
        self.reply = b""
        self.choice = choice
        self.limits = limits
        self.private_data = b""
        self.peer_features = 0
        #: On a client, the address as it was given, and the routes that may still answer.
        self.dialled = ""
        self.routes: list[_core.Route] = []
        #: Whether a route was struck off only because its host or port is not up yet.
        self.transient = False
        self.cookie = b""
        self.challenges = 0
        self.error: Exception | None = None
        #: Where the handshake ran, if the connection has moved to another carrier since.
        self.first_route: _core.Route | None = None
        #: Whether the REQ or PROBE is held back while its carrier looks the route up.
        self.resolving = False
        #: The route that is being probed, once a probe has left.
        self.probed: _core.Route | None = None
        #: Whether the last probe's copy on the handshake's route was answered, and for how many probes
        #: only that copy was.
        self.echoed = False
        self.lone_echoes = 0


class Session:
    __slots__ = (
        "backoff",
        "due",
        "handshake",
        "id",
        "peer_id",
        "rejection",
        "remote_id",
        "retries",
        "route",
        "state",
        "transport",
    )

    def __init__(self, id: int, route: _core.Route, remote_id: int = 0, peer_id: int = 0) -> None:
        self.id = id
        self.route = route
        self.remote_id = remote_id
        #: The id of the peer's endpoint.
        self.peer_id = peer_id
        #: The name of the transport that the client has chosen, once that is known.
        self.transport = ""
        self.state = State.IDLE
        self.handshake: Handshake | None = None
        #: The fields of a listener's REJ, which may have to be repeated.
        self.rejection: dict[int, bytes] | None = None
        self.backoff: Backoff | None = None
        self.retries = 0
        self.due: float | None = None

    def move_to(self, route: _core.Route) -> None:
        self.pending.first_route, self.route = self.route, route

    @property
    def pending(self) -> Handshake:
        assert self.handshake is not None, f"no handshake in state {self.state}"
        return self.handshake
