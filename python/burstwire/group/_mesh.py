"""The Python half of a mesh. It dials and accepts the groups' links, on the connection manager's thread."""

import hmac
from contextlib import suppress

from burstwire import _core, _log, address
from burstwire._node.dial import Target
from burstwire._node.runtime import Runtime
from burstwire._waiting import Deadline
from burstwire.cm.session import Outcome
from burstwire.errors import Error, InvalidState
from burstwire.group._rendezvous import Rendezvous, Roster
from burstwire.listener import Listener

_LINK = b"burstwire link "
#: A link that is not urgent is dialled after this many seconds, unless the other end has by then.
_PATIENCE = 0.02
#: The connections have this many seconds to end cleanly, even after a close that has failed.
_LAST_WORDS = 0.25


class _Dial(Outcome):
    def __init__(self, native: _core.Mesh, member: int, unlinked: dict[int, str | None]) -> None:
        self._native, self._member, self._unlinked = native, member, unlinked

    def established(self, connection: _core.Connection) -> None:
        self._native.attach(self._member, connection)

    def failed(self, error: Exception) -> None:
        _log.info("rank %d could not be dialled: %s", self._member, error)
        self._unlinked[self._member] = str(error)


class Mesh:
    """Its endpoint keeps it, and closes once its last group has."""

    def __init__(
        self, runtime: Runtime, listener: Listener, native: _core.Mesh, roster: Roster, rank: int
    ) -> None:
        self.runtime, self.native, self.is_trusted = runtime, native, roster.is_trusted
        self._listener, self._addresses = listener, roster.addresses
        self._password, self._rank = _LINK + roster.key.to_bytes(8, "little"), rank
        #: When each member that is wanted is to be dialled.
        self._due: dict[int, float] = {}
        self._dialled: set[int] = set()
        #: The members that may have left, each with the error of its dial if that has failed.
        self._unlinked: dict[int, str | None] = {}
        #: When to stop waiting for the handshake of one of those.
        self._awaited_until: dict[int, float] = {}
        #: On rank 0, it answers those that come too late.
        self.rendezvous: Rendezvous | None = None

    @classmethod
    def start(
        cls, runtime: Runtime, listener: Listener, roster: Roster, rank: int
    ) -> "tuple[Mesh, _core.Membership]":
        native, membership = _core.Mesh.start(
            runtime.core, rank, roster.hosts, roster.pigeonholes, roster.key
        )
        for member in roster.lost:
            native.lose(member)
        mesh = cls(runtime, listener, native, roster, rank)
        runtime.before_close = mesh._before_close
        runtime.driver.service = mesh._serve
        runtime.core.wake()
        return mesh, membership

    def _address(self, member: int) -> address.Address:
        """A rank that has reached rank 0 by loopback is on that host."""
        where, first = address.parse(self._addresses[member]), address.parse(self._addresses[0])
        return where._replace(host=first.host) if self._rank and address.is_loopback(where.host) else where

    def _serve(self, now: float) -> float | None:
        for member, is_urgent in self.native.take_wanted():
            self._due[member] = now if is_urgent else now + _PATIENCE
        if is_over := self.runtime.closed or self.native.is_over:
            self.native.halt()
        for text in self.native.take_warnings():
            _log.warning("a group has ended without a call of close, which would have raised: %s", text)
        if is_over:
            self.runtime.driver.service = self.runtime.before_close = None
            self._listener._backlog.closed = True
            self._listener._hold.release()
            return None
        while conn := self._listener._backlog.take(lambda conn: conn):
            password, member = conn.private_data[:-2], int.from_bytes(conn.private_data[-2:], "little")
            if hmac.compare_digest(password, self._password):
                self.native.attach(member, conn)
            elif self.rendezvous:
                self.rendezvous.admit(conn)
            else:
                conn._close_quietly()
        self._give_up_unlinked(now)
        for member in [member for member, due in self._due.items() if due <= now]:
            del self._due[member]
            if member not in self._dialled and self.native.lacks_link(member):
                self._dialled.add(member)
                self._dial(member, now)
        return min([*self._due.values(), *self._awaited_until.values()], default=None)

    def _give_up_unlinked(self, now: float) -> None:
        """A member's last messages may be on a link whose handshake has yet to end here."""
        self._unlinked.update(dict.fromkeys(self.native.take_unlinked()))
        for member, dial_error in list(self._unlinked.items()):
            until = self._awaited_until.setdefault(member, now + self.runtime.limits.peer_timeout)
            if now < until and self.runtime.manager.is_answering(self._private_data(member)):
                continue
            del self._unlinked[member], self._awaited_until[member]
            if self.native.give_up(member, dial_error):
                why = dial_error or "it has left"
                _log.warning(
                    "rank %d: its messages for rank %d were not delivered: %s", self._rank, member, why
                )

    def _private_data(self, dialler: int) -> bytes:
        return self._password + dialler.to_bytes(2, "little")

    def _dial(self, member: int, now: float) -> None:
        outcome = _Dial(self.native, member, self._unlinked)
        try:
            target = Target.at(self._address(member), None, self._private_data(self._rank))
            self.runtime.manager.connect(*target, outcome, now)
        except Error as error:
            outcome.failed(error)
        # The dial's timer, or its failure, needs another round.
        self.runtime.core.wake()

    def _before_close(self, is_clean: bool) -> None:
        if is_clean:
            with suppress(InvalidState):  # Another thread has aborted.
                self.native.close(None)
        else:
            self.native.crash()
        self.native.halt()

    def close_if_unused(self, deadline: Deadline) -> None:
        """After a group's close: if that was the last, waits for the delivery and frees the port."""
        if not (self.runtime.core.inherited or self.native.is_needed):
            patience = _LAST_WORDS
            try:
                self.native.close(deadline.left())
                patience = max(deadline.left(), _LAST_WORDS)
            finally:
                self.native.halt()
                # The mesh has said which of the losses matter.
                with suppress(Error):
                    self.runtime.close(patience)
