"""burstwire.aio beside asyncio's streams, with 64-byte messages."""

import asyncio
import functools
import itertools
import statistics
import time

import uvloop

from benches import duel
from benches.compare.libraries import OURS
from benches.compare.rows import PLACES
from benches.results import Work
from burstwire import aio

STREAMS, PORT, SIZE, BATCH = "streams", 7000, 64, 5000
LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
LATENCY, RATE = Work("latency", "µs", True), Work("rate", "M/s")
PING, DATA, LAST, STOP = (letter * SIZE for letter in (b"p", b"d", b"l", b"s"))


class Stream:
    """Messages on a stream, each behind its length."""

    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer

    async def send(self, message):
        self._writer.write(len(message).to_bytes(4) + message)
        await self._writer.drain()

    async def recv(self):
        return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))

    async def close(self):
        self._writer.close()
        await self._writer.wait_closed()


async def follow(library, host):
    if library != STREAMS:
        async with aio.listen(f"{host}:{PORT}") as listener:
            conn = await listener.accept()
    else:
        accepted = asyncio.Queue()
        server = await asyncio.start_server(lambda *ends: accepted.put_nowait(Stream(*ends)), host, PORT)
        conn = await accepted.get()
        server.close()
    count = 0
    while (message := await conn.recv()) != STOP:
        if message == DATA:
            count += 1
        elif message == PING:
            await conn.send(message)
        else:
            assert message == LAST
            await conn.send(count.to_bytes(8))
            count = 0
    await conn.close()


async def dial(library, host):
    async with asyncio.timeout(60):
        while True:
            try:
                if library != STREAMS:
                    return await aio.connect(f"{host}:{PORT}")
                return Stream(*await asyncio.open_connection(host, PORT))
            except ConnectionError:
                await asyncio.sleep(0.02)


async def round_trips(conn, seconds):
    stamps = [time.perf_counter()]
    while stamps[-1] - stamps[0] < seconds:
        await conn.send(PING)
        assert await conn.recv() == PING
        stamps.append(time.perf_counter())
    return [later - earlier for earlier, later in itertools.pairwise(stamps)]


async def lead(library, host, seconds):
    conn = await dial(library, host)
    await round_trips(conn, seconds / 5)
    times = await round_trips(conn, seconds)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for _ in range(BATCH):
            await conn.send(DATA)
        count += BATCH
    await conn.send(LAST)
    assert int.from_bytes(await conn.recv()) == count
    rate = count / (time.perf_counter() - started)
    await conn.send(STOP)
    await conn.close()
    return [statistics.median(times) / 2 * 1e6, rate / 1e6]


def on_loop(loop, function, *args):
    with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        return runner.run(function(*args))


def measure(loop, seconds, library, places):
    with duel.processes(places, library) as (leader, follower):
        following = follower.start_in_main(on_loop, loop, follow, library, places[1].ipv4)
        values = leader.run(on_loop, loop, lead, library, places[1].ipv4, seconds)
        following.result()
    return dict(zip((LATENCY, RATE), values, strict=True))


def run(contest):
    for (link, title), loop in itertools.product(PLACES.items(), LOOPS):
        timed, title = functools.partial(measure, loop, contest.seconds), title.format(f"{loop}, {{}}")
        contest.run("asyncio", link, (OURS, STREAMS), timed, (LATENCY, RATE), title, asleep=[LATENCY])
