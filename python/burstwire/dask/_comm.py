"""One of Dask's comms on one connection."""

from collections import deque
from contextlib import suppress
from typing import Any

from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.protocol.utils import BIG_BYTES_SHARD_SIZE

from burstwire import Transfer, aio
from burstwire.dask import _frames
from burstwire.errors import Error, MessageTooLarge


class BurstwireComm(Comm):
    """As over TCP, a write only queues its message, and a call that fails or is cancelled closes the comm."""

    def __init__(
        self, conn: aio.Connection, local_address: str, peer_address: str, deserialize: bool
    ) -> None:
        self._conn, self._closed = conn, False
        # Dask reads these two by name.
        self._local_addr, self._peer_addr = local_address, peer_address
        self._sending: deque[Transfer[None]] = deque()
        super().__init__(deserialize=deserialize)

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        return self._conn.transport == "shm" or super().same_host

    @property
    def extra_info(self) -> dict[str, object]:
        return {"transport": self._conn.transport} | ({"encrypted": True} if self._conn.encrypted else {})

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await _frames.receive(self._conn)
        except (Error, _frames.Garbled) as error:
            raise self._failed(error) from error
        except BaseException:
            self.abort()
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            raise self._failed(error) from error

    async def write(self, msg: Any, serializers: Any = None, on_error: str | None = "message") -> int:
        if self._closed:
            raise CommClosedError(f"in {self!r}: the comm is closed")
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options},
            frame_split_size=BIG_BYTES_SHARD_SIZE,
        )
        try:
            messages = _frames.pack(frames)
            self._sending.extend(map(self._conn.isend, messages))
            while self._sending and self._sending[0].done():
                self._sending.popleft().wait()
            return sum(message.nbytes for message in messages)
        except BaseException as error:
            # Dask tries again after a closed comm, which cannot help a message that is too large.
            if isinstance(error, Error) and not isinstance(error, MessageTooLarge):
                raise self._failed(error) from error
            self.abort()
            raise

    def _failed(self, error: Exception) -> CommClosedError:
        self.abort()
        return CommClosedError(f"in {self!r}: {error}")

    async def close(self) -> None:
        self._closed = True
        try:
            with suppress(Error):
                while self._sending:
                    await self._sending.popleft()
        finally:
            self.abort()

    def abort(self) -> None:
        # Dask counts on what TCP does: a closed socket still delivers the reply that was just written.
        self._closed, is_peer_gone = True, self._conn.at_eof()
        self._conn.close_nowait()
        # Nor does TCP speak of a write that came after the peer had closed.
        while self._sending:
            if (transfer := self._sending.popleft()).done() or is_peer_gone:
                transfer.cancel()

    def closed(self) -> bool:
        # Dask's pool asks this of idle comms, so as not to reuse one whose peer has gone.
        if not self._closed and self._conn.at_eof():
            self.abort()
        return self._closed
