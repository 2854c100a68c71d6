"""Dask over burstwire:// beside tcp://."""

import asyncio
import functools
import statistics
import time

from benches import duel
from benches.compare import launch
from benches.compare.libraries import OURS, TCP
from benches.compare.rows import PLACES
from benches.results import Work
from tests.support import dask_cluster

PORT, ARRAY_BYTES, TABLE_ROWS = 7000, 64 << 20, 2_000_000
ROUND_TRIP, ARRAY = Work("round trip", "µs", True), Work("64 MiB array", "GB/s")
#: The first arrays land in memory that the machine may never have touched, which costs ten times as much.
WARM_UP = 5
SHUFFLE = Work("dataframe shuffle", "s", True)


async def follow(address):
    from distributed.comm import listen

    accepted = asyncio.Queue()
    async with listen(address, accepted.put):
        comm = await accepted.get()
        while (message := await comm.read())["op"] != "stop":
            # One value from each page, so that checking does not outweigh moving.
            await comm.write(
                {"op": "ok", "sum": int(message["data"][::512].sum())} if "data" in message else message
            )
        await comm.close()


async def lead(address, seconds):
    import numpy as np
    from distributed.comm import connect
    from distributed.protocol import to_serialize

    async def median_time(request, reply, seconds):
        times, end = [], time.perf_counter() + seconds
        while (started := time.perf_counter()) < end or len(times) < 2 * WARM_UP:
            await comm.write(request)
            assert await comm.read() == reply
            times.append(time.perf_counter() - started)
        return statistics.median(times[WARM_UP:])

    comm, array = await connect(address, timeout=60), np.arange(ARRAY_BYTES // 8)
    round_trip = await median_time({"op": "ping"}, {"op": "ping"}, seconds)
    reply = {"op": "ok", "sum": int(array[::512].sum())}
    transfer = await median_time({"op": "take", "data": to_serialize(array)}, reply, 2 * seconds)
    await comm.write({"op": "stop"})
    await comm.close()
    return [round_trip * 1e6, ARRAY_BYTES / transfer / 1e9]


def measure_comm(seconds, library, places):
    address = f"{TCP if library == TCP else OURS}://{places[1].ipv4}:{PORT}"
    with duel.processes(places, library) as (leader, follower):
        following = follower.start_in_main(lambda: asyncio.run(follow(address)))
        values = leader.run(lambda: asyncio.run(lead(address, seconds)))
        following.result()
    return dict(zip((ROUND_TRIP, ARRAY), values, strict=True))


def shuffle(address):
    import dask.array as da
    import dask.dataframe as dd
    from distributed import Client, wait

    with Client(address, timeout=100) as client:
        client.wait_for_workers(2, timeout=100)
        values = da.random.default_rng(0).integers(
            1 << 20, size=(TABLE_ROWS, 8), chunks=(TABLE_ROWS // 16, 8)
        )
        table = dd.from_dask_array(values, columns=list("abcdefgh")).persist()
        expected, times = table.b.sum().compute(), []
        for key in "acd":
            started = time.perf_counter()
            wait(shuffled := table.shuffle(key, shuffle_method="p2p").persist())
            times.append(time.perf_counter() - started)
            assert shuffled.b.sum().compute() == expected
        # The first pays for the imports.
        return statistics.median(times[1:])


def measure_shuffle(protocol, places):
    with (
        dask_cluster.cluster(protocol, places, launch.environment()) as address,
        duel.processes(places[:1]) as (user,),
    ):
        return {SHUFFLE: user.run(shuffle, address)}


def run(contest):
    # Dask's own HTTP servers listen on every interface, so even one host needs what a veth pair needs.
    if not contest.has_link("veth"):
        return
    measure = functools.partial(measure_comm, contest.seconds)
    for link, title in PLACES.items():
        contest.run("dask", link, (OURS, TCP), measure, (ROUND_TRIP, ARRAY), title, asleep=[ROUND_TRIP])
        contest.run("dask", link, (OURS, TCP), measure_shuffle, [SHUFFLE], title)
