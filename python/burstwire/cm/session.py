"""What the manager knows of one connection."""

import hmac
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from burstwire import _core
from burstwire.backoff import Backoff
from burstwire.cm import auth
from burstwire.cm.choice import Choice
from burstwire.cm.messages import Field, Kind, Message, signed
from burstwire.cm.table import State
from burstwire.errors import AuthError
from burstwire.params import Limits


class Request(NamedTuple):
    """What a listener's `on_request` sees of a client.

    `peer` is the client's address, and `private_data` is the bytes that it gave to `connect`.
    """

    peer: str
    private_data: bytes


class Outcome(Protocol):
    """Whoever waits for a handshake to end."""

    #: One that is closed is given no connection. The manager holds `lock` from that look until `established`.
    closed: bool = False
    lock: AbstractContextManager[object] = nullcontext()

    def established(self, connection: _core.Connection) -> None: ...

    def failed(self, error: Exception) -> None: ...


class Service(Protocol):
    """A listener, as the manager sees it."""

    on_request: Callable[[Request], object] | None

    def has_room(self) -> bool: ...

    def reserve(self) -> Outcome:
        """Counts a handshake against the backlog until it ends."""


class Exchange(NamedTuple):
    """A key exchange, and what the peer's message of it has carried."""

    noise: _core.Noise
    peer_token: bytes
    private_data: bytes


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
        #: The peer's. A client keeps its own apart until it knows whether to encrypt that.
        self.private_data = self.own_private_data = b""
        self.peer_features = 0
        #: On a client, the key exchange in its REQ, and the rest of the REQ that it is bound to.
        self.noise: _core.Noise | None = None
        self.prologue = b""
        #: On a client that insists on encryption, the error if only that is in the way.
        self.unencrypted: AuthError | None = None
        #: After a key exchange: the peer's reset token, and the transports that stay in clear even so.
        self.peer_token = b""
        self.clear_on: tuple[str, ...] = ()
        #: On a client, the address as it was given, and the routes that may still answer.
        self.dialled = ""
        self.routes: list[_core.Route] = []
        #: The routes that it began with, and when.
        self.dialled_routes: list[_core.Route] = []
        self.began = 0.0
        #: By carrier: the `errno` and the likely cause of the last route that was struck off.
        self.failures: dict[str, tuple[int, str]] = {}
        #: Whether the stand-ins have failed for good.
        self.has_no_stand_in = False
        #: A stand-in's CHALLENGE while it waits for one more try of the dialled routes, and whether one has.
        self.held: tuple[_core.Route, Message] | None = None
        self.has_held = False
        #: Whether a route was struck off only because its host or port is not up yet.
        self.transient = False
        self.cookie = b""
        self.challenges = 0
        self.error: Exception | None = None
        #: What the peer is called, if not by its route: where the handshake ran, or the client's `origin`.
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
        "control_key",
        "due",
        "handshake",
        "id",
        "peer",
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
        #: What errors call the peer, once the connection is established.
        self.peer = ""
        #: The id of the peer's endpoint.
        self.peer_id = peer_id
        #: The name of the transport that the client has chosen, once that is known.
        self.transport = ""
        self.state = State.IDLE
        #: From the key exchange, if there was one. Every later message is signed with it.
        self.control_key = b""
        self.handshake: Handshake | None = None
        #: The fields of a listener's REJ, which may have to be repeated.
        self.rejection: dict[int, bytes] | None = None
        self.backoff: Backoff | None = None
        self.retries = 0
        self.due: float | None = None

    @property
    def name(self) -> str:
        return self.peer or str(self.route)

    def pack(self, kind: Kind, fields: dict[int, bytes]) -> bytes:
        """A message to the peer, other than a REQ or REP."""
        data = Message(kind, self.remote_id, self.id, fields).pack()
        return signed(data, auth.prove_control(self.control_key, data)) if self.control_key else data

    def is_genuine(self, message: Message) -> bool:
        """Whether the peer has sent it, as far as this session can tell."""
        # By now a CHALLENGE does nothing, a REP only has us repeat ourselves, and a DREP only stops that.
        if not self.control_key or message.kind in (Kind.CHALLENGE, Kind.REP, Kind.DREP):
            return True
        if message.kind is Kind.REJ and self.handshake and Field.TOKEN in message.fields:
            return hmac.compare_digest(message.get(Field.TOKEN), self.handshake.peer_token)
        expected = auth.prove_control(self.control_key, message.transcript())
        return hmac.compare_digest(message.get(Field.PROOF), expected)

    def move_to(self, route: _core.Route) -> None:
        self.pending.first_route, self.route = self.pending.first_route or self.route, route

    @property
    def pending(self) -> Handshake:
        assert self.handshake is not None, f"no handshake in state {self.state}"
        return self.handshake
