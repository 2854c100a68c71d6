"""The messages of the handshake, little-endian. `docs/internals/wire.md` describes them."""

import functools
import struct
from enum import IntEnum
from typing import NamedTuple

#: The oldest and the newest wire version that this release speaks.
VERSIONS = (1, 2)
MAX_PRIVATE_DATA = 512
MAX_TEXT = 400
LEAST_WINDOW = 4096
LEAST_MTU = 256

_HEADER = struct.Struct("<BBBQQ")
_FIELD = struct.Struct("<BH")
_FIELD_SIZE = _FIELD.size
_TERMS = struct.Struct("<QIQQIH")


class Malformed(Exception):
    """No correct peer sends this."""


class Kind(IntEnum):
    REQ = 1
    CHALLENGE = 2
    REP = 3
    RTU = 4
    REJ = 5
    DREQ = 6
    DREP = 7
    PROBE = 8
    ECHO = 9
    #: The kinds from here on go to the transport of an established connection.
    RC_REQ = 10
    RC_REP = 11


_KINDS = {kind.value: kind for kind in Kind}


class Field(IntEnum):
    """A reader passes over fields that it does not know."""

    TERMS = 1
    #: Transport names, best first, with commas between. In an RTU, the one chosen.
    PATHS = 2
    #: Equal only within one network namespace of one running kernel.
    HOST = 3
    PRIVATE_DATA = 4
    #: Lines of `transport: why not`.
    PASSED_OVER = 5
    REASON = 6
    TEXT = 7
    #: The sender's UD queue pair. Only its own transport reads this field and the next two.
    FABRIC = 8
    #: The sender's RC queue pair, and in an RC_REP the one that asked.
    LANE = 9
    ANSWERS = 10
    #: A message of the key exchange. In a CHALLENGE it is empty, and asks for one.
    NOISE = 20
    #: The reset token of a client that has given an encrypted connection up.
    TOKEN = 21
    #: The port of the client's endpoint, for a route that has another.
    PORT = 30
    #: These two come last, and are no part of the transcript.
    COOKIE = 254
    PROOF = 255


class Reason(IntEnum):
    NO_LISTENER = 1
    USER = 2
    AUTH = 3
    BUSY = 4
    VERSION = 5
    NO_PATH = 6
    WITHDRAWN = 7


class Feature:
    """The bits of `Terms.features`."""

    #: It has a secret, and wants encryption.
    ENCRYPTS = 0x1
    #: Its connections to a peer are one flow, and it answers path challenges.
    PATHS = 0x2
    #: Nothing may leave the host in clear.
    INSISTS = 0x4


class Terms(NamedTuple):
    """One side's identity and limits."""

    endpoint_id: int
    features: int
    window: int
    max_message_size: int
    mtu: int
    service: int

    def pack(self) -> bytes:
        return _TERMS.pack(*self)


@functools.lru_cache(64)
def _read_terms(value: bytes) -> Terms:
    if len(value) < _TERMS.size:
        raise Malformed("the limits are missing")
    terms = Terms(*_TERMS.unpack_from(value))
    if terms.window < LEAST_WINDOW or terms.mtu < LEAST_MTU or terms.max_message_size < 1:
        raise Malformed("a limit is below its minimum")
    return terms


class Message(NamedTuple):
    kind: Kind
    #: The connection's id at the receiver, or 0 if that is not known, and at the sender.
    to_id: int
    from_id: int
    fields: dict[int, bytes]
    versions: tuple[int, int] = VERSIONS

    def pack(self, below_tag: int = 256) -> bytes:
        kind, to_id, from_id, fields, (oldest, newest) = self
        data = _HEADER.pack(kind, oldest, newest, to_id, from_id)
        for tag in sorted(fields):
            if tag < below_tag:
                data += _FIELD.pack(tag, len(fields[tag])) + fields[tag]
        return data

    def transcript(self) -> bytes:
        """What a proof covers: everything, known to us or not, but the cookie and the proof."""
        return self.pack(Field.COOKIE)

    def get(self, field: Field) -> bytes:
        return self.fields.get(field, b"")

    def text(self, field: Field) -> str:
        return printable(self.get(field))

    def terms(self) -> Terms:
        if len(self.get(Field.PRIVATE_DATA)) > MAX_PRIVATE_DATA:
            raise Malformed("the private data is too long")
        return _read_terms(self.get(Field.TERMS))

    def shares_version(self) -> bool:
        return max(self.versions[0], VERSIONS[0]) <= min(self.versions[1], VERSIONS[1])


def signed(transcript: bytes, proof: bytes, cookie: bytes = b"") -> bytes:
    """The whole message that has this transcript."""
    if cookie:
        transcript += _FIELD.pack(Field.COOKIE, len(cookie)) + cookie
    return transcript + _FIELD.pack(Field.PROOF, len(proof)) + proof


def printable(words: bytes) -> str:
    """A peer's words, made safe for a log or a terminal."""
    text = words.decode(errors="replace")
    return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)


def parse_header(data: bytes) -> Message:
    """Also reads the start of a message that an error quotes."""
    try:
        kind, oldest, newest, to_id, from_id = _HEADER.unpack_from(data)
        return Message(_KINDS[kind], to_id, from_id, {}, (oldest, newest))
    except (struct.error, KeyError):
        raise Malformed("the header is cut short, or its kind is unknown") from None


def parse(data: bytes) -> Message:
    message = parse_header(data)
    fields, at, end, last_tag = message.fields, _HEADER.size, len(data), -1
    while at < end:
        start = at + _FIELD_SIZE
        if start > end:
            raise Malformed("a field is cut short")
        tag, length = _FIELD.unpack_from(data, at)
        at = start + length
        # One order, and no repeats: a message has a single encoding, so its transcript can be rebuilt.
        if at > end or tag <= last_tag:
            raise Malformed("a field is cut short or out of order")
        fields[tag], last_tag = data[start:at], tag
    return message


def clip(text: str) -> bytes:
    return text.encode(errors="replace")[:MAX_TEXT]


def rejection(reason: Reason, text: str = "") -> dict[int, bytes]:
    return {Field.REASON: bytes([reason]), Field.TEXT: clip(text)}
