"""A cancelled send delivers nothing, and a cancelled receive loses nothing."""

import asyncio
import random
import time

import pytest

import burstwire as bw
from burstwire import aio
from tests.aio.support import cancelled, local_pair, remote_pair, turns
from tests.support.traffic import KiB, MiB, fingerprint, numbered, payload

pytestmark = pytest.mark.usefixtures("new_loop")

COUNT = 100_000
WINDOW = 64 * KiB


def message(number):
    """Mostly short, with one in a thousand that needs many steps."""
    return numbered(number, MiB if number % 1000 == 999 else 8 + number % 200)


async def interfere(draw, task):
    """Cancels `task` at every kind of moment: unstarted, waiting, woken but not yet run, half-way."""
    await turns(draw.choice([0, 1, 1, 2, 3, 5]))
    return await cancelled(task)


async def test_receives_cancelled_at_random_lose_nothing(far, transport):
    def write(conn):
        for number in range(COUNT):
            conn.send(message(number))
            if number % 100 == 0:
                time.sleep(0.0002)

    async def read():
        nonlocal started, received
        started += 1
        while received < COUNT:
            match draw.randrange(4):
                case 0:
                    batch = await near.recv_many(5)
                case 1:
                    batch = [memoryview(buffer)[: await near.recv_into(buffer)]]
                case 2:
                    batch = [await anext(near)]
                case _:
                    batch = [await near.recv()]
            for got in batch:
                assert fingerprint(got) == fingerprint(message(received)), f"message {received}"
                received += 1

    draw, buffer, started, received = random.Random(1), bytearray(MiB), 0, 0
    async with remote_pair(far, transport, window=WINDOW) as (near, theirs):
        writing = far.start(write, theirs)
        while await interfere(draw, task := asyncio.create_task(read())):
            buffer[:16] = bytes(16)
        task.result()
        writing.result()
        theirs.shutdown()
        assert [extra async for extra in near] == []
    assert started > 100


async def test_sends_cancelled_at_random_deliver_nothing(far, transport):
    def read(conn):
        numbers = []
        for got in conn:
            numbers.append(int.from_bytes(got[:8], "little"))
            assert got == message(numbers[-1])
            if len(numbers) % 200 == 0:
                time.sleep(0.0005)
        return numbers

    async def write():
        for number in numbers:
            await (near.send(message(number)) if number % 2 else near.send_parts([b"", message(number)]))
            sent.append(number)

    draw, numbers, sent = random.Random(2), iter(range(COUNT)), []
    async with remote_pair(far, transport, window=WINDOW) as (near, theirs):
        reading = far.start(read, theirs)
        while await interfere(draw, task := asyncio.create_task(write())):
            pass
        task.result()
        near.shutdown()
        assert reading.result() == sent
    assert 100 < COUNT - len(sent) < COUNT - 100


async def test_a_call_does_nothing_until_it_is_awaited(transport):
    async with local_pair(transport) as (one, other):
        assert await cancelled(asyncio.create_task(one.send(b"never")))
        await one.send(b"kept")
        await one.flush()
        assert await cancelled(asyncio.create_task(other.recv()))
        assert await other.recv() == b"kept"


async def test_a_receive_cancelled_half_way_lets_go_of_its_buffer(transport):
    data = payload(16 * MiB)
    async with local_pair(transport, window=WINDOW) as (one, other):
        buffer = bytearray(len(data))
        writing, reading = asyncio.create_task(one.send(data)), asyncio.create_task(other.recv_into(buffer))
        while buffer[:64] != data[:64]:
            await asyncio.sleep(0)
        with pytest.raises(BufferError):
            buffer.clear()
        assert await cancelled(reading)
        buffer.clear()
        assert fingerprint(await other.recv()) == fingerprint(data)
        await writing


async def test_a_send_cancelled_half_way_is_withdrawn(transport):
    async with local_pair(transport, window=WINDOW, read_ahead=0) as (one, other):
        buffer = bytearray(16 * MiB)
        writing = asyncio.create_task(one.send(buffer))
        assert await other.next_size() == len(buffer)
        reading = asyncio.create_task(other.recv())
        await turns(3)
        assert await cancelled(writing)
        buffer.clear()
        await one.send(b"second")
        assert await reading == b"second"


async def test_a_cancelled_send_many_says_how_many_went(transport):
    async with local_pair(transport, window=WINDOW) as (one, other):
        messages = [numbered(number, 1000) for number in range(1000)]
        with pytest.raises(TimeoutError) as caught:
            async with asyncio.timeout(0.05):
                await one.send_many(messages)
        one.shutdown()
        sent = caught.value.__cause__.sent
        assert 0 < sent < 1000
        assert [got async for got in other] == messages[:sent]


async def test_tasks_cancelled_in_the_queue_pass_their_turn_on(transport):
    async with local_pair(transport) as (one, other):
        tasks = [asyncio.create_task(other.recv()) for _ in range(4)]
        await turns(2)
        assert await cancelled(tasks[2])
        # The second is cancelled just as the first hands it the turn.
        tasks[0].cancel()
        await asyncio.sleep(0)
        assert await cancelled(tasks[1])
        await one.send(b"last")
        assert await tasks[3] == b"last"


async def test_cancelled_accepts_lose_no_connection():
    draw, accepted = random.Random(3), []
    async with aio.Endpoint() as endpoint, endpoint.listen() as listener:
        dialling = asyncio.gather(
            *(endpoint.connect(listener.address, private_data=b"%d" % n) for n in range(30))
        )
        while len(accepted) < 30:
            if not await interfere(draw, task := asyncio.create_task(listener.accept())):
                accepted.append(task.result())
        await dialling
        assert sorted(int(conn.private_data) for conn in accepted) == list(range(30))


async def test_a_cancelled_connect_leaves_no_connection():
    async with aio.Endpoint() as ours, aio.listen("127.0.0.1:0") as listener:
        task = asyncio.create_task(ours.connect(listener.address))
        await turns(2)
        # The handshake completes while the task cannot run.
        while not (task.done() or ours.stats()["connections"]):
            time.sleep(0.001)
        if not await cancelled(task):
            task.result().abort()
        with pytest.raises(bw.PeerLost):
            await (await listener.accept()).recv()
        assert ours.stats()["connections"] == 0


async def test_a_cancelled_close_still_delivers(far):
    async with remote_pair(far, "udp") as (near, theirs):
        far.stop()
        try:
            await near.send(b"late")
            closing = asyncio.create_task(near.close())
            await turns(3)
            assert await cancelled(closing)
        finally:
            far.resume()
        assert far.run(list, theirs) == [b"late"]
