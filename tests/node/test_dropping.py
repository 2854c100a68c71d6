"""A listener or an endpoint that is dropped gives back what it held, as a socket does."""

import asyncio
import contextlib
import gc
import logging
import threading

import pytest

import burstwire as bw
from burstwire import aio
from tests.support import life
from tests.support.peer import PATIENCE, Local, wait_until


async def listen_in_a_task(address):
    return await aio.listen(address)


OPENERS = {
    "listen": bw.listen,
    "Endpoint": bw.Endpoint,
    "Endpoint.listen": lambda address: bw.Endpoint(address).listen(),
    "aio.listen": lambda address: asyncio.run(listen_in_a_task(address)),
    "aio.Endpoint": aio.Endpoint,
}


def drop_each():
    gc.disable()
    before, address = life.held(), life.own_address()
    for name, open_on in OPENERS.items():
        # Other options cannot share the endpoint, so the port has to be free at once.
        open_on(address)
        if name == "aio.listen":
            gc.collect()  # `asyncio.run` leaves its result in a cycle.
        bw.Endpoint(address, backlog=7).close()
        open_on(address)
        gc.collect()
        life.wait_until_held(before)


def test_the_port_the_threads_and_the_descriptors_go_back(spawn):
    spawn().run(drop_each)


def test_a_dropped_listener_refuses_and_aborts_but_accepted_connections_stay():
    with bw.Endpoint() as endpoint:
        listener = endpoint.listen()
        address = listener.address
        kept, server = endpoint.connect(address), listener.accept()
        unaccepted = endpoint.connect(address)
        del listener
        with pytest.raises(bw.Unreachable, match="no listener"):
            endpoint.connect(address)
        with pytest.raises(bw.PeerLost):
            unaccepted.recv(timeout=PATIENCE)
        kept.send(b"still open")
        assert server.recv() == b"still open"
        endpoint.listen()
        assert not endpoint.listen().closed


def test_an_endpoint_keeps_a_listener_that_has_on_request():
    with bw.Endpoint() as endpoint:
        address = endpoint.listen(on_request=lambda request: request.private_data[::-1]).address
        assert endpoint.connect(address, private_data=b"abc").private_data == b"cba"


def test_on_request_does_not_keep_its_listener_alive():
    class Server:
        def __init__(self):
            self.listener = bw.listen("127.0.0.1:0", on_request=self.greet)

        def greet(self, request):
            return b"hello"

    server = Server()
    with bw.connect(address := server.listener.address) as client:
        assert client.private_data == b"hello"
    del server
    gc.collect()
    with pytest.raises(bw.Unreachable):
        bw.connect(address)


def outlive_the_endpoints():
    before = life.held()
    listener = bw.Endpoint().listen()
    client, server = bw.Endpoint().connect(listener.address), listener.accept()
    del listener
    for _ in range(100):
        client.send(b"alive")
        assert server.recv() == b"alive"
    del client, server
    life.wait_until_held(before)


def test_a_dropped_endpoint_lasts_as_long_as_its_connections(spawn):
    spawn().run(outlive_the_endpoints)


def list_threads_after_logging():
    def fail(request):
        raise KeyError

    before = threading.enumerate()
    with bw.listen("127.0.0.1:0", on_request=fail) as listener, pytest.raises(bw.Rejected):
        bw.connect(listener.address)
    wait_until(lambda: threading.enumerate() == before)


def test_threading_does_not_list_a_manager_that_has_ended(spawn):
    spawn().run(list_threads_after_logging)


@pytest.mark.parametrize("transport", ["shm", "udp", "tcp"])
@pytest.mark.parametrize("closes", ["listener", "endpoint"])
@pytest.mark.parametrize("step", ["_establish", "established"])
def test_a_connection_that_comes_as_its_listener_closes_does_not_end_cleanly(transport, closes, step):
    """The close begins just before the manager makes the connection, or just before it hands that over."""
    endpoint = bw.Endpoint(transport=transport) if closes == "endpoint" else None
    listener = endpoint.listen() if endpoint else bw.listen("127.0.0.1:0", transport=transport)
    runtime, is_due = listener._runtime, threading.Event()
    owner = runtime.manager if step == "_establish" else listener._backlog
    take_step = getattr(owner, step)

    def take_step_late(argument):
        is_due.set()
        # A close that rightly waits for the manager never gets this far.
        with contextlib.suppress(AssertionError):
            wait_until(lambda: runtime._has_closed_connections, 0.2)
        take_step(argument)

    setattr(owner, step, take_step_late)
    client = bw.connect(listener.address, transport=transport)
    assert is_due.wait(PATIENCE)
    (endpoint or listener).close()
    with pytest.raises(bw.PeerLost):
        client.recv(timeout=PATIENCE)


def test_a_log_handler_that_waits_does_not_hold_up_the_close_of_a_listener():
    """The manager warns that it could not make a connection."""

    class Failing:
        def __getattr__(self, name):
            if name == "establish":
                raise OSError("no room")
            return getattr(core, name)

    def wait_in_log(record):
        is_logging.set()
        return not is_closed.wait(PATIENCE)

    is_logging, is_closed, logger = threading.Event(), threading.Event(), logging.getLogger("burstwire")
    with bw.Endpoint() as endpoint, contextlib.ExitStack() as stack:
        listener, local = endpoint.listen(), endpoint._runtime.local
        core, local.core = local.core, Failing()
        logger.addFilter(wait_in_log)
        stack.callback(logger.removeFilter, wait_in_log)
        stack.callback(is_closed.set)
        stack.callback(bw.connect(listener.address).abort)
        assert is_logging.wait(PATIENCE)
        closing = Local().start(listener.close)
        assert closing.done(within=PATIENCE / 3)
