"""Each library at its best settings, behind one interface.

The timed loops are written out for each library, so that no wrapper stands between a loop and its calls.
Small messages are compared whole. Of a large one the loop compares both ends, and `drain` returns the last
for a full comparison, because comparing all of each would take as long as moving it.
"""

import contextlib
import itertools
import os
import select
import socket
from time import perf_counter_ns

BATCH = 256
EDGE = 16


class Corrupt(Exception):
    """What arrived is not what was sent."""


class Channel:
    """One end. Rank 1 listens on `host` and calls `announce` with its address; rank 0 dials `address`.

    A subclass sets `send` and `recv`, or overrides the loops that use them.
    """

    #: The distribution whose version is reported.
    package = None

    def tell(self, word):
        """Send eight bytes, outside the timed loops."""
        self.send(word)

    def hear(self):
        return self.recv()

    def ping(self, messages):
        """Returns the time before the first round trip and after each."""
        send, recv, clock = self.send, self.recv, perf_counter_ns
        times = [clock()]
        stamp = times.append
        for message in messages:
            send(message)
            if recv() != message:
                raise Corrupt
            stamp(clock())
        return times

    def pong(self, count, size):
        send, recv = self.send, self.recv
        for _ in range(count):
            send(recv())

    def pour(self, messages):
        send = self.send
        for message in messages:
            send(message)

    def pour_large(self, messages):
        self.pour(messages)

    def sip(self, messages, size):
        recv = self.recv
        for message in messages:
            if recv() != message:
                raise Corrupt

    def drain(self, edges, buffer):
        recv_into, size = self.recv_into, len(buffer)
        for head, tail in edges:
            if recv_into(buffer) != size or buffer[:EDGE] != head or buffer[-EDGE:] != tail:
                raise Corrupt
        return buffer


class Burstwire(Channel):
    """Default settings."""

    package = "burstwire"

    def __init__(self, link, host, address, announce):
        import burstwire as bw

        if address is None:
            listener = bw.listen(f"{host}:0")
            announce(listener.address)
            self.conn = listener.accept()
        else:
            self.conn = bw.connect(address)
        expected = "shm" if link == "host" else "udp"
        if self.conn.transport != expected:
            raise RuntimeError(f"burstwire chose {self.conn.transport}, not {expected}: {self.conn.stats()}")
        self.send, self.recv, self.recv_into = self.conn.send, self.conn.recv, self.conn.recv_into
        self.close = self.conn.close

    def pour_batches(self, batch, count):
        send_many = self.conn.send_many
        for _ in range(count // len(batch)):
            send_many(batch)

    def sip_batches(self, batch, count):
        recv_many, twice, length, done = self.conn.recv_many, batch * 2, len(batch), 0
        while done < count:
            received = recv_many(length)
            start = done % length
            if received != twice[start : start + len(received)]:
                raise Corrupt
            done += len(received)


class Mpi(Channel):
    """The buffer calls `Send` and `Recv`, over Open MPI's shared memory, each rank bound to a core."""

    package = "mpi4py"

    def __init__(self, link, host, address, announce):
        import mpi4py

        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self.world, self.close = MPI.COMM_WORLD, MPI.Finalize
        self.other = 1 - self.world.rank

    def tell(self, word):
        self.world.Send(word, self.other)

    def hear(self):
        word = bytearray(8)
        self.world.Recv(word, self.other)
        return word

    def ping(self, messages):
        send, recv, clock = self.world.Send, self.world.Recv, perf_counter_ns
        first = next(messages)
        buffer, times = bytearray(len(first)), [clock()]
        stamp = times.append
        for message in itertools.chain([first], messages):
            send(message, 1)
            recv(buffer, 1)
            if buffer != message:
                raise Corrupt
            stamp(clock())
        return times

    def pong(self, count, size):
        send, recv, buffer = self.world.Send, self.world.Recv, bytearray(size)
        for _ in range(count):
            recv(buffer, 0)
            send(buffer, 0)

    def pour(self, messages):
        send = self.world.Send
        for message in messages:
            send(message, 1)

    def sip(self, messages, size):
        recv, buffer = self.world.Recv, bytearray(size)
        for message in messages:
            recv(buffer, 0)
            if buffer != message:
                raise Corrupt

    def drain(self, edges, buffer):
        recv = self.world.Recv
        for head, tail in edges:
            recv(buffer, 0)
            if buffer[:EDGE] != head or buffer[-EDGE:] != tail:
                raise Corrupt
        return buffer


class Zmq(Channel):
    """PAIR sockets, over ipc on one host. Unpinned, as its I/O threads need the other core.

    Large messages are not copied on either side: the reader uses the library's frame, not its own buffer.
    """

    package = "pyzmq"

    def __init__(self, link, host, address, announce):
        import zmq

        self.context = zmq.Context()
        # Small messages go fastest with no high-water mark, and large ones with the default.
        sockets = small, large = self.context.socket(zmq.PAIR), self.context.socket(zmq.PAIR)
        small.hwm = 0
        if address is None:
            for number, each in enumerate(sockets):
                each.bind(f"ipc://@bench-{os.getpid()}-{number}" if link == "host" else f"tcp://{host}:*")
            announce(" ".join(each.last_endpoint.decode() for each in sockets))
        else:
            for each, endpoint in zip(sockets, address.split(), strict=True):
                each.connect(endpoint)
        # The compiled method, without the Python frame that `zmq.Socket.send` adds.
        self.send, self.send_large = (zmq.backend.Socket.send.__get__(each) for each in sockets)
        self.recv, self.recv_large = small.recv, large.recv

    def pour_large(self, messages):
        send = self.send_large
        for message in messages:
            send(message, 0, False)

    def drain(self, edges, buffer):
        recv, size = self.recv_large, len(buffer)
        for head, tail in edges:
            view = recv(0, False).buffer
            if len(view) != size or view[:EDGE] != head or view[-EDGE:] != tail:
                raise Corrupt
        return view

    def close(self):
        self.context.destroy(linger=5000)


class Tcp(Channel):
    """A blocking socket with no framing. Streams use Nagle's algorithm, a buffered reader and cubic."""

    def __init__(self, link, host, address, announce):
        if address is None:
            with socket.create_server((host, 0)) as listener:
                announce(f"{host}:{listener.getsockname()[1]}")
                self.socket = listener.accept()[0]
        else:
            self.socket = socket.create_connection(address.split(":"))
        with contextlib.suppress(OSError):  # The system may not offer it.
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        self._no_delay(True)
        self.send, self.close = self.socket.sendall, self.socket.close

    def _no_delay(self, on):
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, on)

    def hear(self):
        return self.socket.recv(8, socket.MSG_WAITALL)

    def ping(self, messages):
        send, recv, clock, whole = self.send, self.socket.recv, perf_counter_ns, int(socket.MSG_WAITALL)
        times = [clock()]
        stamp = times.append
        for message in messages:
            send(message)
            if recv(len(message), whole) != message:
                raise Corrupt
            stamp(clock())
        return times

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

    def __init__(self, link, host, address, announce):
        super().__init__(link, host, address, announce)
        # Two spinners that land on one core take a time slice for each message.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[0 if address else 1 % len(cores)]])

    def _poller(self):
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return poller.poll

    def ping(self, messages):
        send, recv, clock, whole = self.send, self.socket.recv, perf_counter_ns, int(socket.MSG_WAITALL)
        poll, times = self._poller(), [clock()]
        stamp = times.append
        for message in messages:
            send(message)
            while not poll(0):
                pass
            if recv(len(message), whole) != message:
                raise Corrupt
            stamp(clock())
        return times

    def pong(self, count, size):
        send, recv, poll, whole = self.send, self.socket.recv, self._poller(), int(socket.MSG_WAITALL)
        for _ in range(count):
            while not poll(0):
                pass
            send(recv(size, whole))


LIBRARIES = {"burstwire": Burstwire, "mpi4py": Mpi, "pyzmq": Zmq, "tcp": Tcp, "tcp-polled": PolledTcp}
