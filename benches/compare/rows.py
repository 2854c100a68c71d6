"""What is measured, and against whom. A new comparison is a new line in ROWS."""

import fnmatch
from typing import NamedTuple

from benches.compare.libraries import (
    ALONE,
    ASYNCIO,
    BURSTS,
    CACHE_LINE,
    CHECK,
    DEFAULT_TCP,
    ICEORYX,
    LIMITS,
    MEMCPY,
    MPI,
    OURS,
    OURS_TCP,
    POLLED_TCP,
    POLLED_ZMQ,
    RELEASE,
    SLEEPING,
    TCP,
    UDP_POLLED,
    UDP_TRAINS,
    UNIX,
    UNSELECTED,
    ZMQ,
)
from benches.results import Work

KiB, MiB = 1 << 10, 1 << 20
CONNECTIONS = 5000


class Metric(NamedTuple):
    #: The figure's key in a workload's result.
    key: str
    unit: str
    lower_is_better: bool = False


P50 = Metric("p50_us", "µs", lower_is_better=True)
P99 = Metric("p99_us", "µs", lower_is_better=True)
TRIP_P50 = Metric("trip_p50_us", "µs", lower_is_better=True)
TRIP_P99 = Metric("trip_p99_us", "µs", lower_is_better=True)
RATE = Metric("million_per_s", "M/s")
BANDWIDTH = Metric("gb_per_s", "GB/s")
OPENED = Metric("per_s", "/s")
CPU_TIME = Metric("cpu_us", "µs", lower_is_better=True)
CPU_SHARE = Metric("cpu_percent", "% of a core", lower_is_better=True)


class Job(NamedTuple):
    """One timed run. Rows that differ only in their metric share it."""

    #: A key of `workloads.WORKLOADS`.
    workload: str
    size: int
    #: The run lasts this many times `--seconds`.
    effort: float = 1
    #: Messages for each of those seconds, where a warm-up could not tell how many to send.
    pace: int | None = None


class Row(NamedTuple):
    name: str
    #: It may mention `{connections}`.
    title: str
    job: Job
    metric: Metric
    #: Keys of `libraries.LIBRARIES`.
    peers: tuple[str, ...] = ()
    #: A key of `links.LINKS`.
    link: str = "host"
    table: str = ""
    ours: str = OURS

    def job_of(self, library: str) -> Job:
        if library in LIMITS:
            return self.job._replace(workload="bare")
        if library == ALONE:
            return self.job._replace(workload="select")
        if library == UNSELECTED:
            return self.job._replace(workload=self.job.workload.removesuffix("-selected"))
        if self.job.workload == "batches" and library not in (
            OURS,
            OURS_TCP,
        ):  # A peer batches within its stream.
            return self.job._replace(workload="stream")
        return self.job

    def work(self, connections: int) -> Work:
        title = self.title.format(connections=f"{connections:,}")
        return Work(title, self.metric.unit, self.metric.lower_is_better, self.job.size)


def label(size: int) -> str:
    return next(f"{size // n} {unit}" for n, unit in ((MiB, "MiB"), (KiB, "KiB"), (1, "B")) if size >= n)


def _name(size: int) -> str:
    return label(size).replace(" ", "")


def group(prefix: str, *rows: Row, title: str = "{}", **shared) -> list[Row]:
    """Rows with `prefix` before their names. Unless `shared` says otherwise, it also names their table."""
    shared = {"table": prefix} | shared
    return [
        row._replace(name=f"{prefix}-{row.name}", title=title.format(row.title), **shared) for row in rows
    ]


def into(size: int) -> Row:
    return Row(_name(size), f"{label(size)}, `recv_into`", Job("bulk", size), BANDWIDTH)


def fresh(size: int) -> Row:
    return Row(f"recv-{_name(size)}", f"{label(size)}, `recv`", Job("bulk-bytes", size), BANDWIDTH)


def sweep(name: str, small: str, large: str, metric: Metric) -> list[Row]:
    rows = (
        Row(_name(size), label(size), Job(small if size <= KiB else large, size), metric) for size in SIZES
    )
    return group(f"sweep-{name}", *rows, peers=(MPI, ICEORYX))


SIZES = [4**power for power in range(1, 14)]
PING = Job("pingpong", 64)
LATENCY = Row("latency", "64 B latency", PING, P50)
LATENCIES = (
    LATENCY,
    Row("p99", "The same, 99th percentile", PING, P99),
    Row("cpu", "CPU time for each message", PING, CPU_TIME),
)
STREAM = Row("rate", "64 B rate", Job("stream", 64), RATE)
BATCHES = Row("rate-many", "64 B rate in batches", Job("batches", 64), RATE)
INTO, FRESH = (into(64 * KiB), into(MiB), into(64 * MiB)), (fresh(MiB), fresh(64 * MiB))
BULK_CPU = Row("cpu-1MiB", "CPU time for 1 MiB", into(MiB).job, CPU_TIME)
PLACES = {"host": "One host: {}", "veth": "Veth: {}"}


def messages(link: str, spinning: tuple[str, ...], streaming: tuple[str, ...]) -> list[Row]:
    table = f"{link}-throughput"
    return [
        *group(link, *LATENCIES, link=link, peers=spinning, table=f"{link}-spinning"),
        *group(f"sleeping-{link}", *LATENCIES, STREAM, into(MiB), link=link, peers=(ZMQ, TCP), ours=SLEEPING),
        *group(link, STREAM, BATCHES, *INTO, BULK_CPU, link=link, peers=streaming, table=table),
        *group(link, *FRESH, link=link, peers=(ZMQ,), table=table),
    ]


def on_both(prefix: str, *rows: Row, **shared) -> list[Row]:
    return [
        row
        for link, title in PLACES.items()
        for row in group(f"{prefix}-{link}", *rows, title=title, link=link, **{"table": prefix} | shared)
    ]


def limit(link: str, row: Row, peer: str, words: str) -> Row:
    title = PLACES[link].format(f"{row.title}, beside {words}")
    return row._replace(name=f"{link}-{row.name}", title=title, link=link, peers=(peer,))


# At 1% loss each way, one round trip in 50 loses a packet. The 99th percentile needs hundreds to see that.
LOSSY_PING = Job("pingpong", 64, pace=10_000)
# One timeout in a warm-up would cut the timed run to a few messages, so all move the same amount.
LOSSY_BULK = Job("bulk", MiB, pace=2400)
TCPS = TCP, DEFAULT_TCP

# fmt: off
ROWS = (
    *messages("host", (MPI, ICEORYX, POLLED_ZMQ, POLLED_TCP), (MPI, ICEORYX, ZMQ, TCP)),
    *messages("veth", (OURS_TCP, POLLED_ZMQ, POLLED_TCP), (OURS_TCP, ZMQ, *TCPS)),
    *sweep("latency", "pingpong", "pingpong-large", P50),
    *sweep("bandwidth", "stream", "bulk", BANDWIDTH),
    *group("capped", *INTO, title="Small buffers: {}", link="capped", peers=TCPS, table="paths"),
    *group(
        "lossy",
        Row("p99", "64 B round trip, 99th percentile", LOSSY_PING, TRIP_P99, (DEFAULT_TCP,)),
        Row("1MiB", "1 MiB", LOSSY_BULK, BANDWIDTH, TCPS),
        title="Lossy: {}", link="lossy", table="paths",
    ),
    *group(
        "far",
        Row("latency", "64 B round trip", Job("pingpong", 64, pace=300), TRIP_P50, (DEFAULT_TCP,)),
        Row("1MiB", "1 MiB", Job("bulk", MiB, effort=18), BANDWIDTH, TCPS),
        title="Far: {}", link="far", table="paths",
    ),
    *group(
        "connect",
        Row("host", "One host: {connections}, one at a time", Job("connect", 64), OPENED),
        Row("veth", "Veth: {connections}, one at a time", Job("connect", 64), OPENED, link="veth"),
        Row("veth-32", "Veth: {connections}, 32 at a time", Job("connect-32", 64), OPENED, link="veth"),
        peers=(ASYNCIO,),
    ),
    *on_both(
        "selector",
        Row("latency", "64 B latency among {connections} idle connections", Job("select-crowded", 64), P50,
            (ALONE,)),
        Row("recv", "9.6 MB, `recv`", Job("bulk-bytes-selected", 9_600_000), BANDWIDTH, (UNSELECTED,)),
        Row("recv_into", "9.6 MB, `recv_into`", Job("bulk-selected", 9_600_000), BANDWIDTH, (UNSELECTED,)),
    ),
    Row("one-core", "64 B latency, both ends on one core", PING, P50, (UNIX,), "one-core", "one-core"),
    *on_both("idle", Row("cpu", "an idle connection", Job("idle", 64, effort=10, pace=1000), CPU_SHARE),
             table="one-core"),
    *group("burst", LATENCY, STREAM, into(MiB), link="veth", peers=tuple(BURSTS)),
    *on_both("release", LATENCY, STREAM, *INTO[1:], *FRESH, peers=(RELEASE,)),
    *group(
        "limit",
        limit("host", LATENCY, CACHE_LINE, "one word between two cores"),
        limit("host", BATCHES, CHECK, "the reader's check alone"),
        *(limit("host", row, MEMCPY, "`memcpy`") for row in INTO),
        limit("veth", LATENCY, UDP_POLLED, "polled UDP"),
        *(limit("veth", row, UDP_TRAINS, "UDP with GSO and GRO") for row in INTO[1:]),
    ),
)
# fmt: on


def matching(patterns) -> list[Row]:
    return [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in patterns)]
