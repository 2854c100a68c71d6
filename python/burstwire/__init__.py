"""Fast, reliable messages between Python processes."""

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
