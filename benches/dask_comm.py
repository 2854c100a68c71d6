"""Dask over burstwire:// beside tcp://: python -m benches.dask_comm"""

import asyncio
import functools
import statistics
import sys
import time

from benches import duel
from benches.compare import links
from benches.duel import Row
from tests.support import dask_cluster

PORT, ARRAY_BYTES, TABLE_ROWS = 7000, 64 << 20, 4_000_000
ROUND_TRIP, ARRAY = Row("round trip", "µs", True), Row("64 MiB array", "GB/s", False)
#: The first arrays land in memory that the machine may never have touched, which costs ten times as much.
WARM_UP = 5
SHUFFLE = Row("dataframe", "s", True)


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


def measure_comm(seconds, protocol, places):
    address = f"{protocol}://{places[1].ipv4}:{PORT}"
    with duel.processes(places) as (leader, follower):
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
        for key in "acde":
            started = time.perf_counter()
            wait(shuffled := table.shuffle(key, shuffle_method="p2p").persist())
            times.append(time.perf_counter() - started)
            assert shuffled.b.sum().compute() == expected
        # The first pays for the imports.
        return statistics.median(times[1:])


def measure_shuffle(protocol, places):
    with (
        dask_cluster.cluster(protocol, places, duel.ENVIRONMENT) as address,
        duel.processes(places[:1]) as (user,),
    ):
        return {SHUFFLE: user.run(shuffle, address)}


def main():
    contest = duel.Duel(__doc__, "tcp")
    # Dask's own HTTP servers listen on every interface.
    if obstacle := links.no_namespaces():
        sys.exit(f"this benchmark {obstacle}")
    measure = functools.partial(measure_comm, contest.options.seconds)
    for link, target in {"host": 1.5, "veth": 1}.items():
        contest.run(f"{link}, comm", link, measure, {ROUND_TRIP: target, ARRAY: target})
        contest.run(f"{link}, shuffle", link, measure_shuffle, {SHUFFLE: 1 if link == "veth" else None})
    contest.show()


if __name__ == "__main__":
    main()
