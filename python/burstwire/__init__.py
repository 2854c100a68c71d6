"""Fast, reliable messages between Python processes, over shared memory, UDP, TCP or RDMA.

    with burstwire.listen("127.0.0.1:0") as listener, burstwire.connect(listener.address) as client:
        with listener.accept() as server:
            client.send(b"hello")
            assert server.recv() == b"hello"

Start with `listen`, `connect` and `Connection`. `Group` has collectives such as `all_reduce`, and
`burstwire.aio` has connections for asyncio. The library's own exceptions derive from `Error`.
"""

# The bindings ask for the private ones at moments when there may be no descriptor to load them with.
from burstwire import _core, _dlpack, _green, _pointers, backoff, mtu, params  # noqa: F401
from burstwire._core import Connection, SendRing, Transfer
from burstwire.endpoint import Endpoint, connect, listen
from burstwire.errors import (
    AuthError,
    BrokenPipe,
    BufferTooSmall,
    Closed,
    ConfigError,
    Error,
    MessageTooLarge,
    PeerLost,
    Rejected,
    Timeout,
    Unreachable,
)
from burstwire.group import Group
from burstwire.listener import Listener, Request
from burstwire.selector import Selector

__version__ = _core.VERSION

__all__ = [
    "AuthError",
    "BrokenPipe",
    "BufferTooSmall",
    "Closed",
    "ConfigError",
    "Connection",
    "Endpoint",
    "Error",
    "Group",
    "Listener",
    "MessageTooLarge",
    "PeerLost",
    "Rejected",
    "Request",
    "Selector",
    "SendRing",
    "Timeout",
    "Transfer",
    "Unreachable",
    "backoff",
    "connect",
    "listen",
    "mtu",
    "params",
]
