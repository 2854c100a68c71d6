"""burstwire for asyncio and uvloop: the same names, awaitable. The exceptions are those of `burstwire`."""

from burstwire.aio._connection import Connection
from burstwire.aio._endpoint import Endpoint, Listener, connect, listen
from burstwire.aio._selector import Selector

__all__ = ["Connection", "Endpoint", "Listener", "Selector", "connect", "listen"]
