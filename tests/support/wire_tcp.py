"""Clients on a bare TCP socket, written from docs/internals/wire.md. They share no code with the library."""

import socket
import struct

from tests.support import wire_v1 as v1
from tests.support import wire_v2 as v2

GREETING = b"BURSTWIRE 1\r\n\r\n"
CONTROL, START, STREAM, LANE = range(1, 5)
STOP, STOP_SEEN, PING, RESET = 1, 2, 4, 8


def header(kind, length):
    return struct.pack("<I", length << 8 | kind)


class Framing:
    """Goes in front of a client for UDP, whose handshake it keeps."""

    def __init__(self, address, **options):
        super().__init__(address, **options)
        listener = self.socket.getpeername()
        self.socket.close()
        self.socket = socket.create_connection(listener, timeout=20)
        self.socket.sendall(GREETING)
        assert self.read(len(GREETING)) == GREETING
        self.sealed = self.opened = self.delivered = 0

    def read(self, length):
        data = b""
        while len(data) < length:
            if not (more := self.socket.recv(length - len(data))):
                raise EOFError
            data += more
        return data

    def frame(self, kind, clear=b"", hidden=b""):
        if kind == CONTROL or not self.sending:
            return header(kind, len(clear + hidden)) + clear + hidden
        clear = header(kind, len(clear + hidden) + 16) + clear
        counter, self.sealed = self.sealed, self.sealed + 1
        return clear + v2.cipher(self.sending, b"tcp", counter).encrypt(counter.to_bytes(12), hidden, clear)

    def next_frame(self):
        head = self.read(4)
        kind, body = head[0], self.read(int.from_bytes(head[1:], "little"))
        if kind == CONTROL or not self.receiving:
            return kind, body
        clear, counter = body[: 8 if kind == START else 0], self.opened
        self.opened += 1
        key = v2.cipher(self.receiving, b"tcp", counter)
        return kind, clear + key.decrypt(counter.to_bytes(12), body[len(clear) :], head + clear)

    def send(self, kind, id, body):
        self.socket.sendall(self.frame(CONTROL, body))

    def packets(self):
        while True:
            yield v1.CONTROL, 0, self.next_frame()[1]

    def start(self):
        self.socket.sendall(self.frame(START, struct.pack("<Q", self.remote_id)))
        while (frame := self.next_frame())[0] == CONTROL:
            pass
        assert frame == (START, struct.pack("<Q", self.id))

    def stream(self, records=b"", flags=0):
        return self.frame(STREAM, b"", struct.pack("<QQI", self.delivered, self.delivered, flags) + records)

    def write(self, records=b"", flags=0):
        self.socket.sendall(self.stream(records, flags))

    def statuses(self):
        """Yields (delivered, consumed, flags, records) for each frame."""
        while True:
            kind, body = self.next_frame()
            assert kind == STREAM
            self.delivered += len(body) - 20
            yield *struct.unpack_from("<QQI", body), body[20:]


class Client(Framing, v1.Client):
    transport = b"tcp"


class EncryptingClient(Framing, v2.Client):
    transport = b"tcp"
