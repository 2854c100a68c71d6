"""Cookies, which prove an address, and proofs of the shared secret."""

import hashlib
import hmac
import os
from collections.abc import Mapping

from burstwire.cm.messages import Field, Message
from burstwire.errors import ConfigError

#: A REQ can be replayed only while its cookie is good, so every REQ taken is remembered for longer than this.
COOKIE_LIFE = 5.0


def read_secret(secret: object, environ: Mapping[str, str] = os.environ) -> bytes | None:
    """The keyword, or else `BURSTWIRE_SECRET`. A line ending, as from a file, is no part of it."""
    if secret is None:
        return os.fsencode(environ.get("BURSTWIRE_SECRET", "")).rstrip(b"\r\n") or None
    if not isinstance(secret, str | bytes | bytearray | memoryview):
        raise ConfigError(f"secret must be str or bytes, not {type(secret).__name__}")
    value = (secret.encode(errors="surrogateescape") if isinstance(secret, str) else bytes(secret)).rstrip(
        b"\r\n"
    )
    if not value:
        raise ConfigError("secret is empty: give a real one, or leave it out")
    return value


class Entropy:
    """Random bytes from the operating system, fetched in bulk because each fetch releases the GIL."""

    def __init__(self) -> None:
        self._spare = bytearray()

    def __call__(self, count: int) -> bytes:
        if len(self._spare) < count:
            self._spare += os.urandom(count + 1024)
        taken = bytes(self._spare[:count])
        del self._spare[:count]
        return taken


class Cookies:
    """Shows that a client can receive at its address, and costs the listener no state."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    def make(self, address: str, now: float) -> bytes:
        return self._seal(int(now * 1000).to_bytes(8, "little"), address)

    def is_good(self, cookie: bytes, address: str, now: float) -> bool:
        age = now - int.from_bytes(cookie[:8], "little") / 1000
        return -1 < age < COOKIE_LIFE and hmac.compare_digest(cookie, self._seal(cookie[:8], address))

    def _seal(self, stamp: bytes, address: str) -> bytes:
        return stamp + hashlib.blake2s(stamp + address.encode(), key=self._key, digest_size=16).digest()


def _prove(secret: bytes, role: bytes, first: bytes, second: bytes) -> bytes:
    text = role + len(first).to_bytes(2, "little") + first + len(second).to_bytes(2, "little") + second
    return hmac.new(secret, text, "sha256").digest()  # `hmac.digest` would release the GIL.


def prove_request(secret: bytes | None, request: bytes, cookie: bytes) -> bytes:
    """This and `prove_reply` take the messages' transcripts."""
    return _prove(secret, b"burstwire client", request, cookie) if secret else b""


def prove_reply(secret: bytes | None, request: bytes, reply: bytes) -> bytes:
    return _prove(secret, b"burstwire listener", request, reply) if secret else b""


def prove_control(control_key: bytes, transcript: bytes) -> bytes:
    return hmac.new(control_key, transcript, "sha256").digest()


def fault(message: Message, expected: bytes, sender: str, checker: str) -> str | None:
    """What is wrong with a message's proof, if anything."""
    given = message.get(Field.PROOF)
    if hmac.compare_digest(given, expected):
        return None
    if given and expected:
        return "the two ends have different secrets"
    has, lacks = (sender, checker) if given else (checker, sender)
    return f"the {has} has a secret and the {lacks} has none; give both the same `secret` or BURSTWIRE_SECRET"
