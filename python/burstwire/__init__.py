"""Fast, reliable messages between Python processes."""

from burstwire import _core, backoff, mtu, params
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
