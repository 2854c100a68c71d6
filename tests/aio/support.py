"""Connections for coroutine tests."""

import asyncio
import contextlib

import burstwire as bw
from burstwire import aio


@contextlib.asynccontextmanager
async def local_pair(transport, **options):
    """Both ends in this loop."""
    async with (
        aio.Endpoint(transport=transport, **options) as one,
        aio.Endpoint(transport=transport, **options) as other,
        other.listen() as listener,
    ):
        ends = await one.connect(listener.address), await listener.accept()
        try:
            yield ends
        finally:
            for end in ends:
                end.abort()


@contextlib.asynccontextmanager
async def remote_pair(far, transport, **options):
    """Our end, and a synchronous one in the process `far`."""
    async with aio.Endpoint(transport=transport, **options) as endpoint, endpoint.listen() as listener:
        theirs = far.run(bw.connect, listener.address, transport=transport, **options)
        ours = await listener.accept()
        try:
            yield ours, theirs
        finally:
            ours.abort()
            theirs.abort()


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def cancelled(task):
    """Cancel it, and say whether that took effect."""
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


@contextlib.asynccontextmanager
async def counting_turns():
    """Gives a list whose one item counts the turns of the loop."""
    count = [0]

    async def tick():
        while True:
            await asyncio.sleep(0)
            count[0] += 1

    task = asyncio.create_task(tick())
    try:
        yield count
    finally:
        await cancelled(task)
