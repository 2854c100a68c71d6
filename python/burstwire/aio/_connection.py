"""A connection whose calls are coroutines. Each tries a native shortcut before it makes an operation."""

import time
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast

from burstwire import _core
from burstwire._core import check_limit, check_timeout
from burstwire.aio._direction import Direction
from burstwire.aio._reactor import current, deadline_after
from burstwire.errors import Closed
from burstwire.params import Limits

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from burstwire._core_types import Tensor

#: A close stops waiting for the peer's last word after a while, which no event announces.
_CLOSE_RECHECK = 0.05


class Connection:
    """Reliable, ordered messages to and from one peer. The tasks of one event loop may share it."""

    __slots__ = ("__weakref__", "_receives", "_sends", "_steps", "_sync")

    def __init__(self, sync: _core.Connection) -> None:
        self._sync, self._steps = sync, _core.Stepper(sync)
        self._sends, self._receives = Direction(), Direction()

    async def send(self, buf: "Buffer | Tensor", *, timeout: float | None = None) -> None:
        """Send one message. If this raises or is cancelled, nothing is delivered."""
        if timeout is not None:
            check_timeout(timeout)
        if not self._steps.try_send(buf):
            await self._sends.run(self._steps.sending(buf), timeout)

    async def send_parts(self, bufs: Iterable["Buffer | Tensor"], *, timeout: float | None = None) -> None:
        """Send several buffers as one message."""
        if timeout is not None:
            check_timeout(timeout)
        if operation := self._steps.sending_parts(bufs):
            await self._sends.run(operation, timeout)

    async def send_many(self, bufs: Iterable["Buffer | Tensor"], *, timeout: float | None = None) -> None:
        """Send each buffer as a message. Any exception's `sent`, a cancellation's too, says how many went."""
        # Adding to `sent` can run out of memory, so the messages that have just gone are in `count` first.
        steps, sent, count, turn = self._steps, 0, 0, None
        try:
            deadline = deadline_after(timeout)
            # Any other iterable may reuse its buffer from one item to the next.
            is_inert = type(bufs) is list or type(bufs) is tuple
            for batch in [cast("Sequence[Buffer | Tensor]", bufs)] if is_inert else ((buf,) for buf in bufs):
                first = sent
                while sent - first < len(batch):
                    if not (count := steps.try_send_many(batch, sent - first, turn)):
                        # From here on the call keeps its turn, so that later calls come after all of it.
                        turn = turn or steps.taking_turn()
                        if not (left := max(0.0, deadline - time.monotonic())):
                            turn.check_overtime()
                        turn.load(batch[sent - first])
                        await self._sends.run(turn, left)
                        count = 1
                    sent, count = sent + count, 0
        except BaseException as error:
            vars(error)["sent"] = sent + count
            raise
        finally:
            if turn:
                turn.cancel()

    async def send_frames(self, bufs: Iterable["Buffer | Tensor"], *, timeout: float | None = None) -> None:
        """Send several buffers as one message that keeps their bounds, for `recv_frames`."""
        if timeout is not None:
            check_timeout(timeout)
        if operation := self._steps.sending_frames(bufs):
            await self._sends.run(operation, timeout)

    async def send_object(self, obj: object, *, timeout: float | None = None) -> None:
        """Pickle an object and send it as one message. Its arrays and tensors are not copied first."""
        if timeout is not None:
            check_timeout(timeout)
        if operation := self._steps.sending_object(obj):
            await self._sends.run(operation, timeout)

    def isend_frames(self, bufs: Iterable["Buffer | Tensor"]) -> _core.Transfer[None]:
        """Start `send_frames`, and return its `Transfer`. The buffers belong to that until it is done."""
        self._sends.take_over()
        return self._sync.isend_frames(bufs)

    def isend_object(self, obj: object) -> _core.Transfer[None]:
        """Start `send_object`, and return its `Transfer`. The arrays belong to that until it is done."""
        self._sends.take_over()
        return self._sync.isend_object(obj)

    def isend(self, buf: "Buffer | Tensor") -> _core.Transfer[None]:
        """Start to send one message, and return its `Transfer`, which moves whether or not it is awaited."""
        self._sends.take_over()
        return self._sync.isend(buf)

    def irecv(self) -> _core.Transfer[bytes]:
        """Start to receive the next message, and return its `Transfer`."""
        self._receives.take_over()
        return self._sync.irecv()

    def irecv_into(self, buf: "Buffer | Tensor") -> _core.Transfer[int]:
        """Start to receive the next message into a writable buffer, and return its `Transfer`."""
        self._receives.take_over()
        return self._sync.irecv_into(buf)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Wait until the peer's library holds everything sent or started so far."""
        deadline = deadline_after(timeout)
        self._sends.take_over()
        await current().finish(self._steps.flushing(), deadline)

    async def recv(self, *, timeout: float | None = None) -> bytes:
        """Receive the next message. If this raises or is cancelled, nothing is lost."""
        if timeout is not None:
            check_timeout(timeout)
        if (message := self._steps.try_recv()) is None:
            received: bytes = await self._receives.run(self._steps.receiving(), timeout)
            return received
        return message

    async def recv_into(self, buf: "Buffer | Tensor", *, timeout: float | None = None) -> int:
        """Receive the next message into the start of a writable buffer, and return its length."""
        if timeout is not None:
            check_timeout(timeout)
        if (size := self._steps.try_recv_into(buf)) is None:
            return int(await self._receives.run(self._steps.receiving_into(buf), timeout))
        return size

    async def recv_frames(self, *, timeout: float | None = None) -> list[memoryview]:
        """Receive what `send_frames` sent, as writable `memoryview`s that are aligned to 64 bytes."""
        frames: list[memoryview] = await self._recv_frames(False, timeout)
        return frames

    async def recv_object(self, *, timeout: float | None = None) -> Any:
        """Receive what `send_object` sent, from a peer that has proved a secret or is this user on shm."""
        return await self._recv_frames(True, timeout)

    async def _recv_frames(self, is_object: bool, timeout: float | None) -> Any:
        if timeout is not None:
            check_timeout(timeout)
        if ready := self._steps.try_recv_frames(is_object):
            return ready[0]
        return await self._receives.run(self._steps.receiving_frames(is_object), timeout)

    async def recv_many(self, limit: int, *, timeout: float | None = None) -> list[bytes]:
        """Wait for one message, and return it with those that are ready after it, up to `limit` in all."""
        # The list has a place for the first message before that is taken.
        limit, messages = check_limit(limit), [b""]
        messages[0] = await self.recv(timeout=timeout)
        self._steps.recv_ready(messages, limit)
        return messages

    async def next_size(self, *, timeout: float | None = None) -> int:
        """Wait for the next message to begin, and return its length. The message stays queued."""
        if timeout is not None:
            check_timeout(timeout)
        if (size := self._steps.try_next_size()) is None:
            return int(await self._receives.run(self._steps.measuring(), timeout))
        return size

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (message := self._steps.try_recv()) is not None:
            return message
        try:
            return await self.recv()
        except Closed:
            raise StopAsyncIteration from None

    def shutdown(self) -> None:
        """End sending. The peer reads what was sent and then gets `Closed`; receiving goes on."""
        self._sync.shutdown()

    async def close(self, *, timeout: float | None = None) -> None:
        """Close, waiting until the peer's library holds what was sent. If cancelled, delivery goes on."""
        deadline = deadline_after(timeout)
        if operation := self._steps.closing():
            await current().finish(operation, deadline, _CLOSE_RECHECK)

    def close_nowait(self) -> None:
        """Close without waiting. What was sent or started is delivered in the background."""
        self._sync.close_nowait()

    def at_eof(self) -> bool:
        """Whether all has been read and no more can come. It is false while a receive is under way."""
        return self._sync.at_eof()

    def abort(self) -> None:
        """Close at once, discarding what has not left yet. The peer gets `PeerLost`."""
        self._sync.abort()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if _core.has_failed(kind, value):
            self.abort()
        else:
            await self.close()

    def fileno(self) -> int:
        """A descriptor that is readable for as long as `recv` would return or raise at once."""
        return self._sync.fileno()

    @property
    def closed(self) -> bool:
        """Whether this end has been closed or aborted, or was inherited through `fork`."""
        return self._sync.closed

    @property
    def transport(self) -> str:
        """One of "shm", "udp", "tcp" and "verbs"."""
        return self._sync.transport

    @property
    def encrypted(self) -> bool:
        """Whether its messages are encrypted, which on shared memory they never are."""
        return self._sync.encrypted

    @property
    def mtu(self) -> int | None:
        """The size of the datagrams in use, or None on shared memory and TCP."""
        return self._sync.mtu

    @property
    def peer(self) -> str:
        """The address of the peer's endpoint."""
        return self._sync.peer

    @property
    def local_address(self) -> str:
        """The address of this end's endpoint."""
        return self._sync.local_address

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its half of the handshake."""
        return self._sync.private_data

    @property
    def limits(self) -> Limits:
        """Each parameter in force on this connection, as an attribute."""
        return self._sync.limits

    def stats(self) -> dict[str, Any]:
        """Counters by name, and under "passed_over" why each better transport was not taken."""
        return self._sync.stats()

    def __repr__(self) -> str:
        return repr(self._sync).replace("burstwire.", "burstwire.aio.", 1)
