"""A caught error must not keep its caller's frames, and the buffers in them, until a collection."""

import gc
import inspect
import socket
import weakref

import pytest

import burstwire as bw
from burstwire import aio

pytestmark = pytest.mark.usefixtures("new_loop")


class Local:
    pass


@pytest.fixture(params=[bw, aio], ids=["blocking", "aio"])
def api(request):
    gc.disable()
    yield request.param
    gc.enable()


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def check(error, call):
    async def caller():
        local = Local()
        try:
            await done(call())
        except error:
            return weakref.ref(local)
        pytest.fail(f"there was no {error.__name__}")

    assert (await caller())() is None


def refuse(request):
    raise bw.Rejected("no")


async def test_a_failed_connect_keeps_nothing(api):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        await check(bw.Timeout, lambda: api.connect(address, timeout=0.01))
    await check(bw.Unreachable, lambda: api.connect(address))
    await check(bw.Timeout, lambda: api.connect(address, wait=True, timeout=0.05))
    with bw.listen("127.0.0.1:0", on_request=refuse) as listener:
        await check(bw.Rejected, lambda: api.connect(listener.address))


async def test_a_failed_listen_or_accept_keeps_nothing(api):
    listener = await done(api.listen("127.0.0.1:0"))
    await check(bw.Timeout, lambda: listener.accept(timeout=0.01))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        await check(OSError, lambda: api.listen(address))
        await check(OSError, lambda: api.Endpoint(address))
    await done(listener.close())


async def test_a_failed_send_or_receive_keeps_nothing(api, transport):
    with bw.listen("127.0.0.1:0", transport=transport) as listener:
        near, far = await done(api.connect(listener.address)), listener.accept()
    await check(bw.Timeout, lambda: near.recv(timeout=0.01))
    far.abort()
    await check(bw.PeerLost, near.recv)
    await check(bw.PeerLost, lambda: near.send_many([b"late"]))
    near.abort()
