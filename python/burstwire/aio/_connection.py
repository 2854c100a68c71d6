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
    """Reliable, ordered messages to and from one peer. It comes from `aio.connect` or `Listener.accept`.

    Each message arrives once, whole and in order. `async for message in connection` receives until the peer
    ends its stream. Leaving an `async with` block closes the connection, or aborts it after an exception.

    A `timeout` is in seconds: None waits for ever, and 0 never waits. The tasks of one event loop may share a
    connection. Once it is closed, or in a forked child, sending and receiving raise `ValueError`.
    """

    __slots__ = ("__weakref__", "_receives", "_sends", "_steps", "_sync")

    def __init__(self, sync: _core.Connection) -> None:
        self._sync, self._steps = sync, _core.Stepper(sync)
        self._sends, self._receives = Direction(), Direction()

    async def send(self, buf: "Buffer | Tensor", *, timeout: float | None = None) -> None:
        """Send `buf` as one message.

        `buf` is anything with the buffer protocol, or an array or tensor on the CPU. Only its bytes travel:
        to keep a dtype and a shape, use `send_object`. The call waits while the peer has too much unread, and
        `buf` may be reused once it returns.

        Raises `Timeout` after `timeout` seconds, `BrokenPipe` if the peer has closed, `PeerLost` if it has
        died, and `MessageTooLarge` above `max_message_size`. If it raises or is cancelled, nothing is
        delivered.
        """
        if timeout is not None:
            check_timeout(timeout)
        if not self._steps.try_send(buf):
            await self._sends.run(self._steps.sending(buf), timeout)

    async def send_parts(self, bufs: Iterable["Buffer | Tensor"], *, timeout: float | None = None) -> None:
        """Send the buffers of `bufs` as one message, without joining them first.

        The peer receives their bytes end to end. It waits and raises as `send` does.
        """
        if timeout is not None:
            check_timeout(timeout)
        if operation := self._steps.sending_parts(bufs):
            await self._sends.run(operation, timeout)

    async def send_many(self, bufs: Iterable["Buffer | Tensor"], *, timeout: float | None = None) -> None:
        """Send each buffer of `bufs` as a message of its own, faster than a loop of `send` would.

        `timeout` is for the whole call. It raises as `send` does, and the exception's `sent` attribute is the
        number of messages that went. A `CancelledError` has it too. No other call's message comes between
        those of a list or a tuple.
        """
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
        """Send the buffers of `bufs` as one message that keeps their bounds.

        The peer gets them as a list from `recv_frames`. It waits and raises as `send` does.
        """
        if timeout is not None:
            check_timeout(timeout)
        if operation := self._steps.sending_frames(bufs):
            await self._sends.run(operation, timeout)

    async def send_object(self, obj: object, *, timeout: float | None = None) -> None:
        """Pickle `obj` and send it as one message, which the peer takes with `recv_object`.

        NumPy arrays and torch tensors within it travel beside the pickle, and are not copied into it. It
        waits and raises as `send` does, and also raises whatever pickling does.
        """
        if timeout is not None:
            check_timeout(timeout)
        if operation := self._steps.sending_object(obj):
            await self._sends.run(operation, timeout)

    def isend_frames(self, bufs: Iterable["Buffer | Tensor"]) -> _core.Transfer[None]:
        """Start `send_frames`, and return its `Transfer` at once.

        Do not change the buffers until the transfer is done.
        """
        self._sends.take_over()
        return self._sync.isend_frames(bufs)

    def isend_object(self, obj: object) -> _core.Transfer[None]:
        """Pickle `obj`, start to send it as `send_object` does, and return the `Transfer` at once.

        Do not change the object's arrays and tensors until the transfer is done.
        """
        self._sends.take_over()
        return self._sync.isend_object(obj)

    def isend(self, buf: "Buffer | Tensor") -> _core.Transfer[None]:
        """Start `send`, and return its `Transfer` at once.

        The message moves in the background, whether or not the transfer is awaited. Do not change `buf` until
        the transfer is done.
        """
        self._sends.take_over()
        return self._sync.isend(buf)

    def irecv(self) -> _core.Transfer[bytes]:
        """Start `recv`, and return its `Transfer` at once. Its result is the message, as `bytes`."""
        self._receives.take_over()
        return self._sync.irecv()

    def irecv_into(self, buf: "Buffer | Tensor") -> _core.Transfer[int]:
        """Start `recv_into`, and return its `Transfer` at once.

        The transfer's result is the length of the message. Do not use `buf` until the transfer is done.
        """
        self._receives.take_over()
        return self._sync.irecv_into(buf)

    async def flush(self, *, timeout: float | None = None) -> None:
        """Wait until burstwire in the peer's process holds everything that was sent or started.

        The peer's program may not have read it yet. Raises `Timeout`, `BrokenPipe` or `PeerLost`, whose
        `unconfirmed` attribute is the number of bytes that the peer may lack. With no `timeout`, it gives up
        once the peer has confirmed nothing for `peer_timeout`.
        """
        deadline = deadline_after(timeout)
        self._sends.take_over()
        await current().finish(self._steps.flushing(), deadline)

    async def recv(self, *, timeout: float | None = None) -> bytes:
        """Wait for the next message, and return it as `bytes`.

        Raises `Timeout` after `timeout` seconds. Neither that nor a cancellation loses a message. Once all
        that arrived has been read, it raises `Closed` if the peer has ended its stream, and `PeerLost` if the
        peer has died or aborted.
        """
        if timeout is not None:
            check_timeout(timeout)
        if (message := self._steps.try_recv()) is None:
            received: bytes = await self._receives.run(self._steps.receiving(), timeout)
            return received
        return message

    async def recv_into(self, buf: "Buffer | Tensor", *, timeout: float | None = None) -> int:
        """Receive the next message into the start of `buf`, and return its length in bytes.

        `buf` is a writable, C-contiguous buffer, array or CPU tensor. If the message does not fit, it stays
        queued, and `BufferTooSmall` gives its length as `needed`. Otherwise it waits and raises as `recv`
        does.
        """
        if timeout is not None:
            check_timeout(timeout)
        if (size := self._steps.try_recv_into(buf)) is None:
            return int(await self._receives.run(self._steps.receiving_into(buf), timeout))
        return size

    async def recv_frames(self, *, timeout: float | None = None) -> list[memoryview]:
        """Receive what `send_frames` sent, as a list of writable `memoryview`s that are aligned to 64 bytes.

        A message of another kind raises `ValueError`, and stays queued. Otherwise it waits and raises as
        `recv` does.
        """
        frames: list[memoryview] = await self._recv_frames(False, timeout)
        return frames

    async def recv_object(self, *, timeout: float | None = None) -> Any:
        """Receive what `send_object` sent, and return the unpickled object.

        Unpickling can run any code. So this raises `AuthError` unless the peer has proved the `secret`, or is
        the same user on shared memory. A message of another kind raises `ValueError`. In both cases the
        message stays queued. Otherwise it waits and raises as `recv` does.
        """
        return await self._recv_frames(True, timeout)

    async def _recv_frames(self, is_object: bool, timeout: float | None) -> Any:
        if timeout is not None:
            check_timeout(timeout)
        if ready := self._steps.try_recv_frames(is_object):
            return ready[0]
        return await self._receives.run(self._steps.receiving_frames(is_object), timeout)

    async def recv_many(self, limit: int, *, timeout: float | None = None) -> list[bytes]:
        """Wait for one message, and return a list of it and the short ones that are ready behind it.

        The list has from 1 to `limit` `bytes` objects. It waits and raises as `recv` does. If the connection
        fails after some messages were collected, this call returns them and the next one raises.
        """
        # The list has a place for the first message before that is taken.
        limit, messages = check_limit(limit), [b""]
        messages[0] = await self.recv(timeout=timeout)
        self._steps.recv_ready(messages, limit)
        return messages

    async def next_size(self, *, timeout: float | None = None) -> int:
        """Wait for the next message, and return its length in bytes. The message stays queued.

        It raises as `recv` does. The sender can still withdraw a message longer than `window`, so trust the
        length that the receive returns.
        """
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
        """End sending, and go on receiving.

        The peer reads what was sent or started, and then gets `Closed`. Later sends raise `BrokenPipe`.
        """
        self._sync.shutdown()

    async def close(self, *, timeout: float | None = None) -> None:
        """Close the connection, and wait until the peer's process holds what was sent or started.

        The peer reads that, and then gets `Closed`. If the delivery is not confirmed, this raises as `flush`
        does, and the connection is closed all the same. If this is cancelled, the delivery goes on. Closing
        again does nothing.
        """
        deadline = deadline_after(timeout)
        if operation := self._steps.closing():
            await current().finish(operation, deadline, _CLOSE_RECHECK)

    def close_nowait(self) -> None:
        """Close without waiting. What was sent or started is delivered in the background, and a loss is only
        logged.
        """
        self._sync.close_nowait()

    def at_eof(self) -> bool:
        """Return whether every message has been read and no more can come. It is False during a receive."""
        return self._sync.at_eof()

    def abort(self) -> None:
        """Close at once, and discard what has not left yet. The peer gets `PeerLost`."""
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
        """Return a descriptor that is readable for as long as `recv` would return or raise at once.

        It is for `select`, `poll` and event loops. Do not read or close it.
        """
        return self._sync.fileno()

    @property
    def closed(self) -> bool:
        """Whether this end has been closed or aborted, or was inherited through `fork`."""
        return self._sync.closed

    @property
    def transport(self) -> str:
        """What carries the messages: "shm" (shared memory), "udp", "tcp" or "verbs" (RDMA)."""
        return self._sync.transport

    @property
    def encrypted(self) -> bool:
        """Whether the messages are encrypted. On shared memory they never are."""
        return self._sync.encrypted

    @property
    def mtu(self) -> int | None:
        """The size in bytes of the datagrams in use, or None on shared memory and TCP."""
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
        """The `bytes` that the peer sent in the handshake: a client's `private_data`, or `on_request`'s
        result.
        """
        return self._sync.private_data

    @property
    def limits(self) -> Limits:
        """The parameters in force, as agreed with the peer: a `burstwire.params.Limits`."""
        return self._sync.limits

    def stats(self) -> dict[str, Any]:
        """Return a dict of counters by name, such as "messages_sent" and "bytes_received".

        Its entry "passed_over" says why each better transport was not taken.
        """
        return self._sync.stats()

    def __repr__(self) -> str:
        return repr(self._sync).replace("burstwire.", "burstwire.aio.", 1)
