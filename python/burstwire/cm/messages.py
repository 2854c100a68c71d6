"""The messages of the handshake, little-endian. `docs/wire.md` describes them."""

import struct
from enum import IntEnum
from typing import NamedTuple

#: The oldest and the newest wire version that this release speaks.
VERSIONS = (1, 1)
MAX_PRIVATE_DATA = 512
MAX_TEXT = 400
LEAST_WINDOW = 4096
LEAST_MTU = 256

_HEADER = struct.Struct("<BBBQQ")
_FIELD = struct.Struct("<BH")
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
    RC_REQ = 10
    RC_REP = 11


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
    #: The sender's UD queue pair.
    FABRIC = 8
    #: The sender's RC queue pair, and in an RC_REP the one that asked.
    LANE = 9
    ANSWERS = 10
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


class Message(NamedTuple):
    kind: Kind
    #: The connection's id at the receiver, or 0 if that is not known, and at the sender.
    to_id: int
    from_id: int
    fields: dict[int, bytes]
    versions: tuple[int, int] = VERSIONS

    def pack(self) -> bytes:
        fields = (_FIELD.pack(tag, len(value)) + value for tag, value in sorted(self.fields.items()))
        return _HEADER.pack(self.kind, *self.versions, self.to_id, self.from_id) + b"".join(fields)

    def transcript(self) -> bytes:
        """What a proof covers: everything, known to us or not, but the cookie and the proof."""
        fields = {tag: value for tag, value in self.fields.items() if tag < Field.COOKIE}
        return self._replace(fields=fields).pack()

    def get(self, field: Field) -> bytes:
        return self.fields.get(field, b"")

    def text(self, field: Field) -> str:
        """A peer's words, made safe for a log or a terminal."""
        text = self.get(field).decode(errors="replace")
        return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)

    def terms(self) -> Terms:
        value = self.get(Field.TERMS)
        if len(value) < _TERMS.size:
            raise Malformed("the limits are missing")
        terms = Terms(*_TERMS.unpack_from(value))
        if terms.window < LEAST_WINDOW or terms.mtu < LEAST_MTU or terms.max_message_size < 1:
            raise Malformed("a limit is below its minimum")
        if len(self.get(Field.PRIVATE_DATA)) > MAX_PRIVATE_DATA:
            raise Malformed("the private data is too long")
        return terms

    def shares_version(self) -> bool:
        return max(self.versions[0], VERSIONS[0]) <= min(self.versions[1], VERSIONS[1])


def parse_header(data: bytes) -> Message:
    """Also reads the start of a message that an error quotes."""
    try:
        kind, oldest, newest, to_id, from_id = _HEADER.unpack_from(data)
        return Message(Kind(kind), to_id, from_id, {}, (oldest, newest))
    except (struct.error, ValueError) as error:
        raise Malformed(str(error)) from None


def parse(data: bytes) -> Message:
    message, at, last_tag = parse_header(data), _HEADER.size, -1
    while at < len(data):
        if at + _FIELD.size > len(data):
            raise Malformed("a field is cut short")
        tag, length = _FIELD.unpack_from(data, at)
        at += _FIELD.size + length
        # One order, and no repeats: a message has a single encoding, so its transcript can be rebuilt.
        if at > len(data) or tag <= last_tag:
            raise Malformed("a field is cut short or out of order")
        message.fields[tag], last_tag = data[at - length : at], tag
    return message


def clip(text: str) -> bytes:
    return text.encode(errors="replace")[:MAX_TEXT]


def rejection(reason: Reason, text: str = "") -> dict[int, bytes]:
    return {Field.REASON: bytes([reason]), Field.TEXT: clip(text)}
