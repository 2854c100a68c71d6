"""The interface that every library is measured through.

The timed loops are written out for each library, so that no wrapper stands between a loop and its calls.
Small messages are compared whole. Of a large one the loop compares both ends, and `drain` returns the last
for a full comparison, because comparing all of each would take as long as moving it.
"""

import os
from collections.abc import Callable
from time import perf_counter_ns
from typing import NamedTuple

BATCH = 256
EDGE = 16


class Corrupt(Exception):
    """What arrived is not what was sent."""


class End(NamedTuple):
    """Rank 1 listens on `host` and calls `announce` with its address; rank 0 dials `address`."""

    same_host: bool
    host: str
    address: str | None
    announce: Callable[[str], None]
    #: How many connections the rows about many connections open.
    connections: int

    def pin(self):
        """Take a core each. Two spinners that land on one core need a time slice for each message."""
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[0 if self.address else 1 % len(cores)]])


class Channel:
    """One end. A subclass sets `send`, `recv` and `recv_into`, or overrides the loops that use them."""

    def prepare(self, size):
        """Called on both ends before each workload."""

    def tell(self, word):
        """Send eight bytes, outside the timed loops."""
        self.send(word)

    def hear(self):
        return self.recv()

    def ping(self, messages, stamp):
        """Calls `stamp` with the time after each round trip."""
        send, recv, clock = self.send, self.recv, perf_counter_ns
        for message in messages:
            send(message)
            if recv() != message:
                raise Corrupt
            stamp(clock())

    def pong(self, count, size):
        send, recv = self.send, self.recv
        for _ in range(count):
            send(recv())

    def ping_large(self, messages, buffer, stamp):
        """As `ping`, into a buffer. `messages` gives each with its head and tail."""
        send, recv_into, size, clock = self.send, self.recv_into, len(buffer), perf_counter_ns
        for message, head, tail in messages:
            send(message)
            if recv_into(buffer) != size or buffer[:EDGE] != head or buffer[-EDGE:] != tail:
                raise Corrupt
            stamp(clock())

    def pong_large(self, count, buffer):
        send, recv_into = self.send, self.recv_into
        for _ in range(count):
            recv_into(buffer)
            send(buffer)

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

    def drain_bytes(self, edges, size):
        """As `drain`, with `recv_large`, which returns each message in new memory."""
        recv = self.recv_large
        for head, tail in edges:
            message = recv()
            if len(message) != size or message[:EDGE] != head or message[-EDGE:] != tail:
                raise Corrupt
        return message
