"""How a group forms. Each rank says hello to rank 0, which answers them all once it has heard every one.

Nothing here waits. `_join` drives it, and so does the simulation.
"""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from burstwire import _core, errors
from burstwire.cm.messages import printable
from burstwire.errors import ConfigError, Error, PeerLost, Timeout

_HELLO = b"burstwire group "
#: What a rank sends when its time is up, to learn who is missing.
WHO_IS_MISSING = b"?"
_ERRORS: dict[str, type[Error]] = {"ConfigError": ConfigError, "Timeout": Timeout}
_MOST_NAMED = 32


class Hello(NamedTuple):
    """The private data with which a rank connects to rank 0."""

    rank: int
    size: int
    #: The same for ranks that can share memory, and empty for one that cannot.
    host: str
    pigeonhole: int
    #: Names the thread, to tell one that is early for the next group from a rank that is given twice.
    caller: str

    def pack(self) -> bytes:
        return _HELLO + json.dumps(self).encode()

    @classmethod
    def unpack(cls, data: bytes) -> "Hello | None":
        with suppress(ValueError, TypeError, RecursionError):
            hello = cls(*json.loads(data.removeprefix(_HELLO)))
            if data.startswith(_HELLO) and [*map(type, hello)] == [int, int, str, int, str]:
                return hello if 0 <= hello.rank < hello.size and 0 <= hello.pigeonhole < 2**64 else None
        return None


class Roster(NamedTuple):
    """Rank 0's answer. The lists are by rank."""

    #: Random. It is the context of the whole group, and opens its links.
    key: int
    #: As rank 0 sees them.
    addresses: list[str]
    hosts: list[int]
    pigeonholes: list[int]
    #: The ranks that have died since their hello.
    lost: list[int]
    #: Whether rank 0 would unpickle from every rank.
    is_trusted: bool


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"


def answer(conn: _core.Connection, message: bytes) -> None:
    with suppress(Error):
        conn.isend(message)
    conn._close_quietly()


def refusal(error: Error) -> bytes:
    return json.dumps({"error": type(error).__name__, "text": str(error)}).encode()


def read_answer(message: bytes, size: int) -> Roster | None:
    """None says to try again, since rank 0 is still in its last group."""
    try:
        fields: dict[str, Any] = json.loads(message)
        if not fields:
            return None
        if "error" not in fields:
            roster = Roster(*map(fields.__getitem__, Roster._fields))
            if len(roster.addresses) == len(roster.hosts) == len(roster.pigeonholes) == size:
                return roster
        error = _ERRORS.get(fields["error"], errors.Rejected)(printable(fields["text"].encode()))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise PeerLost("whatever listens at rank 0's address is not a group of this release") from None
    raise error


class Rendezvous:
    """Rank 0's side. `counters` are its endpoint's."""

    def __init__(self, own: Hello, address: str, counters: Mapping[str, int]) -> None:
        self._hellos, self._addresses, self._counters = {0: own}, {0: address}, counters
        self._size, self._is_trusted = own.size, True
        self.waiting: dict[_core.Connection, int] = {}
        self._lost: set[int] = set()
        self._gave_up: set[int] = set()
        #: Why the group cannot form. Every rank that comes is told.
        self.failure: Error | None = None
        #: How many have been.
        self.told = 0
        self._has_formed = False

    @property
    def is_complete(self) -> bool:
        return len(self._hellos) == self._size and not self.failure

    def admit(self, conn: _core.Connection) -> None:
        if not (hello := Hello.unpack(conn.private_data)):
            return conn._close_quietly()
        earlier = self._hellos.get(hello.rank)
        if self._has_formed:
            text = (
                f"rank {hello.rank} is given twice, or comes too late: the group at this address has formed"
            )
            return answer(
                conn, b"{}" if earlier and earlier.caller == hello.caller else refusal(ConfigError(text))
            )
        if earlier and hello.rank not in self._lost:
            self.fail(
                ConfigError(
                    f"rank {hello.rank} is given twice: at {self._addresses[hello.rank]} and at {conn.peer}"
                )
            )
        elif hello.size != self._size:
            self.fail(
                ConfigError(
                    f"the sizes disagree: rank 0 has {self._size}, and rank {hello.rank} has {hello.size}"
                )
            )
        self.waiting[conn] = hello.rank
        if self.failure:
            return self.fail(self.failure)
        self._hellos[hello.rank], self._addresses[hello.rank] = hello, conn.peer
        self._lost.discard(hello.rank)
        self._is_trusted &= conn._is_trusted

    def hear(self, conn: _core.Connection) -> None:
        """For a waiting rank whose `recv` is ready. One that has given up may come again."""
        rank = self.waiting.pop(conn)
        try:
            conn.recv_into(bytearray(len(WHO_IS_MISSING)), timeout=0)
        except PeerLost:
            self._lost.add(rank)
            return conn.abort()
        except Error:
            pass
        answer(conn, refusal(self.timeout()))
        del self._hellos[rank]
        self._gave_up.add(rank)

    def timeout(self) -> Timeout:
        missing = [rank for rank in range(self._size) if rank not in self._hellos]
        absent = [rank for rank in missing if rank not in self._gave_up]
        gone = [rank for rank in missing if rank in self._gave_up]
        causes = [f"{name_ranks(absent)} had not joined"] if absent else []
        causes += [f"{name_ranks(gone)} came but gave up waiting"] if gone else []
        if self._counters["auth_failures"]:
            causes.append("a client was refused because its secret is not the same as rank 0's")
        return Timeout(f"the group of {self._size} timed out while forming: {', and '.join(causes)}")

    def fail(self, error: Error) -> None:
        self.failure = self.failure or error
        self._answer_all(refusal(self.failure))

    def _answer_all(self, message: bytes) -> None:
        self.told += len(self.waiting)
        while self.waiting:
            answer(self.waiting.popitem()[0], message)

    def form(self) -> Roster:
        hellos = [self._hellos[rank] for rank in range(self._size)]
        firsts = {hello.host: hello.rank for hello in reversed(hellos) if hello.host}
        roster = Roster(
            secrets.randbits(64),
            [self._addresses[hello.rank] for hello in hellos],
            [firsts.get(hello.host, hello.rank) for hello in hellos],
            [hello.pigeonhole for hello in hellos],
            sorted(self._lost),
            self._is_trusted,
        )
        self._has_formed = True
        self._answer_all(json.dumps(roster._asdict()).encode())
        return roster
