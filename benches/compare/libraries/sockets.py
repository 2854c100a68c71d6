"""The standard library's stream sockets."""

import contextlib
import os
import select
import socket
from time import perf_counter_ns

from benches.compare.libraries.channel import EDGE, Channel, Corrupt


class Tcp(Channel):
    """A blocking socket with no framing. Streams use Nagle's algorithm and a buffered reader."""

    def __init__(self, end, congestion=b"cubic"):
        self.socket = socket.socket()
        # Chosen after the handshake, it would keep the pacing of the system's default.
        if congestion:
            with contextlib.suppress(OSError):  # The system may not offer it.
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, congestion)
        if end.address is None:
            with self.socket as listener:
                listener.bind((end.host, 0))
                listener.listen()
                end.announce(f"{end.host}:{listener.getsockname()[1]}")
                self.socket = listener.accept()[0]
        else:
            host, port = end.address.split(":")
            self.socket.connect((host, int(port)))
        self._no_delay(True)
        self.send, self.close = self.socket.sendall, self.socket.close

    def _no_delay(self, on):
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, on)

    def hear(self):
        return self.socket.recv(8, socket.MSG_WAITALL)

    def ping(self, messages, stamp):
        send, recv, clock, whole = self.send, self.socket.recv, perf_counter_ns, int(socket.MSG_WAITALL)
        for message in messages:
            send(message)
            if recv(len(message), whole) != message:
                raise Corrupt
            stamp(clock())

    def pong(self, count, size):
        send, recv, whole = self.send, self.socket.recv, int(socket.MSG_WAITALL)
        for _ in range(count):
            send(recv(size, whole))

    def pour(self, messages):
        self._no_delay(False)
        super().pour(messages)
        self._no_delay(True)

    def sip(self, messages, size):
        # The sender waits for our answer after the last message, so this cannot read too far.
        with open(self.socket.fileno(), "rb", buffering=1 << 16, closefd=False) as reader:
            read = reader.read
            for message in messages:
                if read(size) != message:
                    raise Corrupt

    def drain(self, edges, buffer):
        recv_into, size, whole = self.socket.recv_into, len(buffer), int(socket.MSG_WAITALL)
        for head, tail in edges:
            if recv_into(buffer, size, whole) != size or buffer[:EDGE] != head or buffer[-EDGE:] != tail:
                raise Corrupt
        return buffer


class PolledTcp(Tcp):
    """Never sleeps. It spins on `poll`, which costs less than the exception of a failed `recv`."""

    def __init__(self, end):
        super().__init__(end)
        end.pin()

    def _poller(self):
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return poller.poll

    def ping(self, messages, stamp):
        send, recv, clock, whole = self.send, self.socket.recv, perf_counter_ns, int(socket.MSG_WAITALL)
        poll = self._poller()
        for message in messages:
            send(message)
            while not poll(0):
                pass
            if recv(len(message), whole) != message:
                raise Corrupt
            stamp(clock())

    def pong(self, count, size):
        send, recv, poll, whole = self.send, self.socket.recv, self._poller(), int(socket.MSG_WAITALL)
        for _ in range(count):
            while not poll(0):
                pass
            send(recv(size, whole))


class Unix(Tcp):
    """A blocking Unix stream socket."""

    def __init__(self, end):
        if end.address is None:
            name = f"bench-{os.getpid()}"
            with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as listener:
                end.announce(name)
                self.socket = listener.accept()[0]
        else:
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(f"\0{end.address}")
        self.send, self.close = self.socket.sendall, self.socket.close

    def _no_delay(self, on):
        """It never delays."""
