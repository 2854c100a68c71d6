"""What is measured, against whom, and what counts as good enough. A new comparison is a new line in ROWS."""

from typing import Literal, NamedTuple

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
    POLLED,
    TCP,
    UDP_POLLED,
    UDP_TRAINS,
    UNIX,
    ZMQ,
)

KiB, MiB = 1 << 10, 1 << 20


class Metric(NamedTuple):
    #: The figure's key in a workload's result.
    key: str
    unit: str
    lower_is_better: bool = False


P50 = Metric("p50_us", "µs", lower_is_better=True)
P99 = Metric("p99_us", "µs", lower_is_better=True)
TRIP_P50 = Metric("trip_p50_us", "µs", lower_is_better=True)
TRIP_P99 = Metric("trip_p99_us", "µs", lower_is_better=True)
RATE = Metric("million_per_s", "M msg/s")
BANDWIDTH = Metric("gb_per_s", "GB/s")
OPENED = Metric("per_s", "conn/s")
CPU = Metric("cpu_percent", "% of a core", lower_is_better=True)


class Target(NamedTuple):
    """burstwire should be `factor` times as good as the best of `against`.

    Against nobody, `factor` is a bound on the figure itself.
    """

    #: Missing a floor is a fault. A goal is what tuning aims for.
    tier: Literal["floor", "goal"]
    factor: float
    against: tuple[str, ...]


def floor(factor: float, *against: str) -> Target:
    return Target("floor", factor, against)


def goal(factor: float, *against: str) -> Target:
    return Target("goal", factor, against)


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
    title: str
    #: A key of `links.LINKS`.
    link: str
    job: Job
    metric: Metric
    #: Keys of `libraries.LIBRARIES`.
    peers: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    #: The table that shows it.
    section: str = ""

    def job_of(self, library: str) -> Job:
        if library in LIMITS:
            return self.job._replace(workload="bare")
        if library == ALONE:
            return self.job._replace(workload="select")
        if self.job.workload == "batches" and library not in (OURS, OURS_TCP):  # No peer has such calls.
            return self.job._replace(workload="stream")
        return self.job


def label(size: int) -> str:
    return next(f"{size // n} {unit}" for n, unit in ((MiB, "MiB"), (KiB, "KiB"), (1, "B")) if size >= n)


def section(title: str, *rows: Row) -> list[Row]:
    return [row._replace(section=title) for row in rows]


LATENCY_SWEEP, BANDWIDTH_SWEEP = SWEEPS = "Latency by size, one host", "Bandwidth by size, one host"
SIZES = [4**power for power in range(1, 14)]


def sweep(title: str, name: str, small: str, large: str, metric: Metric) -> list[Row]:
    return [
        Row(
            f"sweep-{name}-{label(size).replace(' ', '')}",
            label(size),
            "host",
            Job(small if size <= KiB else large, size),
            metric,
            (MPI, ICEORYX),
            (goal(1, MPI),),
            section=title,
        )
        for size in SIZES
    ]


HOST, VETH = (MPI, ICEORYX, ZMQ, TCP), (OURS_TCP, ZMQ, TCP, DEFAULT_TCP)
PING, STREAM, BATCHES = Job("pingpong", 64), Job("stream", 64), Job("batches", 64)
BULK_64K, BULK_1M, BULK_64M = (Job("bulk", size) for size in (64 * KiB, MiB, 64 * MiB))
# At 1% loss each way, one round trip in 50 loses a packet. The 99th percentile needs hundreds to see that.
LOSSY_PING = Job("pingpong", 64, pace=4000)
# One timeout in a warm-up would cut the timed run to a few messages, so all move the same amount.
LOSSY_BULK = Job("bulk", MiB, pace=1600)
AS_TCP = (goal(1, TCP), goal(1, DEFAULT_TCP))
SELECT = Job("select-crowded", 64)
IDLE = Job("idle", 64, effort=10, pace=1000)

# fmt: off
ROWS = (
    *section(
        "One host",
        Row("host-latency", "64 B latency", "host", PING, P50, (*HOST, POLLED, CACHE_LINE),
            (floor(2, MPI), goal(4, MPI))),
        Row("host-p99", "64 B latency, p99", "host", PING, P99, (*HOST, POLLED), (goal(3, MPI),)),
        Row("host-rate", "64 B rate", "host", STREAM, RATE, HOST, (floor(3, MPI), goal(8, MPI, ZMQ))),
        Row("host-rate-many", "64 B rate in batches", "host", BATCHES, RATE, (*HOST, CHECK),
            (goal(25, MPI, ZMQ),)),
        Row("host-64KiB", "64 KiB", "host", BULK_64K, BANDWIDTH, (*HOST, MEMCPY), (goal(1.5, MPI),)),
        Row("host-1MiB", "1 MiB", "host", BULK_1M, BANDWIDTH, (*HOST, MEMCPY),
            (floor(0.8, MPI), goal(1.5, MPI))),
        Row("host-64MiB", "64 MiB", "host", BULK_64M, BANDWIDTH, (*HOST, MEMCPY), (goal(1.2, MPI),)),
    ),
    *sweep(LATENCY_SWEEP, "latency", "pingpong", "pingpong-large", P50),
    *sweep(BANDWIDTH_SWEEP, "bandwidth", "stream", "bulk", BANDWIDTH),
    *section(
        "UDP across a veth pair",
        Row("veth-latency", "64 B latency", "veth", PING, P50, (*VETH, POLLED, UDP_POLLED),
            (floor(2, ZMQ), goal(1, POLLED))),
        Row("veth-p99", "64 B latency, p99", "veth", PING, P99, (*VETH, POLLED)),
        Row("veth-rate", "64 B rate", "veth", STREAM, RATE, VETH, (floor(2, ZMQ), goal(6, ZMQ))),
        Row("veth-rate-many", "64 B rate in batches", "veth", BATCHES, RATE, VETH),
        Row("veth-64KiB", "64 KiB", "veth", BULK_64K, BANDWIDTH, VETH, AS_TCP),
        Row("veth-1MiB", "1 MiB", "veth", BULK_1M, BANDWIDTH, (*VETH, UDP_TRAINS),
            (floor(0.5, ZMQ), goal(1, ZMQ), *AS_TCP)),
        Row("veth-64MiB", "64 MiB", "veth", BULK_64M, BANDWIDTH, (*VETH, UDP_TRAINS),
            (goal(3, ZMQ), *AS_TCP)),
    ),
    *section(
        "The same with `socket_buffer=212992`",
        *(Row(f"capped-{label(job.size).replace(' ', '')}", label(job.size), "capped", job, BANDWIDTH,
              (TCP, DEFAULT_TCP), AS_TCP) for job in (BULK_64K, BULK_1M, BULK_64M)),
    ),
    *section(
        "1% loss each way, offloads off",
        Row("lossy-p99", "64 B round trip, p99", "lossy", LOSSY_PING, TRIP_P99, (DEFAULT_TCP,),
            (goal(200, DEFAULT_TCP),)),
        Row("lossy-1MiB", "1 MiB", "lossy", LOSSY_BULK, BANDWIDTH, (DEFAULT_TCP, TCP),
            (goal(1, DEFAULT_TCP),)),
    ),
    *section(
        "A 10 ms round trip with 0.1% loss each way",
        Row("far-latency", "64 B round trip", "far", Job("pingpong", 64, pace=200), TRIP_P50, (DEFAULT_TCP,)),
        Row("far-1MiB", "1 MiB", "far", Job("bulk", MiB, effort=12), BANDWIDTH, (DEFAULT_TCP, TCP),
            (goal(1, DEFAULT_TCP),)),
    ),
    *section(
        "Many connections",
        Row("connect-shm", "Open and echo, one at a time, shm", "host", Job("connect", 64), OPENED,
            (ASYNCIO,), (goal(2, ASYNCIO),)),
        Row("connect-udp", "Open and echo, one at a time, UDP on the veth", "veth", Job("connect", 64),
            OPENED, (ASYNCIO,), (goal(2, ASYNCIO),)),
        Row("connect-udp-32", "Open and echo, 32 at a time, UDP on the veth", "veth", Job("connect-32", 64),
            OPENED, (ASYNCIO,)),
        Row("selector-shm", "64 B latency through a Selector, shm", "host", SELECT, P50, (ALONE,),
            (goal(1 / 1.5, ALONE),)),
        Row("selector-udp", "64 B latency through a Selector, UDP on the veth", "veth", SELECT, P50, (ALONE,),
            (goal(1 / 1.5, ALONE),)),
    ),
    *section(
        "Without a core to spare",
        Row("one-core", "64 B latency, both on one core", "one-core", PING, P50, (UNIX,), (goal(1, UNIX),)),
        Row("idle-shm", "Idle, shm", "host", IDLE, CPU, (), (goal(1),)),
        Row("idle-udp", "Idle, UDP on the veth", "veth", IDLE, CPU, (), (goal(1),)),
    ),
    *section(
        "The default `tx_burst` against others, UDP on the veth",
        Row("burst-latency", "64 B latency", "veth", PING, P50, tuple(BURSTS)),
        Row("burst-rate", "64 B rate", "veth", STREAM, RATE, tuple(BURSTS)),
        Row("burst-1MiB", "1 MiB", "veth", BULK_1M, BANDWIDTH, tuple(BURSTS)),
    ),
)
# fmt: on
