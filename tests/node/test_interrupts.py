"""A signal handler that raises, or calls the library, at each point of a call at which one can run."""

import asyncio
import contextlib
import gc
import itertools
import select
import socket
import sys
import threading
import traceback

import pytest

import burstwire as bw
from burstwire import aio
from burstwire._node import pool
from burstwire.errors import InvalidState
from tests.support import life
from tests.support.interrupts import Interrupt, at_point, interrupt
from tests.support.peer import PATIENCE, wait_until


def sweep(case, *args):
    """Runs in a process of its own. `case` yields the call, and is sent its result to judge and clear up."""
    # Only reference counts may give things back. Exceptions that a destructor swallowed are collected.
    gc.disable()
    swallowed = []
    sys.unraisablehook = swallowed.append
    pool._LINGER = 0
    before = life.held()
    # The first turn is not interrupted, and fills the caches.
    for point in itertools.chain([sys.maxsize], itertools.count()):
        steps = case(*args)
        call, action = next(steps)
        reached, result = at_point(point, action, call)
        try:
            if reached and action is interrupt:
                assert isinstance(result, Interrupt), result
            with contextlib.suppress(StopIteration):
                steps.send(result)
            # An exception that is kept must not keep a port. What the call's own caller held goes with it.
            if case in (listen_then_again, open_endpoint) and isinstance(result, Interrupt):
                life.wait_until_held(before)
            call = action = result = steps = None
            assert not swallowed
            life.wait_until_held(before)
        except Exception as error:
            error.add_note(f"at point {point}")
            if isinstance(result, Exception):
                error.add_note("".join(traceback.format_exception(result)))
            raise
        if not reached and point != sys.maxsize:
            return point


def elsewhere(function):
    """Runs it on another thread, which a lock that this one had kept would stop."""
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return results[0]


def listen_then_again():
    address = life.own_address()
    if isinstance(listener := (yield lambda: bw.listen(address), interrupt), bw.Listener):
        listener.close()
    elsewhere(lambda: bw.listen(address).close())


def open_endpoint():
    yield lambda: bw.Endpoint("localhost:0", window=65536, peer_timeout="5 s"), interrupt


def listen_on_endpoint():
    with bw.Endpoint() as endpoint:
        if isinstance(listener := (yield endpoint.listen, interrupt), bw.Listener):
            listener.close()
        with pytest.raises(bw.Unreachable, match="no listener"):
            endpoint.connect(endpoint.address)
        assert not elsewhere(endpoint.listen).closed


def connect():
    with bw.listen("127.0.0.1:0") as listener:
        yield lambda: bw.connect(listener.address), interrupt
        elsewhere(lambda: bw.connect(listener.address).abort())


def connect_from_endpoint():
    with bw.Endpoint() as endpoint, endpoint.listen() as listener:
        yield lambda: endpoint.connect(listener.address).abort(), interrupt
        elsewhere(lambda: endpoint.connect(listener.address).abort())
        listener.close()
        wait_until(lambda: not endpoint.stats()["connections"] and not endpoint.stats()["handshakes"])


def accept(face):
    with (
        bw.Endpoint() as endpoint,
        endpoint.listen() as listener,
        contextlib.closing(asyncio.new_event_loop()) as loop,
    ):
        client = endpoint.connect(listener.address)
        client.send(b"kept")
        assert select.select([listener], [], [], PATIENCE)[0]
        if face == "blocking":
            server = yield listener.accept, interrupt
        else:
            accepting = aio.Listener(listener).accept()
            asyncio.events._set_running_loop(loop)
            aio._reactor.current().must_yield = bool
            server = yield lambda: finish(accepting)._sync, interrupt
            asyncio.events._set_running_loop(None)
            accepting.close()
        if isinstance(server, Interrupt):
            assert select.select([listener], [], [], 0)[0]
            server = elsewhere(listener.accept)
        assert server.recv() == b"kept"
        assert not select.select([listener], [], [], 0)[0]


def finish(coroutine):
    """Runs one that need not wait, with no code of the loop's in which the interrupt could land."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value


def close_listener():
    listener = bw.listen(address := life.own_address())
    client = bw.connect(address)
    yield listener.close, interrupt
    if not listener.closed:
        elsewhere(listener.close)
    with pytest.raises(bw.PeerLost):
        client.recv(timeout=PATIENCE)
    wait_until(lambda: can_bind(address))


def close_endpoint():
    endpoint = bw.Endpoint(address := life.own_address())
    listener = endpoint.listen()
    client = bw.connect(address)
    server = listener.accept()
    server.send(b"last")
    yield endpoint.close, interrupt
    if not endpoint.closed:
        elsewhere(endpoint.close)
    wait_until(lambda: can_bind(address))
    assert endpoint.closed
    assert listener.closed
    assert server.closed
    assert client.recv(timeout=PATIENCE) == b"last"


def can_bind(address):
    host, port = address.split(":")
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.bind((host, int(port)))
        return True
    return False


def handler_closes_during(name):
    endpoint = bw.Endpoint()
    listener = endpoint.listen()
    client = endpoint.connect(listener.address)
    call, allowed = {
        "accept": (listener.accept, [bw.Connection]),
        "listen": (lambda: endpoint.listen(1), [bw.Listener]),
        "connect": (lambda: endpoint.connect(listener.address), [bw.Connection, bw.Unreachable]),
        "close": (endpoint.close, [type(None)]),
    }[name]
    result = yield call, endpoint.close
    assert type(result) in [InvalidState, *allowed], result
    endpoint.close()
    assert client.closed
    assert getattr(result, "closed", True)


def handler_and_thread_close_during_accept():
    with bw.Endpoint() as endpoint:
        listener = endpoint.listen()
        client = endpoint.connect(listener.address)
        other = threading.Thread(target=listener.close, daemon=True)

        def close():
            other.start()
            other.join(0.02)  # It has to wait if `accept` holds a lock.
            listener.close()

        result = yield listener.accept, close
        assert type(result) in (InvalidState, bw.Connection), result
        wait_until(lambda: not other.is_alive())
        client.abort()


@pytest.mark.parametrize(
    "case",
    [
        (listen_then_again,),
        (open_endpoint,),
        (listen_on_endpoint,),
        (connect,),
        (connect_from_endpoint,),
        (accept, "blocking"),
        (accept, "asyncio"),
        (close_listener,),
        (close_endpoint,),
        *[(handler_closes_during, name) for name in ("accept", "listen", "connect", "close")],
        (handler_and_thread_close_during_accept,),
    ],
    ids=lambda case: "-".join([case[0].__name__, *case[1:]]),
)
def test_a_signal_handler_at_each_point_leaves_nothing_behind(spawn, case):
    assert spawn().start_in_main(sweep, *case).result(110) > 5
