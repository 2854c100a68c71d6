"""The measurements. Rank 0 leads and keeps the time, and rank 1 follows."""

import itertools
import random
import time

from benches.compare.libraries import BATCH, EDGE, Corrupt


def tell(channel, number):
    channel.tell(number.to_bytes(8, "little"))


def hear(channel):
    return int.from_bytes(channel.hear(), "little")


def repeated(items, count):
    return itertools.islice(itertools.cycle(items), count)


class Workload:
    """`lead` and `follow` each do their half of `count` messages."""

    #: How many different messages take turns, so that a lost or repeated one shows.
    variety = BATCH
    #: `count` is a multiple of this.
    step = 1
    #: The messages that cross for each one counted.
    crossings = 1

    def __init__(self, channel, size):
        self.channel, self.size = channel, size
        self.messages = [random.Random(seed).randbytes(size) for seed in range(self.variety)]

    def verify(self, count):
        """Rank 1's checks that are too slow for the timed part."""

    def figures(self, count, seconds):
        return {"million_per_s": count / seconds / 1e6, "gb_per_s": count * self.size / seconds / 1e9}


class PingPong(Workload):
    """Latency is half a round trip."""

    crossings = 2

    def lead(self, count):
        self.times = self.channel.ping(repeated(self.messages, count))

    def follow(self, count):
        self.channel.pong(count, self.size)

    def figures(self, count, seconds):
        halves = sorted((end - start) / 2000 for start, end in itertools.pairwise(self.times))
        return {"p50_us": halves[count // 2], "p99_us": halves[count * 99 // 100]}


class Stream(Workload):
    """One call for each message on both sides."""

    def lead(self, count):
        self.channel.pour(repeated(self.messages, count))

    def follow(self, count):
        self.channel.sip(repeated(self.messages, count), self.size)


class Batches(Workload):
    step = BATCH

    def lead(self, count):
        self.channel.pour_batches(self.messages, count)

    def follow(self, count):
        self.channel.sip_batches(self.messages, count)


class Bulk(Workload):
    """Into a buffer that the reader keeps."""

    variety = 2

    def __init__(self, channel, size):
        super().__init__(channel, size)
        self.edges = [(message[:EDGE], message[-EDGE:]) for message in self.messages]
        self.buffer = bytearray(size)

    def lead(self, count):
        self.channel.pour_large(repeated(self.messages, count))

    def follow(self, count):
        self.last = self.channel.drain(repeated(self.edges, count), self.buffer)

    def verify(self, count):
        if bytes(self.last) != self.messages[(count - 1) % self.variety]:
            raise Corrupt


WORKLOADS = {"pingpong": PingPong, "stream": Stream, "batches": Batches, "bulk": Bulk}


def lead(workload, seconds):
    """Warm up with ever longer runs, then time one of about `seconds`."""
    count = 2 * workload.step
    while (elapsed := _lead_once(workload, count)[0]) < seconds / 8:
        count *= 3
    count = max(4, round(count * seconds / elapsed / workload.step)) * workload.step
    elapsed, cpu = _lead_once(workload, count)
    tell(workload.channel, 0)
    cpu_us = cpu / (count * workload.crossings) * 1e6
    return workload.figures(count, elapsed) | {"cpu_us": cpu_us, "count": count}


def _lead_once(workload, count):
    """The time until rank 1 has everything, and the CPU time of all threads of both processes."""
    channel = workload.channel
    tell(channel, count)
    hear(channel)
    cpu, start = time.process_time(), time.perf_counter()
    workload.lead(count)
    their_cpu_ns = hear(channel)
    return time.perf_counter() - start, time.process_time() - cpu + their_cpu_ns / 1e9


def follow(workload):
    channel = workload.channel
    while count := hear(channel):
        tell(channel, 0)
        cpu = time.process_time_ns()
        workload.follow(count)
        tell(channel, time.process_time_ns() - cpu)
        workload.verify(count)
