"""Living in an event loop: fairness, order, descriptors, threads and names."""

import asyncio
import errno
import gc
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

import burstwire as bw
from burstwire import aio
from burstwire.aio import _reactor
from tests.aio.support import cancelled, counting_turns, local_pair, remote_pair
from tests.support import life, traffic, usage
from tests.support.traffic import KiB, MiB, fingerprint, numbered, payload

on_each_loop = pytest.mark.usefixtures("new_loop")


def test_importing_burstwire_does_not_import_asyncio():
    program = "import sys, burstwire; sys.exit('asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("opener", [aio.listen, aio.connect])
def test_a_plain_with_is_explained(opener):
    with pytest.raises(TypeError, match="needs `async with`"), opener(life.own_address()):
        pass


@pytest.mark.parametrize("name", ["Connection", "Endpoint", "Listener", "Selector"])
def test_the_names_are_those_of_the_synchronous_api(name):
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(getattr(aio, name)) == public(getattr(bw, name))


@on_each_loop
@pytest.mark.parametrize("size", [0, 100 * KiB])
async def test_calls_that_are_always_ready_let_the_loop_turn(transport, size):
    async with local_pair(transport) as (one, other), counting_turns() as turns:
        for call in (lambda: one.send(bytes(size)), other.next_size, other.recv):
            before = turns[0]
            for _ in range(20):
                time.sleep(0.001)
                await call()
            assert turns[0] - before >= 5
            await one.flush()


@on_each_loop
async def test_a_long_send_many_lets_the_loop_turn(transport):
    async with local_pair(transport, window=64 * MiB) as (one, _), counting_turns() as turns:
        await one.send_many([b""] * 1_000_000)
        assert turns[0] >= 3


@on_each_loop
async def test_most_ready_calls_do_not_suspend():
    async with local_pair("shm") as (one, other), counting_turns() as turns:
        for _ in range(10_000):
            await one.send(b"x")
            await other.recv()
        assert turns[0] < 2000


@on_each_loop
async def test_a_large_copy_lets_the_loop_turn(far, transport):
    size = 64 * MiB
    async with remote_pair(far, transport) as (near, theirs), counting_turns() as turns:
        echoing = far.start(lambda: theirs.send(theirs.recv()))
        data = payload(size)
        await near.send(data)
        while_sending = turns[0]
        await near.next_size()
        before = turns[0]
        assert fingerprint(await near.recv()) == fingerprint(data)
        assert min(while_sending, turns[0] - before) >= 10
        echoing.result()


@on_each_loop
async def test_a_flooded_connection_does_not_starve_timers_or_its_neighbour(far, transport, monkeypatch):
    monkeypatch.setattr(_reactor, "_SWEEP", 1000)

    async def drain():
        async for _ in flooded:
            pass

    def flood():
        with pytest.raises(bw.PeerLost):  # noqa: PT012
            while True:
                source.send_many([b"x"] * 1000)

    async with (
        remote_pair(far, transport) as (flooded, source),
        remote_pair(far, transport) as (near, theirs),
    ):
        flooding, echoing = far.start(flood), far.start(traffic.echo, theirs)
        draining = asyncio.create_task(drain())
        # The peer's thread may start late. With no sweep, only a real wake-up ends this wait.
        async with asyncio.timeout(20):
            while not flooded.stats()["messages_received"]:
                await asyncio.sleep(0.001)
        for number in range(20):
            await asyncio.sleep(0.001)
            await near.send(numbered(number))
            assert await near.recv() == numbered(number)
        assert await cancelled(draining)
        assert flooded.stats()["messages_received"] > 0
        flooded.abort()
        near.shutdown()
        assert (flooding.result(), echoing.result()) == (None, 20)


@on_each_loop
async def test_tasks_take_their_turns_in_order(transport):
    messages = [payload(size, seed) for seed, size in enumerate([MiB, 1, 200 * KiB, 0, MiB, 64] * 5)]
    async with local_pair(transport, window=64 * KiB) as (one, other):
        results = await asyncio.gather(*(other.recv() for _ in messages), *map(one.send, messages))
    assert list(map(fingerprint, results[: len(messages)])) == list(map(fingerprint, messages))


@on_each_loop
async def test_no_wake_up_is_lost_between_polling_and_sleeping(far, transport, monkeypatch):
    def echo_slowly():
        for number, message in enumerate(theirs):
            until = time.perf_counter() + number % 300 * 1e-6
            while time.perf_counter() < until:
                pass
            theirs.send(message)

    monkeypatch.setattr(_reactor, "_SWEEP", 1000)
    async with remote_pair(far, transport) as (near, theirs):
        echoing = far.start(echo_slowly)
        for number in range(1500):
            await near.send(numbered(number))
            assert await asyncio.wait_for(near.recv(), 20) == numbered(number)
        near.shutdown()
        echoing.result()


@on_each_loop
async def test_a_sweep_ends_no_wait(monkeypatch):
    monkeypatch.setattr(_reactor, "_SWEEP", 0.001)
    async with local_pair("shm", window=64 * KiB, read_ahead=0) as (one, other):
        waits = [asyncio.create_task(call) for call in (one.recv(), one.send(bytes(MiB)))]
        assert not (await asyncio.wait(waits, timeout=0.05))[0]
        await other.send(await other.recv())
        assert await asyncio.gather(*waits) == [bytes(MiB), None]


@on_each_loop
async def test_waiting_connections_cost_no_descriptor_no_thread_and_no_cpu(transport):
    async def echo(conn):
        async with conn:
            async for message in conn:
                await conn.send(message)

    async def join():
        clients.append(await ours.connect(listener.address))
        group.create_task(echo(await listener.accept()))

    clients = []
    async with (
        aio.Endpoint(transport=transport) as ours,
        aio.listen("127.0.0.1:0", transport=transport) as listener,
        asyncio.TaskGroup() as group,
    ):
        await join()
        before = life.held()
        for _ in range(200):
            await join()
        await asyncio.sleep(0.05)
        assert life.held()[0] <= before[0]
        assert life.held()[1] <= before[1]
        cpu = time.process_time()
        await asyncio.sleep(0.3)
        assert time.process_time() - cpu < 0.015
        for number, client in enumerate(clients):
            await client.send(numbered(number))
        assert [await client.recv() for client in clients] == [numbered(number) for number in range(201)]
        await asyncio.gather(*(client.close() for client in clients))


def test_objects_outlive_a_loop_and_a_closed_loop_keeps_no_descriptor(new_loop, transport):
    def run(coroutine):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(coroutine)

    async def exchange():
        reading = asyncio.create_task(server.recv())
        await asyncio.sleep(0.002)
        await client.send(b"hello")
        return await reading

    endpoint = aio.Endpoint(transport=transport)
    listener = run(endpoint.listen())
    client, server = run(endpoint.connect(listener.address)), run(listener.accept())
    gc.collect()
    before = usage.descriptors()
    assert [run(exchange()) for _ in range(5)] == [b"hello"] * 5
    gc.collect()
    assert usage.descriptors() <= before
    run(endpoint.close())


def test_after_fork_inherited_objects_raise_and_a_new_loop_works(far):
    async def child(inherited, address):
        with pytest.raises(bw.Error, match="fork"):
            await inherited.send(b"from the child")
        async with aio.connect(address) as conn:
            await conn.send(b"new")

    def fork(inherited, address):
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            asyncio.run(child(inherited, address))
            os._exit(0)
        finally:
            os._exit(1)

    async def parent():
        async with aio.listen("127.0.0.1:0") as listener, aio.connect(listener.address) as client:
            server = await listener.accept()
            reading = asyncio.create_task(server.recv())
            status = await asyncio.to_thread(fork, client, listener.address)
            await client.send(b"old")
            return status, await reading, await (await listener.accept(timeout=10)).recv()

    assert far.run(lambda: asyncio.run(parent())) == (0, b"old", b"new")


@on_each_loop
async def test_async_for_accepts_until_the_listener_closes():
    async def greet():
        async for conn in listener:
            async with conn:
                await conn.send(b"hello")

    async with aio.listen("127.0.0.1:0") as listener:
        serving = asyncio.create_task(greet())
        for _ in range(3):
            async with aio.connect(listener.address) as conn:
                assert [message async for message in conn] == [b"hello"]
    await serving


@on_each_loop
async def test_bad_arguments_are_refused_even_when_the_call_is_ready():
    async def on_request(request):
        pass

    with pytest.raises(bw.ConfigError, match="plain function"):
        await aio.listen("127.0.0.1:0", on_request=on_request)
    async with local_pair("shm") as (one, other):
        await other.send(b"kept")
        for call in (one.send(b"", timeout=-1), one.recv(timeout=float("nan")), one.recv_many(0)):
            with pytest.raises(bw.ConfigError):
                await call
        with pytest.raises(TypeError, match="float"):
            await one.recv_many(2.0)
        with bw.Selector() as selector, pytest.raises(TypeError, match=r"use aio\.Selector"):
            selector.register(one)
        assert await one.recv() == b"kept"


@pytest.fixture
def resolver(monkeypatch):
    """Answers any name with loopback, each time that it is released."""
    gate = threading.Semaphore(0)

    def getaddrinfo(host, port, **options):
        assert gate.acquire(timeout=20)
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.0.1", port))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return gate


@on_each_loop
async def test_names_are_looked_up_off_the_loop(resolver):
    async def resolved(awaitable):
        asyncio.get_running_loop().call_later(0.01, resolver.release)
        return await awaitable

    endpoint = aio.Endpoint("name.invalid:0")
    with pytest.raises(bw.Error, match="await"):
        endpoint.stats()
    async with await resolved(endpoint), await resolved(aio.listen("name.invalid:0/7")) as listener:
        named = listener.address.replace("127.0.0.1", "name.invalid")
        assert named.endswith("/7")
        for connect in (aio.connect, endpoint.connect):
            async with await resolved(connect(named)) as client, listener.accept() as server:
                await client.send(b"found")
                assert await server.recv() == b"found"
        with pytest.raises(OSError, match="in use") as caught:
            await resolved(aio.listen(endpoint.address.replace("127.0.0.1", "name.invalid")))
        assert caught.value.errno == errno.EADDRINUSE
        with pytest.raises(bw.Timeout, match="looking up"):
            await aio.connect(named, timeout=0.01)
        resolver.release()
