"""The exceptions. Each derives from `Error` and from the built-in that fits."""

__all__ = [
    "AuthError",
    "BrokenPipe",
    "BufferTooSmall",
    "Closed",
    "ConfigError",
    "Error",
    "MessageTooLarge",
    "PeerLost",
    "Rejected",
    "Timeout",
    "Unreachable",
]


class Error(Exception):
    """The base of every burstwire exception.

    One that `send_many` raises has `sent`, the number of messages that went before it.
    """

    sent: int


class Closed(Error, EOFError):
    """The peer ended its stream cleanly, and every message has been read."""


class PeerLost(Error, ConnectionError):
    """The peer died, aborted, fell silent or broke the protocol.

    From a group, `ranks` lists the ranks that were lost. From `close` and `flush`, `unconfirmed` is the
    number of bytes that the peer may lack.
    """

    ranks: list[int] = []  # noqa: RUF012
    unconfirmed: int = 0


class Unreachable(Error, ConnectionError):
    """Nothing listens at the address, or no path leads there."""

    #: Whether a listener that starts later would cure it, so that `connect(wait=True)` tries again.
    _transient = False


class Rejected(Error, ConnectionError):
    """The listener refused the connection. Raise it in `on_request` to refuse one."""


class AuthError(Error, ConnectionError):
    """The two ends do not hold the same secret, or lack one for what was asked."""


class BrokenPipe(Error, BrokenPipeError):
    """The peer has closed the connection, or this end has shut down sending.

    From `close` and `flush`, `unconfirmed` is the number of bytes that the peer may lack.
    """

    unconfirmed: int = 0


class ConfigError(Error, ValueError):
    """An address, option or environment variable is not valid."""


class MessageTooLarge(Error, ValueError):
    """The message is longer than `max_message_size`."""


class BufferTooSmall(Error, ValueError):
    """The next message does not fit the buffer. It stays queued, and `needed` is its length in bytes."""

    needed: int


class Timeout(Error, TimeoutError):
    """The call's `timeout` ran out.

    From `close` and `flush`, `unconfirmed` is the number of bytes that the peer has not confirmed.
    """

    unconfirmed: int = 0


class InvalidState(Error, ValueError):
    """The object is closed, or was inherited through `fork`. Like a closed file's, it is a `ValueError`."""


class UnexpectedMessage(Error, ValueError):
    """The next message is not the frames or the object that the call receives. It stays queued."""


class BindError(Error, OSError):
    """The operating system refused the endpoint's address or resources; `errno` says why."""


def unreachable(message: str, *, transient: bool) -> Unreachable:
    error = Unreachable(message)
    error._transient = transient
    return error
