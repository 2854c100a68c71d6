"""An endpoint on a host name, which opens only when it is awaited."""

import asyncio
import socket
import threading

import pytest

from burstwire import aio
from burstwire.errors import InvalidState

pytestmark = pytest.mark.usefixtures("new_loop")


async def test_it_is_not_closed_before_it_opens():
    endpoint = aio.Endpoint("localhost:0")
    assert endpoint.closed is False
    async with endpoint:
        assert endpoint.closed is False
    assert endpoint.closed is True


async def test_closed_while_its_name_is_looked_up_it_never_opens(monkeypatch):
    may_answer, look_up = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: may_answer.wait() and look_up(*a, **k))
    endpoint = aio.Endpoint("localhost:0")
    opening = asyncio.ensure_future(endpoint)
    await asyncio.sleep(0)
    await endpoint.close()
    may_answer.set()
    assert endpoint.closed is True
    for call in opening, endpoint, endpoint.listen():
        with pytest.raises(InvalidState, match="is closed"):
            await call
