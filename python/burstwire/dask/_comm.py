"""One of Dask's comms on one connection."""

import sys
from collections import deque
from contextlib import suppress
from typing import Any

from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames

from burstwire import Transfer, aio
from burstwire.dask import _first_release
from burstwire.errors import Error, MessageTooLarge

#: The private data of an end that sends each of Dask's messages as one message of frames.
SENDS_FRAMES = b"dask frames"


class BurstwireComm(Comm):
    """As over TCP, a write only queues its message, and a call that fails or is cancelled closes the comm."""

    def __init__(
        self, conn: aio.Connection, local_address: str, peer_address: str, deserialize: bool
    ) -> None:
        self._conn, self._closed = conn, False
        self._has_frames = conn.private_data == SENDS_FRAMES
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
            frames = await (
                self._conn.recv_frames() if self._has_frames else _first_release.receive(self._conn)
            )
        except (Error, _first_release.Garbled) as error:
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
            # Dask would join the shards of an array by a copy.
            frame_split_size=sys.maxsize,
        )
        try:
            if self._has_frames:
                self._sending.append(self._conn.isend_frames(frames))
            else:
                self._sending.extend(map(self._conn.isend, _first_release.pack(frames)))
            while self._sending and self._sending[0].done():
                self._sending.popleft().wait()
            return sum(memoryview(frame).nbytes for frame in frames)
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
        # Nor does TCP speak of a write that came after the peer had closed.
        self._conn._sync._close_quietly()
        while self._sending:
            if (transfer := self._sending.popleft()).done() or is_peer_gone:
                transfer.cancel()

    def closed(self) -> bool:
        # Dask's pool asks this of idle comms, so as not to reuse one whose peer has gone.
        if not self._closed and self._conn.at_eof():
            self.abort()
        return self._closed
