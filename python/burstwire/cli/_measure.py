"""Both ends of the measurements of `perf`.

The client sends a record with the `test` and the message `size`, and the server answers with an empty record
when it is ready. Then come the messages, an empty message, and the server's record with their `count`.
Both ends derive the same cycle of payloads, so every byte is checked by one comparison per message.
"""

import bisect
import collections
import itertools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

import burstwire as bw
from burstwire.cli import _records
from burstwire.cli._common import Failure
from burstwire.errors import Closed

PROTOCOL = b"burstwire-perf/1"
LARGEST_SMALL, LARGEST_BULK = 1 << 16, 1 << 26

# Primes, so that stale data from an earlier lap of a ring does not pass for the expected payload.
_SMALL_CYCLE, _BULK_CYCLE = 251, 3
_WARM_UP_SHARE = 0.1


class Figures(NamedTuple):
    latency_p50_us: float
    latency_p99_us: float
    messages_per_second: float
    batched_messages_per_second: float
    bytes_per_second: float


def payloads(test: str, size: int) -> list[bytes]:
    generator = random.Random(size)
    return [generator.randbytes(size) for _ in range(_BULK_CYCLE if test == "bulk" else _SMALL_CYCLE)]


def measure(connection: "bw.Connection", size: int, bulk_size: int, seconds: float) -> Figures:
    """Run four tests of about `seconds` each against `serve`."""
    with _records.hearing_peer(connection):
        return Figures(
            *_latency(connection, size, seconds),
            _rate(connection, "single", size, seconds),
            _rate(connection, "batched", size, seconds),
            _rate(connection, "bulk", bulk_size, seconds) * bulk_size,
        )


def _begin(connection: "bw.Connection", test: str, size: int) -> None:
    _records.send(connection, test=test, size=size)
    _records.recv(connection)


def _end(connection: "bw.Connection", sent: int) -> None:
    connection.send(b"")
    received = _records.recv(connection).get("count")
    if received != sent:
        raise Failure(f"{sent} messages were sent, but {connection.peer} counted {received!r}")


def _latency(connection: "bw.Connection", size: int, seconds: float) -> tuple[float, float]:
    cycle = payloads("echo", size)
    _begin(connection, "echo", size)
    warm_up = _round_trips(connection, cycle, seconds * _WARM_UP_SHARE)
    histogram = _round_trips(connection, cycle, seconds * (1 - _WARM_UP_SHARE))
    _end(connection, warm_up.total() + histogram.total())
    return percentile(histogram, 0.5) / 2000, percentile(histogram, 0.99) / 2000


def _round_trips(connection: "bw.Connection", cycle: list[bytes], seconds: float) -> collections.Counter[int]:
    """How many round trips took each number of nanoseconds."""
    send, recv, clock = connection.send, connection.recv, time.perf_counter_ns
    histogram: collections.Counter[int] = collections.Counter()
    deadline = clock() + int(seconds * 1e9)
    while True:
        stamps = [clock()]
        for payload in cycle:
            send(payload)
            if recv() != payload:
                raise Failure(f"a message came back from {connection.peer} with the wrong contents")
            stamps.append(now := clock())
            if now >= deadline:
                break
        histogram.update(later - earlier for earlier, later in itertools.pairwise(stamps))
        if stamps[-1] >= deadline:
            return histogram


def percentile(histogram: collections.Counter[int], share: float) -> int:
    """The smallest value that at least `share` of the samples do not exceed."""
    values = sorted(histogram)
    ranks = list(itertools.accumulate(histogram[value] for value in values))
    return values[bisect.bisect_left(ranks, share * ranks[-1])]


def _rate(connection: "bw.Connection", test: str, size: int, seconds: float) -> float:
    cycle = payloads(test, size)
    _stream(connection, test, cycle, seconds * _WARM_UP_SHARE)
    return _stream(connection, test, cycle, seconds * (1 - _WARM_UP_SHARE))


def _stream(connection: "bw.Connection", test: str, cycle: list[bytes], seconds: float) -> float:
    """Messages a second, timed until the server has read the last, so that buffering earns nothing."""
    _begin(connection, test, len(cycle[0]))
    send, clock = connection.send, time.perf_counter
    sent, started = 0, clock()
    while not sent or clock() - started < seconds:
        if test == "batched":
            connection.send_many(cycle)
        else:
            for payload in cycle:
                send(payload)
        sent += len(cycle)
    _end(connection, sent)
    return sent / (clock() - started)


def serve(connection: "bw.Connection") -> None:
    """Answer one client's tests until it closes."""
    with _records.telling_peer(connection):
        while True:
            try:
                request = _records.recv(connection)
            except Closed:
                return
            test, size = str(request.get("test")), request.get("size")
            largest = LARGEST_BULK if test == "bulk" else LARGEST_SMALL
            if test not in _READERS or not isinstance(size, int) or not 0 < size <= largest:
                raise Failure(f"there is no test {test!r} of size {size!r}")
            cycle = payloads(test, size)
            _records.send(connection)
            _records.send(connection, count=_READERS[test](connection, cycle))


def _echo(connection: "bw.Connection", _: list[bytes]) -> int:
    send, recv, count = connection.send, connection.recv, 0
    while message := recv():
        send(message)
        count += 1
    return count


def _read_single(connection: "bw.Connection", cycle: list[bytes]) -> int:
    recv, count = connection.recv, 0
    while True:
        for expected in cycle:
            if (message := recv()) != expected:
                return _stopped(count + cycle.index(expected), at_end=not message)
        count += len(cycle)


def _read_batched(connection: "bw.Connection", cycle: list[bytes]) -> int:
    count = 0
    while True:
        offset = count % len(cycle)
        messages = connection.recv_many(len(cycle) - offset)
        if messages != cycle[offset : offset + len(messages)]:
            good = next(index for index, message in enumerate(messages) if message != cycle[offset + index])
            return _stopped(count + good, at_end=messages[good:] == [b""])
        count += len(messages)


def _read_bulk(connection: "bw.Connection", cycle: list[bytes]) -> int:
    buffer, count = bytearray(len(cycle[0])), 0
    while (size := connection.recv_into(buffer)) == len(buffer) and buffer == cycle[count % len(cycle)]:
        count += 1
    return _stopped(count, at_end=size == 0)


def _stopped(count: int, *, at_end: bool) -> int:
    if not at_end:
        raise Failure(f"message {count + 1} arrived with the wrong contents")
    return count


_READERS: dict[str, Callable[["bw.Connection", list[bytes]], int]] = {
    "echo": _echo,
    "single": _read_single,
    "batched": _read_batched,
    "bulk": _read_bulk,
}
