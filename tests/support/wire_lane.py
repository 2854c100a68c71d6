"""The lane of a client over UDP, written from docs/internals/wire.md. It shares no code with the library."""

import functools
import socket
import struct

from tests.support import wire_tcp as tcp
from tests.support import wire_v1 as v1
from tests.support import wire_v2 as v2

#: What a client adds to its REQ.
WITH_TCP = {v1.PATHS: b"udp,tcp"}
CHUNK = 1 << 16

_checksum = functools.lru_cache(1)(v1.crc32c)


class Lane:
    def __init__(self, client, number=1):
        self.client, self.number, self.counter, self.written = client, number, 0, 0
        self.socket = socket.create_connection(client.socket.getpeername(), timeout=20)
        self.socket.sendall(tcp.GREETING)
        assert self.socket.recv(len(tcp.GREETING), socket.MSG_WAITALL) == tcp.GREETING

    def _seal(self, secret, counter, clear, hidden):
        if not secret:
            return clear + hidden
        key = v2.cipher(secret, b"lane %d" % self.number, counter)
        return clear + key.encrypt(counter.to_bytes(12), hidden, clear)

    def _hello(self, secret, id):
        clear = tcp.header(tcp.LANE, 28 if secret else 12) + struct.pack("<QI", id, self.number)
        return self._seal(secret, 0, clear, b"")

    def hello(self):
        return self._hello(self.client.sending, self.client.remote_id)

    def open(self, hello=None):
        """Returns whether the listener has taken the socket."""
        self.socket.sendall(hello or self.hello())
        expected = self._hello(self.client.receiving, self.client.id)
        with self.socket.makefile("rb", buffering=0) as file:
            try:
                return file.read(len(expected)) == expected
            except ConnectionResetError:
                return False

    def offer(self, data):
        """The two records that offer `data`, and the bytes that go on the socket."""
        payload = struct.pack("<QII", self.written, self.counter + 1, self.number)
        chunks = []
        for start in range(0, len(data), CHUNK):
            self.counter += 1
            chunks.append(self._seal(self.client.sending, self.counter, b"", data[start : start + CHUNK]))
        if not self.client.sending:
            chunks.append(struct.pack("<I", _checksum(data)))
        self.written += sum(map(len, chunks))
        return v1.record(v1.OFFER, payload, len(data)) + v1.record(v1.MARK), b"".join(chunks)

    def was_taken(self):
        """Waits for the answer to the offer that ends the client's stream."""
        for kind, flags, body in self.client.packets():
            if kind == v1.ACK or (kind == v1.DATA and flags & 0x10):
                consumed = struct.unpack_from("<Q", body, 24 if kind == v1.DATA else 8)[0]
                if consumed >= self.client.offset - 8:
                    return consumed == self.client.offset
