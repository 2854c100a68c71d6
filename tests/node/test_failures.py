"""A failure on one of the library's own threads is logged, and nobody is left waiting for that thread."""

import asyncio
import threading

import pytest

import burstwire as bw
from burstwire import aio
from tests.support import life
from tests.support.peer import PATIENCE, Local, wait_until


def test_one_failure_in_the_manager_spares_the_rest_of_its_batch(caplog):
    def fail(*args):
        raise MemoryError

    with bw.Endpoint() as endpoint:
        runtime, done = endpoint._runtime, []
        held_up, go_on = threading.Event(), threading.Event()
        runtime.driver.submit(lambda now: (held_up.set(), go_on.wait(PATIENCE)))
        assert held_up.wait(PATIENCE)
        runtime.manager.handle = lambda event, now: fail() if event[2] == b"bad" else done.append(event[2])
        for message in b"bad", b"event":
            runtime.core.send_control(runtime.route, message)
        wait_until(lambda: endpoint.stats()["packets_received"] == 2)
        runtime.driver.submit(fail)
        runtime.driver.submit(lambda now: done.append(b"command"))
        go_on.set()
        wait_until(lambda: sorted(done) == [b"command", b"event"])

        runtime.manager.connect = fail
        with pytest.raises(MemoryError):
            endpoint.connect(endpoint.address, timeout=PATIENCE)
    assert caplog.text.count("the connection manager failed") == 3


class Panicking:
    """The core, with the event that it posts for a thread's panic. No input is known to cause a real one."""

    def __init__(self, core):
        self.wake, self._core = core.wake, core
        self._events = [("failed", "the thread burstwire-io has failed")]

    def next_events(self, *args):
        return [self._events.pop()] if self._events else self._core.next_events(*args)


@pytest.mark.parametrize("transport", ["shm", "udp"])
def test_a_panic_is_logged_and_aborts_the_endpoint(caplog, transport):
    endpoint = bw.Endpoint(address := life.own_address(), transport=transport)
    listener, runtime = endpoint.listen(), endpoint._runtime
    client, server = bw.connect(address, transport=transport), listener.accept()
    waiting = [Local().start(call) for call in (listener.accept, server.recv)]
    runtime.driver.submit(lambda now: setattr(runtime.driver, "_core", Panicking(runtime.core)))
    for call in waiting:
        with pytest.raises(bw.Error):
            call.result()
    with pytest.raises(bw.PeerLost):
        client.recv(timeout=PATIENCE)
    assert endpoint.closed
    for call in endpoint.listen, lambda: endpoint.connect(address), endpoint.close:
        with pytest.raises(bw.PeerLost, match="burstwire-io has failed"):
            call()
    errors = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert errors == ["the thread burstwire-io has failed; its endpoint is aborted"]
    bw.Endpoint(address).close()


def test_the_pool_replaces_an_endpoint_that_has_failed():
    async def main():
        listener = await aio.listen(address := life.own_address())
        runtime = listener._sync._runtime
        runtime.driver.submit(lambda now: setattr(runtime.driver, "_core", Panicking(runtime.core)))
        assert [connection async for connection in listener] == []
        async with aio.listen(address), aio.connect(address) as client:
            await client.send(b"again")

    asyncio.run(main())
