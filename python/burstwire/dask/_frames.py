"""Dask's frames as burstwire messages.

The first message is the number of frames, a length and a place for each, and then the short frames of
`bytes`. Every other buffer follows in a message of its own, straight from the sender's memory into a fresh
array. So an array is aligned, its shards lie side by side, and freeing it depends on no other.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from distributed.protocol.utils import host_array, merge_memoryviews

from burstwire import aio

Frame = bytes | bytearray | memoryview

_LONGEST_INLINE = 32 << 10

#: A frame lies in the first message, starts a further one, or continues the one before.
_INLINE, _STARTS, _CONTINUES = range(3)


class Garbled(ValueError):
    """The messages are not those of `pack`."""


def pack(frames: Sequence[Frame]) -> list[memoryview]:
    """The messages to send. All but the first share the frames' memory."""
    table, inline, further = [len(frames)], [], []
    for _, run in groupby([memoryview(frame) for frame in frames], key=lambda view: id(view.obj)):
        shards = list(run)
        whole = _merged(shards)
        for index, shard in enumerate(shards):
            if whole is not None:
                place = _CONTINUES if index else _STARTS
            elif shard.nbytes == 0 or (shard.nbytes <= _LONGEST_INLINE and type(shard.obj) is bytes):
                place = _INLINE
                inline.append(shard)
            else:
                place = _STARTS
            if place == _STARTS:
                further.append(shard if whole is None else whole)
            table.append(shard.nbytes << 2 | place)
    return [memoryview(b"".join([struct.pack(f"<{len(table)}Q", *table), *inline])), *further]


def _merged(shards: list[memoryview]) -> memoryview | None:
    """One view of several that lie side by side."""
    if len(shards) > 1:
        with suppress(TypeError, ValueError):
            return merge_memoryviews(shards)
    return None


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
