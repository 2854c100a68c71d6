"""Dask's comms between a release and the current build."""

import asyncio

import numpy as np
import pytest
from distributed.comm import connect, listen
from distributed.protocol import to_serialize

ADDRESS = "burstwire://127.0.0.1:7000"


def arrays():
    # The last one is long enough for Dask to cut it into shards.
    return [np.arange(5), np.empty(0), np.arange(9_000_000)]


async def exchange(comm):
    await comm.write([b"inline", *map(to_serialize, arrays())])
    text, *received = await comm.read()
    assert text == b"inline"
    assert all(np.array_equal(*pair) for pair in zip(received, arrays(), strict=True))
    await comm.close()


async def serve():
    accepted = asyncio.Queue()
    async with listen(ADDRESS, accepted.put):
        await exchange(await accepted.get())


async def dial():
    await exchange(await connect(ADDRESS))


@pytest.mark.parametrize("roles", [(serve, dial), (dial, serve)], ids=["release listens", "current listens"])
def test_arrays_cross_both_ways(spawn, isolated, release_env, roles):
    processes = spawn(isolated.command(), env=release_env), spawn(isolated.command())
    jobs = [
        each.start(lambda role: asyncio.run(role()), role)
        for each, role in zip(processes, roles, strict=True)
    ]
    for job in jobs:
        job.result()
