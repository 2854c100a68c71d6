"""The contestants, each at its best settings. A library is imported only by the process that runs it."""

import importlib
from typing import NamedTuple

from tests.release.builds import RELEASES

OURS, MPI, ZMQ, ICEORYX, ASYNCIO = "burstwire", "mpi4py", "pyzmq", "iceoryx2", "asyncio"
TCP, DEFAULT_TCP, UNIX, GLOO = "tcp", "tcp-default", "unix", "gloo"
POLLED_TCP, POLLED_ZMQ = "tcp-polled", "pyzmq-polled"
OURS_TCP, SLEEPING = "burstwire-tcp", "burstwire, `spin_time=0`"
ALONE, UNSELECTED, RELEASE = "no-idle-connections", "no-selector", list(RELEASES)[-1]
LIMITS = "memcpy", "cache-line", "udp-polled", "udp-trains", "check-alone"
MEMCPY, CACHE_LINE, UDP_POLLED, UDP_TRAINS, CHECK = LIMITS
BURSTS = {f"tx_burst={burst}": burst for burst in (1, 8, 200)}


class Library(NamedTuple):
    #: A module of this package and a `Channel` in it.
    channel: str
    #: The module that must be installed.
    needs: str | None = None
    options: dict | None = None
    #: The library that this is another way to use. A row shows the fastest of a library's ways.
    way_of: str | None = None
    #: The workloads in which that way differs.
    workloads: tuple[str, ...] = ()

    def open(self, end):
        module, name = self.channel.split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(end, **self.options or {})


LIBRARIES = {
    **dict.fromkeys((OURS, ALONE, UNSELECTED, RELEASE), Library("ours.Burstwire", "burstwire")),
    SLEEPING: Library("ours.Burstwire", "burstwire", {"spin_time": 0}),
    OURS_TCP: Library("ours.Burstwire", "burstwire", {"transport": "tcp"}),
    **{name: Library("ours.Burstwire", "burstwire", {"tx_burst": burst}) for name, burst in BURSTS.items()},
    MPI: Library("mpi.Mpi", "mpi4py"),
    "mpi4py, Isend": Library("mpi.Isend", "mpi4py", way_of=MPI, workloads=("stream", "batches", "bulk")),
    # One call starts a whole window, so among short messages this counts as sending in batches.
    "mpi4py, persistent": Library("mpi.Persistent", "mpi4py", way_of=MPI, workloads=("batches", "bulk")),
    ZMQ: Library("zeromq.Zmq", "zmq"),
    "pyzmq, frames": Library("zeromq.Frames", "zmq", way_of=ZMQ, workloads=("bulk-bytes",)),
    POLLED_ZMQ: Library("zeromq.Polled", "zmq"),
    "pyzmq-polled, pinned": Library("zeromq.Polled", "zmq", {"pin": True}, POLLED_ZMQ, ("pingpong",)),
    ICEORYX: Library("iceoryx.Iceoryx", "iceoryx2"),
    ASYNCIO: Library("event_loop.AsyncioTcp"),
    TCP: Library("sockets.Tcp"),
    DEFAULT_TCP: Library("sockets.Tcp", options={"congestion": None}),
    POLLED_TCP: Library("sockets.PolledTcp"),
    UNIX: Library("sockets.Unix"),
    MEMCPY: Library("bare.Memcpy"),
    CACHE_LINE: Library("bare.CacheLine"),
    CHECK: Library("bare.Check"),
    UDP_POLLED: Library("bare.UdpPolled"),
    UDP_TRAINS: Library("bare.UdpTrains"),
}


def ways(library, workload):
    others = (name for name, it in LIBRARIES.items() if it.way_of == library and workload in it.workloads)
    return [library, *others]
