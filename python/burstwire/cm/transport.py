"""What the connection manager asks of a transport. `burstwire._transports` has the implementations.

A handshake narrows the transports down in these steps, and the client then takes the best that is left:

    client                       listener
    offer       --- REQ --->     screen, answer
    screen, join <-- REP ---
    prove       -- PROBE -->     on_probe       only to move to another `Carrier`
                <-- ECHO ---
                --- RTU --->     is_chosen      the RTU names the client's choice

Only the manager's thread calls the steps. They must not wait, or release the GIL.
"""

import errno
import os
from abc import ABC, abstractmethod
from typing import ClassVar

from burstwire import _core, address
from burstwire.cm.messages import Malformed, Message
from burstwire.cm.session import Session

_FINAL = {
    errno.EACCES,
    errno.EADDRNOTAVAIL,
    errno.EAFNOSUPPORT,
    errno.ECONNREFUSED,
    errno.EHOSTUNREACH,
    errno.EINVAL,
    errno.ENETUNREACH,
}


class Unusable(Exception):
    """From `screen`, `answer`, `join` or `resolve`: this connection must pass the transport over, and why."""


class Transport(ABC):
    """One endpoint's use of one transport. A step that it has no work for does nothing."""

    #: As on the wire, in the `transport` option and in `Connection.transport`.
    name: ClassVar[str]
    #: The reason that a listener records when the client takes a worse transport.
    why_not_chosen: ClassVar[str] = "the client did not choose it"
    #: Such a transport is never encrypted, and satisfies `encrypt=True`.
    stays_on_host: ClassVar[bool] = False
    #: If not, it is encrypted only where an end insists.
    encrypts_by_default: ClassVar[bool] = True

    def obstacle(self, route: _core.Route | None) -> str | None:
        """Why it is of no use at present, to any peer or to the one whose handshake runs over `route`."""
        return None

    def listen(self, address: str) -> None:
        """A listener is being added. Any thread calls, under the endpoint's lock. Raises `BindError`."""
        return None

    def offer(self, session: Session) -> None:
        """The client adds its fields to the REQ, which is `session.pending.message`."""
        return None

    def screen(self, message: Message) -> None:
        """Checks the peer's REQ or REP, and sets nothing up. Raises `Malformed` if its fields are broken."""
        return None

    def answer(self, session: Session, request: Message) -> None:
        """The listener sets its end up, and adds its fields to the REP, `session.pending.message`."""
        return None

    def join(self, session: Session, reply: Message, now: float) -> None:
        """The client sets its end up."""
        return None

    @abstractmethod
    def is_chosen(self, session: Session, source: _core.Route | None) -> bool:
        """Whether the listener can see that the client took it. `source` is where its packet came from."""

    def discard(self, session: Session) -> None:
        """Drops whatever it holds for the session, if anything."""
        return None

    def on_message(self, session: Session, message: Message) -> None:
        """Takes a message of its own kind, for an established connection."""
        raise Malformed(f"{self.name} has no use for a {message.kind.name}")

    def on_event(self, session: Session, name: str) -> None:
        """Takes one of the core's events that the manager does not know, for an established connection."""
        return None

    def run_timers(self, now: float) -> float | None:
        """Returns when to call again, if ever."""
        return None

    def close(self) -> None:
        """The endpoint has stopped."""
        return None


class Carrier(Transport):
    """A transport with routes of its own, over which a handshake can run too.

    A connection that began on another carrier moves to this one only after a probe has crossed it.
    """

    #: For errors: what its packets cross, and what to check when a peer is silent.
    medium: ClassVar[str]
    silence_hint: ClassVar[str]
    #: Whether a REP has room for the reasons why transports were passed over.
    fits_reasons: ClassVar[bool] = True
    #: Why no handshake may start on it, if none may.
    refusal: str | None = None

    @abstractmethod
    def carries(self, route: _core.Route) -> bool:
        """Whether the route is one of its own."""

    @abstractmethod
    def mtu(self, route: _core.Route) -> int:
        """The largest packet that this end can send over the route."""

    @abstractmethod
    def mtu_ladder(self, session: Session) -> tuple[int, ...]:
        """The packet sizes that the connection tries, from its limit downwards."""

    def is_same_peer(self, dialled: _core.Route, source: _core.Route) -> bool:
        """Whether a packet from `source` comes from the address that was dialled."""
        return dialled.socket_address == source.socket_address

    def is_loopback(self, route: _core.Route) -> bool:
        """Whether nothing that is sent there leaves the host."""
        return address.is_loopback(route.socket_address[0])

    def origin(self, source: _core.Route, request: Message) -> _core.Route:
        """The address by which a listener names the client whose REQ has come from `source`."""
        return source

    def stand_in(self, route: _core.Route, id: int) -> _core.Route | None:
        """Its own way, for the session `id`, to the listener that `route` leads to, if it has one."""
        return None

    def is_final(self, code: int) -> bool:
        """Whether a send's failure with this `errno` ends the handshake on that route."""
        return code in _FINAL

    def explain(self, route: _core.Route, code: int) -> str:
        """The likely causes of a send's failure with this `errno`."""
        return os.strerror(code)

    def resolve(self, session: Session, now: float) -> bool:
        """Whether the client knows its route to the listener yet. Until it does, it asks again."""
        return True

    def prove(self, session: Session) -> tuple[_core.Route, dict[int, bytes]]:
        """The route that the client's PROBE takes, and its fields."""
        raise Unusable(f"a connection cannot move to {self.medium}")

    def on_probe(self, session: Session, probe: Message) -> None:
        """The listener reads a PROBE, which may be meant for another carrier."""
        return None

    def on_failure(self, session: Session, why: str, now: float) -> None:
        """The client could not resolve or prove its route. `discard` follows."""
        return None

    def is_chosen(self, session: Session, source: _core.Route | None) -> bool:
        # A client sends everything by the carrier that it has chosen, from the RTU on.
        return source is not None and self.carries(source)
