"""A resolver that hangs holds up only the calls that need it, and those keep their timeouts."""

import asyncio
import signal
import socket
import threading

import pytest

import burstwire as bw
from burstwire import aio
from tests.support import life
from tests.support.peer import PATIENCE, Local, wait_until


class Resolver:
    """Answers any name with loopback, once it is released."""

    def __init__(self):
        self.asked, self.released, self.on_query = [], threading.Event(), lambda: None

    def __call__(self, host, port, **options):
        self.asked.append(host)
        self.on_query()
        self.released.wait(2 * PATIENCE)
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.0.1", port))]


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := Resolver())
    yield resolver
    resolver.released.set()


@pytest.mark.parametrize("wait", [False, True])
def test_the_timeout_bounds_the_look_up_which_later_calls_share(resolver, wait):
    with bw.listen("127.0.0.1:0") as listener:
        named = listener.address.replace("127.0.0.1", "slow.invalid")
        for _ in range(3):
            with pytest.raises(bw.Timeout, match=r"looking up 'slow\.invalid'"):
                bw.connect(named, timeout=0.01, wait=wait)
            wait_until(lambda: resolver.asked)
        assert resolver.asked == ["slow.invalid"]
        resolver.released.set()
        bw.connect(named).close()


@pytest.mark.parametrize("call", [bw.connect, bw.listen, bw.Endpoint])
def test_ctrl_c_ends_a_look_up(resolver, call):
    resolver.on_query = lambda: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call(f"{call.__name__}.invalid:7471")
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_listen_that_waits_for_the_resolver_holds_nobody_else_up(resolver):
    slow = Local().start(bw.listen, "slow.invalid:0")
    wait_until(lambda: resolver.asked)

    async def meanwhile():
        async with aio.listen("127.0.0.1:0") as listener, aio.connect(listener.address):
            pass

    Local().start(asyncio.run, meanwhile()).result()
    assert not slow.done()
    resolver.released.set()
    slow.result().close()


def test_a_look_up_that_never_ends_does_not_hold_up_the_exit(tmp_path):
    source = """
        import asyncio, socket, threading, burstwire as bw
        from burstwire import aio
        socket.getaddrinfo = lambda *args, **options: threading.Event().wait()
        try:
            asyncio.run(aio.connect("slow.invalid:7471", timeout=0.01))
        except bw.Timeout:
            print("timed out")
    """
    assert life.run(tmp_path, source) == (0, "timed out\n", "")
