"""The measurements. Rank 0 leads and keeps the time, and rank 1 follows."""

import collections
import itertools
import random
import time

from benches.compare.libraries.channel import BATCH, EDGE, Corrupt


def tell(channel, number):
    channel.tell(number.to_bytes(8, "little"))


def hear(channel):
    return int.from_bytes(channel.hear(), "little")


def repeated(items, count):
    turns = items * (count // len(items) + 1)
    del turns[count:]
    return turns


def payload(seed, size):
    """Random bytes. A long one repeats a block of odd length, so a misplaced piece still shows."""
    block = random.Random(seed).randbytes(min(size, 65537))
    return (block * -(-size // len(block)))[:size]


class Workload:
    """`lead` and `follow` each do their half of `count` messages."""

    #: How many different messages take turns, so that a lost or repeated one shows.
    variety = BATCH
    #: `count` is a multiple of this.
    step = 1
    #: The messages that cross for each one counted.
    crossings = 1
    #: Workloads that leave connections open name a pair of processes, apart from the other workloads'.
    crowd = ""
    #: Its count is the number of connections.
    opens = False

    def __init__(self, channel, size):
        self.channel, self.size = channel, size
        self.messages = [payload(seed, size) for seed in range(self.variety)]

    def prepare(self, count):
        """Called on both ranks before the clock starts."""
        self.turns = repeated(self.messages, count)

    def verify(self, count):
        """Rank 1's checks that are too slow for the timed part."""

    def verify_lead(self, count):
        """The same for rank 0."""

    def check_last(self, last, count):
        if last != self.messages[(count - 1) % self.variety]:
            raise Corrupt

    def figures(self, count, seconds):
        return {"million_per_s": count / seconds / 1e6, "gb_per_s": count * self.size / seconds / 1e9}


class PingPong(Workload):
    """Latency is half a round trip."""

    crossings = 2

    def prepare(self, count):
        super().prepare(count)
        # Each time takes the memory of an old one. A growing list would fault in a page at about every
        # hundredth round trip, and that would be the 99th percentile.
        now = time.perf_counter_ns()
        self.times = collections.deque(range(now, now + count + 1), count + 1)

    def lead(self, count):
        self.times.append(time.perf_counter_ns())
        self.ping(self.times.append)

    def ping(self, stamp):
        self.channel.ping(self.turns, stamp)

    def follow(self, count):
        self.channel.pong(count, self.size)

    def figures(self, count, seconds):
        trips = sorted(end - start for start, end in itertools.pairwise(self.times))
        p50, p99 = trips[count // 2] / 1000, trips[count * 99 // 100] / 1000
        return {"p50_us": p50 / 2, "p99_us": p99 / 2, "trip_p50_us": p50, "trip_p99_us": p99}


class LargePingPong(PingPong):
    """Into buffers that both ends keep."""

    variety = 2

    def __init__(self, channel, size):
        super().__init__(channel, size)
        self.edged = [(message, message[:EDGE], message[-EDGE:]) for message in self.messages]
        self.buffer = bytearray(size)

    def prepare(self, count):
        super().prepare(count)
        self.turns = repeated(self.edged, count)

    def ping(self, stamp):
        self.channel.ping_large(self.turns, self.buffer, stamp)

    def follow(self, count):
        self.channel.pong_large(count, self.buffer)

    def verify_lead(self, count):
        self.check_last(self.buffer, count)


class Stream(Workload):
    """One call for each message on both sides."""

    def lead(self, count):
        self.channel.pour(self.turns)

    def follow(self, count):
        self.channel.sip(self.turns, self.size)


class Batches(Workload):
    step = BATCH

    def prepare(self, count):
        """The one batch is sent again and again."""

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

    def prepare(self, count):
        super().prepare(count)
        self.expected = repeated(self.edges, count)

    def lead(self, count):
        self.channel.pour_large(self.turns)

    def follow(self, count):
        self.last = self.channel.drain(self.expected, self.buffer)

    def verify(self, count):
        self.check_last(bytes(self.last), count)


class BulkBytes(Bulk):
    """Each message arrives in new memory."""

    def follow(self, count):
        self.last = self.channel.drain_bytes(self.expected, self.size)


class SelectedBulk(Bulk):
    """The reader waits in a `Selector` before each receive."""

    def follow(self, count):
        self.expected = self.channel.when_selected(self.expected)
        super().follow(count)


class SelectedBulkBytes(SelectedBulk, BulkBytes):
    """Through a `Selector`, and into a new `bytes`."""


class Connect(Workload):
    """Each message is echoed on a new connection, which stays open."""

    crowd, opens = "in turn", True
    at_once = 1

    def lead(self, count):
        self.channel.open_many([self.turns[first :: self.at_once] for first in range(self.at_once)])

    def follow(self, count):
        self.channel.serve_many(count, self.size)

    def figures(self, count, seconds):
        return {"per_s": count / seconds}


class ConnectMany(Connect):
    crowd, at_once = "at once", 32


class Select(PingPong):
    """Both ends wait in a `Selector`."""

    def __init__(self, channel, size):
        super().__init__(channel, size)
        channel.watch(crowded=bool(self.crowd))

    def ping(self, stamp):
        self.channel.ping_selecting(self.turns, stamp)

    def follow(self, count):
        self.channel.pong_selecting(count)


class CrowdedSelect(Select):
    """The selectors also hold idle connections: those that `Connect` left, which saves opening them twice."""

    crowd = Connect.crowd


class Idle(Workload):
    """For `count` milliseconds, rank 0 sleeps and rank 1 waits for a message."""

    def lead(self, count):
        time.sleep(count / 1000)
        tell(self.channel, 0)

    def follow(self, count):
        hear(self.channel)

    def figures(self, count, seconds):
        return {"cpu_us": None}


class Bare(Workload):
    """A physical limit. Its latency is a mean, since reading the clock would take as long as a message."""

    variety = 2

    def __init__(self, channel, size):
        super().__init__(channel, size)
        self.crossings = channel.crossings

    def prepare(self, count):
        """The loops take their own turns."""

    def lead(self, count):
        self.channel.run(count, self.messages)

    def verify(self, count):
        if (last := self.channel.received()) is not None:
            self.check_last(last, count)

    follow, verify_lead = lead, verify

    def figures(self, count, seconds):
        return super().figures(count, seconds) | {"p50_us": seconds / count / 2 * 1e6}


WORKLOADS = {
    "pingpong": PingPong,
    "pingpong-large": LargePingPong,
    "stream": Stream,
    "batches": Batches,
    "bulk": Bulk,
    "bulk-bytes": BulkBytes,
    "bulk-selected": SelectedBulk,
    "bulk-bytes-selected": SelectedBulkBytes,
    "connect": Connect,
    "connect-32": ConnectMany,
    "select": Select,
    "select-crowded": CrowdedSelect,
    "idle": Idle,
    "bare": Bare,
}


def lead(workload, seconds, count=None):
    """Warm up, then time `count` messages, or as many as take about `seconds`."""
    if count:
        _lead_once(workload, min(count, 20))
    else:
        count = _calibrate(workload, seconds)
    elapsed, cpu = _lead_once(workload, count)
    tell(workload.channel, 0)
    usage = {"cpu_us": cpu / (count * workload.crossings) * 1e6, "cpu_percent": 100 * cpu / elapsed}
    return usage | {"count": count} | workload.figures(count, elapsed)


def _calibrate(workload, seconds):
    # The first run pays for page faults and cold windows, so its time says nothing.
    _lead_once(workload, count := 2 * workload.step)
    while (elapsed := _lead_once(workload, count)[0]) < seconds / 10:
        count *= 3
    return max(4, round(count * seconds / elapsed / workload.step)) * workload.step


def _lead_once(workload, count):
    """The time until rank 1 has everything, and the CPU time of all threads of both processes."""
    channel = workload.channel
    workload.prepare(count)
    tell(channel, count)
    hear(channel)
    cpu, start = time.process_time(), time.perf_counter()
    workload.lead(count)
    their_cpu_ns = hear(channel)
    taken = time.perf_counter() - start, time.process_time() - cpu + their_cpu_ns / 1e9
    workload.verify_lead(count)
    return taken


def follow(workload):
    channel = workload.channel
    while count := hear(channel):
        workload.prepare(count)
        tell(channel, 0)
        cpu = time.process_time_ns()
        workload.follow(count)
        tell(channel, time.process_time_ns() - cpu)
        workload.verify(count)
