"""A client of wire version 1 on a bare socket, written from docs/internals/wire.md.

It shares no code with the library, so it also stands for the first release: later ones must talk to it.
"""

import hmac
import os
import socket
import struct

CONTROL, DATA, ACK, PING, PONG, RESET = range(1, 7)
REQ, CHALLENGE, REP, RTU, REJ, DREQ, DREP = range(1, 8)
TERMS, PATHS, HOST, PRIVATE_DATA, PASSED_OVER, REASON, TEXT = range(1, 8)
COOKIE, PROOF = 254, 255
WHOLE, BEGIN, PART, ABORT, END, OFFER, MARK = range(1, 8)


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


# A client answers no ping while it works out a checksum. Bit by bit, a long one can outlast `peer_timeout`.
_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC_TABLE[crc & 0xFF ^ byte]
    return crc ^ 0xFFFFFFFF


def record(kind, payload=b"", length=None):
    header = (len(payload) if length is None else length) << 8 | kind
    return struct.pack("<Q", header) + payload + bytes(-len(payload) % 8)


def message(kind, to_id, from_id, fields, versions=(1, 1)):
    body = b"".join(struct.pack("<BH", tag, len(value)) + value for tag, value in sorted(fields.items()))
    return struct.pack("<BBBQQ", kind, *versions, to_id, from_id) + body


def proof(secret, role, *parts):
    return hmac.digest(secret, role + b"".join(struct.pack("<H", len(p)) + p for p in parts), "sha256")


class Client:
    transport = b"udp"
    #: The secrets of an encrypted connection.
    sending = receiving = None

    def __init__(self, address, *, secret=None, private_data=b"", extra_fields=None, versions=(1, 1)):
        host, port = address.rsplit(":", 1)
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.connect((host, int(port)))
        self.socket.settimeout(20)
        self.secret, self.versions = secret, versions
        self.id, self.remote_id, self.cookie = int.from_bytes(os.urandom(8)), 0, None
        terms = struct.pack("<8sIQQIH", os.urandom(8), 0, 1 << 20, 1 << 40, 512, 0)
        self.fields = {TERMS: terms, PATHS: self.transport, PRIVATE_DATA: private_data} | (extra_fields or {})
        self.number = self.offset = 0

    def send(self, kind, id, body):
        rest = struct.pack("<BBHQ", 1, kind, 0, id) + body
        self.socket.send(struct.pack("<I", crc32c(rest)) + rest)

    def packets(self):
        """Yields (kind, flags, body), and answers pings."""
        while True:
            packet = self.socket.recv(65536)
            crc, version, kind, _, _ = struct.unpack_from("<IBBHQ", packet)
            assert (crc, version) == (crc32c(packet[4:]), 1)
            if kind == PING:
                self.send(PONG, self.remote_id, struct.pack("<I", len(packet)))
            yield kind & 0x0F, kind & 0xF0, packet[16:]

    def say(self, kind, fields=None):
        self.send(CONTROL, 0, message(kind, self.remote_id, self.id, fields or {}))

    def hear(self, *, skipping=()):
        """The next control message, as (kind, sender's id, fields)."""
        for kind, _, body in self.packets():
            if kind == CONTROL and body[0] not in skipping:
                fields, at = {}, 19
                while at < len(body):
                    tag, length = struct.unpack_from("<BH", body, at)
                    fields[tag], at = body[at + 3 : at + 3 + length], at + 3 + length
                return body[0], struct.unpack_from("<Q", body, 11)[0], fields

    def transcript(self):
        return message(REQ, 0, self.id, self.fields, self.versions)

    def request(self):
        fields = self.fields
        if self.cookie:
            fields = fields | {COOKIE: self.cookie}
            if self.secret:
                fields[PROOF] = proof(self.secret, b"burstwire client", self.transcript(), self.cookie)
        self.send(CONTROL, 0, message(REQ, 0, self.id, fields, self.versions))

    def ask(self):
        """Goes as far as the REP or REJ, and returns that."""
        self.request()
        kind, _, fields = self.hear()
        assert kind == CHALLENGE
        self.cookie = fields[COOKIE]
        self.request()
        kind, self.remote_id, fields = self.hear()
        return kind, fields

    def connect(self):
        kind, fields = self.ask()
        assert kind == REP, fields
        self.say(RTU, {PATHS: self.transport})
        return fields

    def write(self, stream):
        self.send(DATA | 0x20, self.remote_id, struct.pack("<QQ", self.number, self.offset) + stream)
        self.number, self.offset = self.number + 1, self.offset + len(stream)

    def sync(self):
        """Returns the control messages that came before the manager had handled all that we have sent."""
        self.send(CONTROL, 0, message(DREQ, 1, 2, {}))
        heard = []
        while (answer := self.hear())[:2] != (DREP, 1):
            heard.append(answer[0])
        return heard
