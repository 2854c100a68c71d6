"""A connection moves on to another loop, though a call of the last one never ended."""

import asyncio
import contextlib

import pytest

import burstwire as bw
from burstwire import aio
from tests.aio.support import turns
from tests.support.traffic import KiB, MiB


@pytest.fixture
def ends(transport):
    options = {"transport": transport, "window": 64 * KiB, "read_ahead": 0}
    with bw.listen("127.0.0.1:0", **options) as listener:
        ours, theirs = asyncio.run(aio.connect(listener.address, **options)), listener.accept()
    yield ours, theirs
    ours.abort()
    theirs.abort()


@pytest.fixture
def loop(new_loop):
    with contextlib.closing(new_loop()) as loop:
        yield loop


def strand(loop, call):
    task = loop.create_task(call)
    loop.run_until_complete(turns(20))
    assert not task.done()
    return task


async def by_transfer(conn):
    return await conn.irecv()


async def by_selector(conn):
    async with aio.Selector() as selector:
        selector.register(conn)
        assert await selector.select(timeout=10) == [conn]
    return await conn.recv(timeout=0)


@pytest.mark.parametrize("receive", [lambda conn: conn.recv(timeout=10), by_transfer, by_selector])
def test_a_receive_of_a_stopped_loop_makes_way(ends, loop, receive):
    ours, theirs = ends
    task = strand(loop, ours.recv())
    theirs.send(b"hello")
    assert asyncio.run(receive(ours)) == b"hello"
    with pytest.raises(bw.Error, match="another event loop"):
        loop.run_until_complete(task)


def test_a_selector_moves_on_with_its_members(ends, loop):
    (ours, theirs), selector = ends, aio.Selector()
    selector.register(ours)
    assert loop.run_until_complete(selector.select(timeout=0)) == []
    task = strand(loop, ours.recv())
    theirs.send(b"hello")
    assert asyncio.run(selector.select(timeout=10)) == [ours]
    with pytest.raises(bw.Error, match="another event loop"):
        loop.run_until_complete(task)


@pytest.mark.parametrize("call", ["send", "send_parts", "send_many"])
def test_a_send_of_a_stopped_loop_makes_way_and_delivers_nothing(ends, loop, call):
    ours, theirs = ends
    task = strand(loop, getattr(ours, call)(bytes(MiB) if call == "send" else [bytes(MiB)]))
    receiving = theirs.irecv()
    asyncio.run(ours.flush(timeout=10))
    asyncio.run(ours.send(b"next", timeout=10))
    assert receiving.wait(timeout=10) == b"next"
    with pytest.raises(bw.Error, match="another event loop"):
        loop.run_until_complete(task)


def test_a_call_of_a_closed_loop_makes_way_for_a_transfer(ends, loop):
    ours, theirs = ends
    loop.set_exception_handler(lambda *_: None)
    task = strand(loop, ours.recv())
    loop.close()
    theirs.send(b"hello")
    assert ours.irecv().wait(timeout=10) == b"hello"
    assert not task.done()


def test_a_call_that_is_in_nobodys_way_goes_on(ends, loop):
    ours, theirs = ends
    task = strand(loop, ours.recv())
    receiving, behind = theirs.irecv(), ours.irecv()
    asyncio.run(ours.send(bytes(MiB), timeout=10))
    assert len(receiving.wait(timeout=10)) == MiB
    theirs.send_many([b"first", b"second"])
    assert loop.run_until_complete(task) == b"first"
    assert behind.wait(timeout=10) == b"second"
