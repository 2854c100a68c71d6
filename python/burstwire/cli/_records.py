"""The commands' control messages: one JSON object each. `{"error": text}` says why the sender gave up."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import burstwire as bw
from burstwire.cli._common import Failure
from burstwire.errors import BufferTooSmall, Closed, Error

_LONGEST = 1 << 14
_LAST_WORDS_SECONDS = 2.0


class _PeerFailure(Failure):
    """The peer gave up, and said why."""


def send(connection: "bw.Connection", **fields: object) -> None:
    connection.send(json.dumps(fields).encode())


def recv(connection: "bw.Connection", timeout: float | None = None) -> dict[str, Any]:
    buffer = bytearray(_LONGEST)
    try:
        record = json.loads(buffer[: connection.recv_into(buffer, timeout=timeout)])
    except (BufferTooSmall, json.JSONDecodeError, UnicodeError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise Failure(f"{connection.peer} sent a malformed control message")
    if "error" in record:
        reason = "".join(letter if letter.isprintable() else "?" for letter in str(record["error"]))
        raise _PeerFailure(f"{connection.peer} gave up: {reason}")
    return record


@contextlib.contextmanager
def telling_peer(connection: "bw.Connection") -> Iterator[None]:
    """Pass a failure's reason on to the peer, who would otherwise only see the connection end."""
    try:
        yield
    except Failure as failure:
        with contextlib.suppress(Error):
            last_words = json.dumps({"error": str(failure)[:1000]}).encode()
            connection.send(last_words, timeout=_LAST_WORDS_SECONDS)
            connection.flush(timeout=_LAST_WORDS_SECONDS)
        raise


@contextlib.contextmanager
def hearing_peer(connection: "bw.Connection") -> Iterator[None]:
    """When the connection ends early, prefer the reason that `telling_peer` sent."""
    try:
        yield
    except (ConnectionError, Closed):
        try:
            recv(connection, timeout=0)
        except _PeerFailure as failure:
            raise failure from None
        except (Error, Failure):
            pass
        raise
