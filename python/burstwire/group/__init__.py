"""Groups of processes, with collectives that outlive a dead rank."""

import array
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from burstwire import _core
from burstwire._interrupts import clear_frames, let_through
from burstwire._waiting import Deadline
from burstwire.errors import AuthError, Error, PeerLost
from burstwire.group._join import join, read_options
from burstwire.group._launcher import find_seat
from burstwire.group._mesh import Mesh
from burstwire.group._rendezvous import name_ranks

__all__ = ["Group"]

#: The length that a rank announces for an object that it could not pickle.
_NO_OBJECT = -1


class Group(_core.Group):
    """A set of processes, numbered from 0 to `size` - 1, that make collective calls together.

        with burstwire.Group("127.0.0.1:7000", rank=rank, size=4) as group:
            group.all_reduce(gradients, op="avg")

    Rank 0 listens on `address`, and the constructor returns once every rank has come. Under torchrun, mpirun
    or srun, what is left out comes from the environment. The options are those of `connect`. Raises `Timeout`
    if the group has not formed within `timeout` seconds, and `ConfigError` if a rank is given twice or the
    sizes disagree.

    Every rank must make the same collective calls in the same order. Their buffers are arrays, CPU tensors or
    any other buffers, and one that is written must be contiguous. A collective returns None, or with
    `async_op=True` a `Transfer` at once. It raises `PeerLost` if a rank has died, `ValueError` if the ranks'
    calls do not match, and `Timeout` after its own `timeout` in seconds. Each of these breaks the group.
    After a death, `shrink` makes a new one of the survivors.
    """

    _mesh: Mesh

    def __new__(
        cls,
        address: str | None = None,
        *,
        rank: int | None = None,
        size: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Self:
        deadline, checked = Deadline(timeout), read_options(options)
        return cls._formed(*join(find_seat(address, rank, size), checked, deadline), deadline)

    @classmethod
    def _of(cls, mesh: Mesh, membership: _core.Membership) -> Self:
        group = super().__new__(cls, membership)
        group._mesh = mesh
        return group

    @classmethod
    def _formed(cls, mesh: Mesh, membership: _core.Membership, deadline: Deadline) -> Self:
        """After the barrier every rank has a link, so its death is seen. The first call reports a loss."""
        group = cls._of(mesh, membership)
        try:
            with suppress(PeerLost):
                group.barrier(timeout=max(deadline.left(), mesh.runtime.limits.peer_timeout))
        except BaseException:
            group.abort()
            raise
        return group

    def _subgroup(self, name: str, ranks: Sequence[int]) -> Self:
        """Every rank in the list gives the same arguments. Each subgroup needs a new name."""
        context, members = self._identity()
        digest = hashlib.sha256(f"{context} {name}".encode()).digest()
        membership = self._mesh.native.group(
            int.from_bytes(digest[:8], "little"), [members[rank] for rank in ranks]
        )
        return self._of(self._mesh, membership)

    def split(self, color: int | None, key: int = 0, *, timeout: float | None = None) -> Self | None:
        """Return a new group of the ranks that give the same integer `color`. Every rank must call it.

        The new ranks are in the order of `key`, and then of the old ranks. A rank whose `color` is None gets
        None. This group stays open. It raises as any collective does.
        """
        try:
            own = array.array("q", [color is not None, 0 if color is None else color, key])
        except (TypeError, OverflowError) as error:
            let_through(error)
            self._refuse()
            raise ValueError(f"color={color!r} and key={key!r} must be integers of 64 bits") from None
        number = self._counters()["collectives"]
        table, name = own * self.size, f"split {number} {own[1]}"
        try:
            self.all_gather(table, own, timeout=timeout)
            alike = [rank for rank in range(self.size) if table[3 * rank : 3 * rank + 2] == own[:2]]
            ranks = sorted(alike, key=lambda rank: table[3 * rank + 2])
            return None if color is None else self._subgroup(name, ranks)
        except BaseException as error:
            # The call may have succeeded on other ranks, which must not wait for this one in the subgroup.
            clear_frames(error)
            if color is not None and self._counters()["collectives"] > number:
                with suppress(Error):
                    self._subgroup(name, [self.rank]).abort()
            raise

    def shrink(self, *, timeout: float | None = None) -> Self:
        """Close this group, and return a new one of the ranks that are still alive.

        Every survivor must call it, usually after `PeerLost`. They keep their order, and are numbered from 0
        again. Tagged messages that were not received are discarded. Raises `Timeout` after `timeout` seconds,
        and `PeerLost` if the others have given this rank up. It then has no group.
        """
        try:
            return self._of(self._mesh, self._shrink(timeout))
        except BaseException as error:
            clear_frames(error)
            raise

    def _deadline(self, timeout: float | None) -> Deadline:
        try:
            return Deadline(timeout)
        except (TypeError, ValueError) as error:
            let_through(error)
            self._refuse()
            raise

    def _pack(self, obj: object) -> tuple[bytes, Exception | None]:
        if not self._mesh.is_trusted:
            raise AuthError(
                f"rank {self.rank} of {self.size}: objects are unpickled only in a group that has a secret, "
                "or that is all one user's on shared memory; "
                "give every rank the same `secret` or BURSTWIRE_SECRET"
            )
        try:
            return _core.pack_object(obj), None
        except Exception as error:
            return b"", error

    def _check_packed(self, lengths: Sequence[int], ranks: Sequence[int], error: Exception | None) -> None:
        if error:
            raise error
        if failed := [rank for rank, length in zip(ranks, lengths, strict=True) if length < 0]:
            raise ValueError(
                f"rank {self.rank} of {self.size}: {name_ranks(failed)} could not pickle the object"
            )

    def broadcast_object(self, obj: object, src: int = 0, *, timeout: float | None = None) -> Any:
        """Return the `obj` of rank `src` on every rank. The other ranks' `obj` is ignored.

        Rank `src` gets its own object back, and the others an unpickled copy. Raises `AuthError` unless the
        group has a `secret`, or is all one user's on shared memory.
        """
        deadline, is_source = self._deadline(timeout), src == self.rank
        packed, error = self._pack(obj if is_source else None)
        length = array.array("q", [_NO_OBJECT if error else len(packed)])
        self.broadcast(length, src, timeout=deadline.left())
        self._check_packed(length, [src], error)
        buffer = packed if is_source else self._room(length[0])
        self.broadcast(buffer, src, timeout=deadline.left())
        return obj if is_source else _core.unpack_object(buffer)

    def all_gather_object(self, obj: object, *, timeout: float | None = None) -> list[Any]:
        """Return a list of every rank's `obj`, in the order of the ranks.

        Each is an unpickled copy, this rank's too. It needs the same trust as `broadcast_object`.
        """
        deadline, (packed, error) = self._deadline(timeout), self._pack(obj)
        lengths = array.array("q", [_NO_OBJECT if error else len(packed)]) * self.size
        self.all_gather(lengths, lengths[:1], timeout=deadline.left())
        self._check_packed(lengths, range(self.size), error)
        longest = max(lengths)
        room = memoryview(self._room(longest * self.size))
        own = room[self.rank * longest :][:longest]
        own[: len(packed)] = packed
        self.all_gather(room, own, timeout=deadline.left())
        return [_core.unpack_object(room[rank * longest :][:length]) for rank, length in enumerate(lengths)]

    def _room(self, length: int) -> bytearray:
        try:
            return bytearray(length)
        except MemoryError:
            self._refuse()
            raise

    def stats(self) -> dict[str, int]:
        """Return a dict of counters by name: the group's own, and those of the endpoint that it uses."""
        return self._mesh.runtime.stats() | self._counters() | {"links": self._mesh.native.link_count()}

    def close(self, *, timeout: float | None = None) -> None:
        """Wait until the collectives and sends that were started have been delivered, and leave the group.

        Other ranks' calls that need this one then raise `PeerLost`. Raises `PeerLost` itself if a tagged
        message may have been lost, and no call has said so yet. After `timeout` seconds it aborts, and raises
        `Timeout`. Leaving a `with` block closes the group, or aborts it after an exception.
        """
        deadline = Deadline(timeout)
        try:
            self._close(timeout)
            self._mesh.close_if_unused(deadline)
        except BaseException as error:
            with suppress(Error):
                self._mesh.close_if_unused(deadline if isinstance(error, PeerLost) else Deadline(0))
            raise

    def abort(self) -> None:
        """Leave the group at once, without finishing what was started. The other ranks get `PeerLost`."""
        self._abort()
        with suppress(Error):
            self._mesh.close_if_unused(Deadline(1.0))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _core.has_failed(kind, value):
            self.abort()
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<burstwire.Group, rank {self.rank} of {self.size}{', closed' if self.closed else ''}>"
