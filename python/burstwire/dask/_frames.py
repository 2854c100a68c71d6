"""Dask's frames as burstwire messages.

The first message is the number of frames, a length and a place for each, and then the short frames of
`bytes`. Every other buffer follows in a message of its own, straight from the sender's memory into a fresh
array. So an array is aligned, its shards lie side by side, and freeing it depends on no other.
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
    """The messages are not those of `send`."""


async def send(conn: aio.Connection, frames: Sequence[Frame]) -> int:
    """Returns the number of bytes."""
    table, inline, total = [len(frames)], [], 0
    further: list[list[Frame]] = []
    previous: object = None
    for frame in frames:
        view = memoryview(frame)
        owner, size = view.obj, view.nbytes
        if owner is previous:
            place = _CONTINUES
            further[-1].append(frame)
        elif size == 0 or (size <= _LONGEST_INLINE and type(owner) is bytes):
            place, previous = _INLINE, None
            inline.append(frame)
        else:
            place, previous = _STARTS, owner
            further.append([frame])
        table.append(size << 2 | place)
        total += size
    await conn.send_parts([struct.pack(f"<{len(table)}Q", *table), *inline])
    for parts in further:
        await conn.send_parts(parts)
    return total + 8 * len(table)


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
