"""mpi4py on Open MPI."""

from time import perf_counter_ns

from benches.compare.libraries.channel import EDGE, Channel, Corrupt


class Mpi(Channel):
    """The buffer calls `Send` and `Recv`, over Open MPI's shared memory, each rank bound to a core."""

    def __init__(self, end):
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
