"""The rules that Dask has for a comm backend. Each test's thread is in a namespace with only loopback."""

import asyncio
import contextlib
import errno
import tracemalloc

import dask.config
import numpy as np
import pytest
from distributed import Scheduler, Worker
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.addressing import get_address_host_port, get_local_address_for, resolve_address
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import to_serialize

import burstwire as bw
from burstwire import aio
from burstwire.dask._comm import SENDS_FRAMES, BurstwireComm
from tests.aio.support import cancelled, turns
from tests.support.traffic import MiB

pytestmark = pytest.mark.usefixtures("new_loop", "inside")

HERE = "burstwire://127.0.0.1:0"


@pytest.fixture
def new_loop():
    return asyncio.new_event_loop


@pytest.fixture
def inside(isolated):
    with isolated.entered():
        yield


def configured(**options):
    return dask.config.set({"distributed.comm.burstwire": options})


@contextlib.asynccontextmanager
async def comms(**options):
    accepted = asyncio.Queue()
    with configured(**options):
        # The listener stops first, which must leave the comms alive.
        async with listen(HERE, accepted.put, unknown_keyword=1) as listener:
            ends = await connect(listener.contact_address, unknown_keyword=1), await accepted.get()
    try:
        yield ends
    finally:
        for end in ends:
            end.abort()


async def cross(one, other, message):
    return (await asyncio.gather(other.read(), one.write(message)))[0]


def allocation(array):
    """What an array keeps alive."""
    while (owner := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = owner
    return array


async def test_messages_cross_both_ways(transport):
    async with comms(transport=transport) as (client, server):
        assert await client.write({"op": "ping", "data": bytes(1000)}) > 1000
        assert await server.read() == {"op": "ping", "data": bytes(1000)}
        for data in (b"", b"short", bytes(MiB), bytearray(b"mutable"), [bytes(MiB)] * 2):
            assert await cross(server, client, {"x": to_serialize(data)}) == {"x": data}
        assert client.extra_info == server.extra_info == {"transport": transport}
        assert client.peer_address == server.local_address
        assert client.local_address == server.peer_address
        assert client.same_host
        assert server.same_host


async def test_arrays_arrive_aligned_writable_and_each_in_its_own_memory(transport):
    arrays = [
        np.arange(5),
        np.arange(1e6),
        np.empty(0),
        np.arange(12).reshape(3, 4).T,
        np.arange(9).astype("M8[s]"),
    ]
    async with comms(transport=transport) as (client, server):
        received = await cross(client, server, [b"odd", *map(to_serialize, arrays)])
    for got, sent in zip(received[1:], arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.aligned
        assert got.flags.writeable
        assert memoryview(allocation(got)).nbytes == sent.nbytes or not sent.size


async def test_an_array_that_dask_would_cut_into_shards_is_never_copied():
    array = np.arange(80 * MiB // 8)
    async with comms() as (client, server):
        await cross(client, server, to_serialize(array[:10]))
        tracemalloc.start()
        try:
            received = await cross(client, server, to_serialize(array))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert np.array_equal(received, array)
    # The library's own memory is not traced.
    assert peak < 4 * MiB


async def test_a_write_does_not_wait_for_the_reader(transport):
    messages = [[np.full(MiB, 3 * n + k) for k in range(3)] for n in range(2)] + [[np.arange(1000)]] * 1000
    async with comms(transport=transport) as (client, server), asyncio.timeout(60):
        for message in messages:
            await client.write([to_serialize(array) for array in message])
        client.abort()
        for message in messages:
            assert np.array_equal(await server.read(), message)


async def test_an_array_that_is_too_large_fails_its_own_write_behind_others():
    async with comms(window="64K", max_message_size="1025K") as (client, server):
        for _ in range(3):
            await client.write(to_serialize(np.zeros(MiB, "u1")))
        with pytest.raises(bw.MessageTooLarge):
            await client.write(to_serialize(np.zeros(MiB + 1024, "u1")))
        for _ in range(3):
            assert len(await server.read()) == MiB
        with pytest.raises(CommClosedError):
            await server.read()


async def test_concurrent_writes_do_not_mix_and_close_waits_for_them():
    arrays = [np.full(MiB, number) for number in range(3)]
    async with comms() as (client, server):
        client.allow_offload = False
        writes = [client.write([to_serialize(array), to_serialize(-array)]) for array in arrays]
        writing = asyncio.gather(*writes, client.close())
        for array in arrays:
            assert np.array_equal(await server.read(), [array, -array])
        await writing


@pytest.mark.parametrize("ending", ["close", "abort"])
async def test_the_last_message_arrives_and_an_idle_comm_notices_the_end(transport, ending):
    async with comms(transport=transport) as (client, server):
        await server.write("bye")
        await server.close() if ending == "close" else server.abort()
        assert server.closed()
        assert not client.closed()
        assert await client.read() == "bye"
        async with asyncio.timeout(20):
            while not client.closed():
                await asyncio.sleep(0.001)
        for comm in (client, server):
            for call in (comm.read(), comm.write("more")):
                with pytest.raises(CommClosedError):
                    await call


async def test_a_cancelled_read_closes_the_comm_and_releases_the_peer():
    async with comms() as (client, server):
        ours, theirs = asyncio.create_task(client.read()), asyncio.create_task(server.read())
        await turns(2)
        assert not client.closed()
        assert await cancelled(ours)
        assert client.closed()
        with pytest.raises(CommClosedError):
            await theirs


@pytest.mark.parametrize(
    "garbage", [b"hello", b"\xff" * 16, (1).to_bytes(8, "little") + (400).to_bytes(8, "little")]
)
@pytest.mark.parametrize("private_data", [b"", SENDS_FRAMES])
async def test_a_peer_that_is_not_dask_closes_the_comm(garbage, private_data):
    async with aio.listen("127.0.0.1:0") as listener:
        one = await aio.connect(listener.address, private_data=private_data)
        comm = BurstwireComm(await listener.accept(), HERE, HERE, True)
        await one.send(garbage)
        with pytest.raises(CommClosedError, match="frame"):
            await comm.read()
        assert comm.closed()


async def test_a_wrong_secret_is_fatal():
    with configured(secret="right"):
        listener = await listen(HERE, print)
    with configured(secret="wrong"), pytest.raises(FatalCommClosedError, match="secret"):
        await connect(listener.contact_address)
    listener.stop()


async def test_listening_beyond_loopback_needs_a_secret():
    with pytest.raises(bw.ConfigError, match=r"distributed\.comm\.burstwire\.secret"):
        await listen("burstwire://", print)
    with configured(**{"allow-anonymous": True}):
        async with listen("burstwire://", print, default_host="127.0.0.1") as listener:
            port = listener.get_host_port()[1]
            assert listener.listen_address == f"burstwire://0.0.0.0:{port}"
            assert listener.contact_address == f"burstwire://127.0.0.1:{port}"


async def test_required_encryption_overrides_the_configuration():
    options, accepted = {"secret": "sesame", "transport": "udp", "encrypt": False}, asyncio.Queue()
    with dask.config.set({"distributed.comm.burstwire": options}):
        async with listen(HERE, accepted.put, require_encryption=True) as listener:
            with pytest.raises(OSError, match="encrypt=True"):
                await connect(listener.contact_address)
            comms = await connect(listener.contact_address, require_encryption=True), await accepted.get()
            for comm in comms:
                assert comm.extra_info["encrypted"]
                await comm.close()


async def test_required_encryption_is_refused_without_a_secret():
    with pytest.raises(bw.ConfigError, match="encryption"):
        listen(HERE, print, require_encryption=True)
    with pytest.raises(bw.ConfigError, match="encryption"):
        await connect("burstwire://127.0.0.1:1", require_encryption=True)


async def test_a_port_is_in_use_until_its_listener_stops():
    async with aio.Endpoint() as endpoint, listen(HERE, print) as listener:
        for address in (listener.listen_address, f"burstwire://{endpoint.address}"):
            with pytest.raises(OSError, match="in use") as caught:
                await listen(address, print)
            assert caught.value.errno == errno.EADDRINUSE
    with pytest.raises(OSError, match="Timed out"):
        await connect(listener.listen_address, timeout=0.2)
    (await listen(listener.listen_address, print)).stop()


async def test_addresses():
    assert get_address_host_port("burstwire://[::1]:80") == ("::1", 80)
    assert resolve_address("burstwire://127.0.0.1:80") == "burstwire://127.0.0.1:80"
    assert get_local_address_for("burstwire://127.0.0.1:80") == "burstwire://127.0.0.1"


async def test_a_bare_worker_gives_the_address_that_faces_its_scheduler(isolated):
    isolated.add_address("10.77.0.9/32")
    with configured(secret="shared"):
        async with (
            Scheduler(protocol="burstwire", host="10.77.0.9", dashboard_address=":0") as scheduler,
            Worker(scheduler.address) as worker,
        ):
            assert worker.address.startswith("burstwire://10.77.0.9:")
            assert (await scheduler.broadcast(msg={"op": "ping"})) == {worker.address: b"pong"}
