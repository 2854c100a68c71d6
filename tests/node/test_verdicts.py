"""However an endpoint's close is overlapped or interrupted, no close says that lost data has arrived."""

import asyncio
import signal

import pytest

import burstwire as bw
from burstwire import aio

UNREAD = bytes(20_000_000)


@pytest.fixture(params=["shm", "udp"])
def address(request):
    with bw.listen("127.0.0.1:0", transport=request.param, read_ahead=0) as listener:
        yield listener.address


def test_both_of_two_tasks_that_close_an_endpoint_hear_of_the_loss(address):
    async def main():
        endpoint = aio.Endpoint()
        (await endpoint.connect(address)).isend(UNREAD)
        return await asyncio.gather(endpoint.close(), endpoint.close(timeout=0.05), return_exceptions=True)

    assert [error.unconfirmed >= len(UNREAD) for error in asyncio.run(main())] == [True, True]


def test_a_connection_reports_what_the_close_of_its_endpoint_gave_up(address):
    endpoint = bw.Endpoint()
    conn = endpoint.connect(address)
    conn.isend(UNREAD)
    for close in lambda: endpoint.close(timeout=0.05), conn.close:
        with pytest.raises(bw.Error) as caught:
            close()
        assert caught.value.unconfirmed >= len(UNREAD)
    assert (endpoint.close(), conn.close()) == (None, None)


def close_twice(address):
    endpoint = bw.Endpoint()
    conn = endpoint.connect(address)
    conn.isend(UNREAD)

    def interrupt(number, frame):
        if endpoint.closed:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    with pytest.raises(KeyboardInterrupt):
        endpoint.close()
    with pytest.raises(bw.Error) as caught:
        endpoint.close()
    return caught.value.unconfirmed


def test_the_close_after_an_interrupted_one_reports_what_that_discarded(spawn, address):
    assert spawn().start_in_main(close_twice, address).result() >= len(UNREAD)
