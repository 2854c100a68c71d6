"""How release 0.1.0 sends Dask's frames. It has no `send_frames`, so only comms with such a peer use this.

The first message is the number of frames, a length and a place for each, and then the short frames of
`bytes`. Every other buffer follows in a message of its own.
"""

import struct
from collections.abc import Sequence

from distributed.protocol.utils import host_array

from burstwire import aio

Frame = bytes | bytearray | memoryview

_LONGEST_INLINE = 32 << 10

#: A frame lies in the first message, starts a further one, or continues the one before.
_INLINE, _STARTS, _CONTINUES = range(3)


class Garbled(ValueError):
    """The messages are not those of `pack`."""


def pack(frames: Sequence[Frame]) -> list[memoryview]:
    """The messages to send. All but the first share the frames' memory."""
    table = [len(frames)]
    inline: list[memoryview] = []
    further: list[memoryview] = []
    for frame in frames:
        view = memoryview(frame)
        is_inline = view.nbytes == 0 or (view.nbytes <= _LONGEST_INLINE and type(view.obj) is bytes)
        (inline if is_inline else further).append(view)
        table.append(view.nbytes << 2 | (_INLINE if is_inline else _STARTS))
    return [memoryview(b"".join([struct.pack(f"<{len(table)}Q", *table), *inline])), *further]


async def receive(conn: aio.Connection) -> list[memoryview]:
    first = memoryview(await conn.recv())
    try:
        table = struct.unpack_from(f"<{int.from_bytes(first[:8], 'little')}Q", first, 8)
    except struct.error:
        raise Garbled("a message has no table of frames") from None
    frames, inline_at = [], 8 + 8 * len(table)
    further = first[:0]
    for entry in table:
        size, place = entry >> 2, entry & 3
        if place == _INLINE:
            frame, inline_at = first[inline_at : inline_at + size], inline_at + size
        else:
            if place == _STARTS:
                further = host_array(await conn.next_size())
                further = further[: await conn.recv_into(further)]
            frame, further = further[:size], further[size:]
        if len(frame) != size:
            raise Garbled(f"a frame of {size} bytes has only {len(frame)}")
        frames.append(frame)
    return frames
