"""What is measured, against whom, and what counts as good enough. A new comparison is a new line in ROWS."""

from typing import Literal, NamedTuple

KiB, MiB = 1 << 10, 1 << 20

OURS = "burstwire"


class Metric(NamedTuple):
    #: The figure's key in a workload's result.
    key: str
    unit: str
    lower_is_better: bool = False


P50 = Metric("p50_us", "µs", lower_is_better=True)
P99 = Metric("p99_us", "µs", lower_is_better=True)
RATE = Metric("million_per_s", "M msg/s")
BANDWIDTH = Metric("gb_per_s", "GB/s")


class Target(NamedTuple):
    """burstwire should be `factor` times as good as the best of `against`."""

    #: Missing a floor is a fault. A goal is what tuning aims for.
    tier: Literal["floor", "goal"]
    factor: float
    against: tuple[str, ...]


def floor(factor: float, *against: str) -> Target:
    return Target("floor", factor, against)


def goal(factor: float, *against: str) -> Target:
    return Target("goal", factor, against)


class Row(NamedTuple):
    name: str
    #: A key of `launch.LINKS`.
    link: str
    #: A key of `workloads.WORKLOADS`. Rows that differ only in their metric share one run.
    workload: str
    size: int
    metric: Metric
    #: Keys of `libraries.LIBRARIES`.
    peers: tuple[str, ...]
    targets: tuple[Target, ...] = ()
    #: What the peers run instead, if they have nothing like `workload`.
    peer_workload: str | None = None

    def job(self, library: str) -> tuple[str, int]:
        return (self.workload if library == OURS else self.peer_workload or self.workload), self.size


MPI, ZMQ, TCP, POLLED = "mpi4py", "pyzmq", "tcp", "tcp-polled"
HOST, VETH = (MPI, ZMQ, TCP), (ZMQ, TCP)

# fmt: off
ROWS = (
    Row("host-latency", "host", "pingpong", 64, P50, (*HOST, POLLED), (floor(2, MPI), goal(4, MPI))),
    Row("host-p99", "host", "pingpong", 64, P99, (*HOST, POLLED), (goal(3, MPI),)),
    Row("host-rate", "host", "stream", 64, RATE, HOST, (floor(3, MPI), goal(8, MPI, ZMQ))),
    Row("host-rate-many", "host", "batches", 64, RATE, HOST, (goal(25, MPI, ZMQ),), peer_workload="stream"),
    Row("host-64KiB", "host", "bulk", 64 * KiB, BANDWIDTH, HOST, (goal(1.5, MPI),)),
    Row("host-1MiB", "host", "bulk", MiB, BANDWIDTH, HOST, (floor(0.8, MPI), goal(1.5, MPI))),
    Row("host-64MiB", "host", "bulk", 64 * MiB, BANDWIDTH, HOST, (goal(1.2, MPI),)),
    Row("veth-latency", "veth", "pingpong", 64, P50, (*VETH, POLLED), (floor(2, ZMQ), goal(1.5, POLLED))),
    Row("veth-p99", "veth", "pingpong", 64, P99, (*VETH, POLLED)),
    Row("veth-rate", "veth", "stream", 64, RATE, VETH, (floor(2, ZMQ), goal(6, ZMQ))),
    Row("veth-rate-many", "veth", "batches", 64, RATE, VETH, peer_workload="stream"),
    Row("veth-64KiB", "veth", "bulk", 64 * KiB, BANDWIDTH, VETH),
    Row("veth-1MiB", "veth", "bulk", MiB, BANDWIDTH, VETH, (floor(0.5, ZMQ), goal(1, ZMQ))),
    Row("veth-64MiB", "veth", "bulk", 64 * MiB, BANDWIDTH, VETH, (goal(3, ZMQ),)),
)
# fmt: on
