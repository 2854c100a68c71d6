"""Shared memory, between processes in one network namespace of one host."""

import hashlib
import os

from burstwire import _core
from burstwire._interrupts import let_through
from burstwire.cm.messages import Field, Kind, Message
from burstwire.cm.session import Session
from burstwire.cm.transport import Transport, Unusable


def network_namespace() -> int:
    return os.stat("/proc/thread-self/ns/net").st_ino


def host_identity() -> bytes:
    """Equal only where abstract Unix sockets are shared. Empty if that cannot be known."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
            return hashlib.sha256(boot.read() + str(network_namespace()).encode()).digest()[:16]
    except OSError as error:
        let_through(error)
        return b""


class SharedMemory(Transport):
    """The core holds a session's segment, and frees it unless the connection is established on it."""

    name = "shm"
    why_not_chosen = "the client could not map the memory"
    stays_on_host = True

    def __init__(self, core: _core.Endpoint) -> None:
        self._core = core
        self.host = host_identity()

    def obstacle(self, route: _core.Route | None) -> str | None:
        return "its keepalives need UDP, and the handshake ran over TCP" if route and route.is_tcp else None

    def offer(self, session: Session) -> None:
        session.pending.message.fields[Field.HOST] = self.host
        self._core.expect_memory(session.id)

    def screen(self, message: Message) -> None:
        if message.kind is Kind.REQ and (not self.host or message.get(Field.HOST) != self.host):
            raise Unusable("the two ends are on different hosts or in different network namespaces")

    def answer(self, session: Session, request: Message) -> None:
        try:
            self._core.offer_memory(
                session.id, session.peer_id, session.remote_id, session.pending.limits.window
            )
        except OSError as error:
            raise Unusable(f"memory could not be shared: {error}") from None

    def join(self, session: Session, reply: Message, now: float) -> None:
        try:
            self._core.join_memory(
                session.id, session.peer_id, session.remote_id, session.pending.limits.window
            )
        except OSError as error:
            raise Unusable(f"the listener's memory could not be mapped: {error}") from None

    def is_chosen(self, session: Session, source: _core.Route | None) -> bool:
        # No transport is better, so a client that has mapped the segment has chosen it.
        return self._core.has_joined_memory(session.id)
