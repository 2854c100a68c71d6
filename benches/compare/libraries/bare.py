"""The physical limits. The loops are in bare.c, and this only sets up their memory and sockets."""

import ctypes
import hashlib
import mmap
import os
import socket
import subprocess
from pathlib import Path

from benches.compare.libraries.channel import BATCH, Corrupt
from benches.compare.libraries.sockets import Tcp

SOURCE = Path(__file__).with_suffix(".c")
UDP_SEGMENT, UDP_GRO = 103, 104
#: The payload of a 1500-byte packet, and the most of those that one call may send.
DATAGRAM = 1472
TRAIN = 44 * DATAGRAM


def build():
    """The path of the compiled loops."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    target = SOURCE.parents[3] / "build" / f"bare-{digest}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-O2", "-Wall", "-shared", "-fPIC", "-o", partial, SOURCE], check=True)
        partial.replace(target)
    return target


class Bare(Tcp):
    """Two pinned processes with a shared word. `run` does this end's half of `count` messages."""

    #: The messages that cross for each one counted.
    crossings = 1

    def __init__(self, end):
        super().__init__(end)
        end.pin()
        self.rank, self.loops = int(end.address is None), ctypes.CDLL(build())
        own = os.memfd_create("bare")
        os.ftruncate(own, mmap.PAGESIZE)
        pid, fd = self.swap(os.getpid()), self.swap(own)
        shared = own if self.rank else os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR)
        self.word = ctypes.byref(ctypes.c_long.from_buffer(mmap.mmap(shared, mmap.PAGESIZE)))

    def swap(self, number):
        self.tell(number.to_bytes(8))
        return int.from_bytes(self.hear())

    def prepare(self, size):
        self.size, self.buffer = size, ctypes.create_string_buffer(size)

    def call(self, name, *arguments):
        arguments = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
        if code := getattr(self.loops, name)(*arguments):
            raise OSError(code, f"{name}: {os.strerror(code)}")

    def received(self):
        """The last message, on the end that has one to show."""
        return None


class Memcpy(Bare):
    """One copy, by one core."""

    def run(self, count, messages):
        if self.rank == 0:
            self.call("copy", count, self.buffer, *messages, self.size)

    def received(self):
        return self.buffer.raw if self.rank == 0 else None


class Check(Bare):
    """The reader's comparison of each batch with what was sent, and nothing else."""

    def run(self, count, messages):
        if self.rank == 0:
            sent = messages * (BATCH // len(messages))
            received, twice = [bytes(bytearray(message)) for message in sent], sent * 2
            for done in range(0, count, BATCH):
                length = min(BATCH, count - done)
                if (received if length == BATCH else received[:length]) != twice[:length]:
                    raise Corrupt


class CacheLine(Bare):
    """One word, passed between two spinning cores."""

    crossings = 2

    def run(self, count, messages):
        self.call("bounce", count, self.word, self.rank)


class Udp(Bare):
    def __init__(self, end):
        super().__init__(end)
        self.udp = socket.socket(type=socket.SOCK_DGRAM)
        self.udp.bind((end.host, 0))
        self.udp.connect((self.socket.getpeername()[0], self.swap(self.udp.getsockname()[1])))


class UdpPolled(Udp):
    """One datagram each way, with both ends spinning on `recv`."""

    crossings = 2

    def run(self, count, messages):
        self.call("echo", count, self.udp.fileno(), self.buffer, self.size, self.rank)


class UdpTrains(Udp):
    """`UDP_SEGMENT` and `UDP_GRO`, straight between the two buffers: no header, checksum or ack."""

    def __init__(self, end):
        super().__init__(end)
        self.udp.setsockopt(socket.SOL_UDP, UDP_SEGMENT, DATAGRAM)
        self.udp.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
        for option in socket.SO_RCVBUF, socket.SO_SNDBUF:
            self.udp.setsockopt(socket.SOL_SOCKET, option, 4 << 20)
        # Well inside the reader's buffer, since nothing would resend a lost datagram.
        self.window = self.swap(self.udp.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)) // 4

    def run(self, count, messages):
        if self.rank == 0:
            self.call("pour", count, self.udp.fileno(), *messages, self.size, TRAIN, self.word, self.window)
        else:
            self.call("drain", count, self.udp.fileno(), self.buffer, self.size, self.word)

    def received(self):
        return self.buffer.raw if self.rank == 1 else None
