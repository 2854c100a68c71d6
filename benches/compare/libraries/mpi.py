"""mpi4py on Open MPI."""

import itertools
from time import perf_counter_ns

from benches.compare.libraries.channel import BATCH, EDGE, Channel, Corrupt

#: The sends in flight, as in the OSU benchmarks.
WINDOW = 64


class Mpi(Channel):
    """The buffer calls `Send` and `Recv`, over Open MPI's shared memory, each rank bound to a core."""

    def __init__(self, end):
        import mpi4py

        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self.world, self.close = MPI.COMM_WORLD, MPI.Finalize
        self.other = 1 - self.world.rank
        self.start_all, self.wait_all = MPI.Prequest.Startall, MPI.Request.Waitall

    def tell(self, word):
        self.world.Send(word, self.other)

    def hear(self):
        word = bytearray(8)
        self.world.Recv(word, self.other)
        return word

    def ping(self, messages, stamp):
        send, recv, clock = self.world.Send, self.world.Recv, perf_counter_ns
        buffer = bytearray(len(messages[0]))
        for message in messages:
            send(message, 1)
            recv(buffer, 1)
            if buffer != message:
                raise Corrupt
            stamp(clock())

    def pong(self, count, size):
        send, recv, buffer = self.world.Send, self.world.Recv, bytearray(size)
        for _ in range(count):
            recv(buffer, 0)
            send(buffer, 0)

    def ping_large(self, messages, buffer, stamp):
        send, recv, clock = self.world.Send, self.world.Recv, perf_counter_ns
        for message, head, tail in messages:
            send(message, 1)
            recv(buffer, 1)
            if buffer[:EDGE] != head or buffer[-EDGE:] != tail:
                raise Corrupt
            stamp(clock())

    def pong_large(self, count, buffer):
        send, recv = self.world.Send, self.world.Recv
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


class Isend(Mpi):
    """A window of `Isend`s. The reader still takes each message into its one buffer, which stays in cache."""

    def pour(self, messages):
        isend = self.world.Isend
        for first in range(0, len(messages), WINDOW):
            self.wait_all([isend(message, 1) for message in messages[first : first + WINDOW]])


class Persistent(Mpi):
    """Windows of persistent requests on both sides, each started and awaited by one call."""

    def prepare(self, size):
        # Each receive in flight needs a buffer of its own, and many long ones would outgrow the cache.
        self.buffers = [bytearray(b"\1") * size for _ in range(min(WINDOW, max(2, (1 << 20) // size)))]

    def _windows(self, init, buffers, count):
        """Moves `count` messages through `buffers` in turn. Yields the bounds of each finished window."""
        requests, width = [init(buffer, self.other) for buffer in buffers], len(self.buffers)
        windows = itertools.cycle([requests[at : at + width] for at in range(0, len(requests), width)])
        for first, window in zip(range(0, count, width), windows, strict=False):
            self.start_all(window := window[: count - first])
            self.wait_all(window)
            yield first, first + len(window)
        for request in requests:
            request.Free()

    def pour(self, messages):
        # The messages repeat after `BATCH` at the latest.
        for _ in self._windows(self.world.Send_init, messages[:BATCH], len(messages)):
            pass

    def sip(self, messages, size):
        for first, end in self._windows(self.world.Recv_init, self.buffers, len(messages)):
            if self.buffers[: end - first] != messages[first:end]:
                raise Corrupt

    def drain(self, edges, buffer):
        for first, end in self._windows(self.world.Recv_init, self.buffers, len(edges)):
            for (head, tail), buffer in zip(edges[first:end], self.buffers, strict=False):
                if buffer[:EDGE] != head or buffer[-EDGE:] != tail:
                    raise Corrupt
        return buffer
