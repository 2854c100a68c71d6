"""Collectives of float32: a `Group` beside mpi4py, and the torch backend beside Gloo."""

import gc
import os
import time

import numpy as np

import burstwire as bw
from benches.compare import launch
from benches.compare.libraries import GLOO, MPI, OURS, SLEEPING
from benches.compare.rows import PLACES, KiB, MiB, label
from benches.results import Work

PORT = 7000
SIZES = (8, 64 * KiB, MiB, 64 * MiB)
IN_MPI = {
    **{"barrier": "Barrier", "all_reduce": "Allreduce", "broadcast": "Bcast", "reduce": "Reduce"},
    **{"all_gather": "Allgather", "gather": "Gather", "scatter": "Scatter"},
    **{"reduce_scatter": "Reduce_scatter_block", "all_to_all": "Alltoall"},
}
#: A call is its kind and the bytes in a rank's longer buffer.
BARRIER, DDP = ("barrier", 0), ("DDP step", 0)
COLLECTIVES = [*((kind, size) for kind in [*IN_MPI][1:] for size in SIZES), BARRIER]
ALL_REDUCES = [("all_reduce", size) for size in sorted((*SIZES, 128, 4 * KiB, 8 * MiB))]


def ours(rank, size, host):
    group = bw.Group(f"{host}:{PORT}", rank=rank, size=size, timeout=60)
    return {
        kind: getattr(group, kind) for kind in IN_MPI
    }, lambda kind, out, buf: (buf,) if out is buf else (out, buf)


def mpi(rank, size, host):
    import mpi4py

    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI

    def arguments(kind, out, buf):
        if kind == "broadcast":
            return (buf,)
        if kind == "reduce" and rank:
            return buf, None
        return MPI.IN_PLACE if out is buf else buf, out

    return {kind: getattr(MPI.COMM_WORLD, name) for kind, name in IN_MPI.items()}, arguments


def buffers(kind, length, rank, size):
    """`out`, `buf`, and what `out` is to hold at rank 0. `length` is that of the longer buffer, in bytes."""
    ranks = np.arange(1, size + 1, dtype=np.float32)
    if kind in ("all_reduce", "broadcast", "reduce"):
        buf = np.full(length // 4, ranks[rank])
        return buf, buf, 1 if kind == "broadcast" else ranks.sum()
    part = max(length // 4 // size, 1)
    if kind in ("scatter", "reduce_scatter"):
        expected = 1 if kind == "scatter" else ranks.sum()
        return np.zeros(part, np.float32), np.full(part * size, ranks[rank]), expected
    buf = np.full(part * size if kind == "all_to_all" else part, ranks[rank])
    return np.zeros(part * size, np.float32), buf, ranks.repeat(part)


def timed(call, arguments, add_up, seconds):
    """Microseconds a call, until every rank has finished. `add_up` sums an array over the ranks."""
    count = 1
    while True:
        add_up(took := np.zeros(2, np.float32))
        start = time.perf_counter()
        for _ in range(count):
            call(*arguments)
        add_up(took)
        took[:] = (elapsed := time.perf_counter() - start), 1
        add_up(took)
        if took[0] / took[1] >= seconds / 3 and count > 1:
            return elapsed / count * 1e6
        count *= 3


def collectives(library, rank, size, host, names, seconds):
    calls, arrange = {OURS: ours, MPI: mpi}[library](rank, size, host)

    def add_up(array):
        calls["all_reduce"](*arrange("all_reduce", array, array))

    for kind, length in names:
        arguments = ()
        if length:
            out, buf, expected = buffers(kind, length, rank, size)
            calls[kind](*(arguments := arrange(kind, out, buf)))
            if rank == 0 and not (out == expected).all():
                raise RuntimeError(f"{kind} of {length} bytes is wrong")
            # Zeros stay zeros however often they are added.
            buf[:] = 0
        yield timed(calls[kind], arguments, add_up, seconds)


def ddp_step(torch):
    layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6)))
    model, batch = torch.nn.parallel.DistributedDataParallel(layers), torch.randn(8, 1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def in_torch(library, rank, size, host, names, seconds):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if library == GLOO:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if host == "127.0.0.1" else f"veth{rank + 1}"
    backend = GLOO if library == GLOO else OURS
    dist.init_process_group(backend, init_method=f"tcp://{host}:{PORT}", rank=rank, world_size=size)

    def add_up(array):
        dist.all_reduce(torch.from_numpy(array))

    for kind, length in names:
        if (kind, length) == DDP:
            yield timed(ddp_step(torch), (), add_up, 4 * seconds)
            continue
        out, _, expected = buffers(kind, length, rank, size)
        add_up(out)
        if not (out == expected).all():
            raise RuntimeError(f"{kind} of {length} bytes is wrong")
        yield timed(dist.all_reduce, (torch.from_numpy(out).zero_(),), add_up, seconds)
    # Gloo can abort at exit if a model still holds its threads.
    gc.collect()
    dist.destroy_process_group()


def work(library, rank, uses_torch, *arguments):
    return list((in_torch if uses_torch else collectives)(library, rank, *arguments))


def measure(library, places, uses_torch, names, seconds):
    arguments = uses_torch, len(places), places[0].ipv4, names, seconds
    return launch.ranks("benches.groups", library, places, *arguments)


def _timed(kind, size):
    return Work(f"`{kind}`, {label(size)}" if size else kind, "µs", True, size)


def _lead_only(kind, size):
    return Work(f"`{kind}`", "µs", True, column=label(size) if size else "No data")


def _compare(contest, table, link, rival, works, title="{}", ranks=2, asleep=()):
    """`works` has the `Work` of each call."""

    def measured(library, places):
        names = list(asleep if library == SLEEPING else works)
        figures = measure(library, [*places] * (ranks // 2), rival == GLOO, names, contest.seconds)
        return dict(zip(map(works.get, names), figures, strict=True))

    contest.run(table, link, (OURS, rival), measured, works.values(), title, [works[name] for name in asleep])


def run_all_reduce(contest):
    _compare(contest, "all_reduce", "host", MPI, {name: _timed(*name) for name in ALL_REDUCES})


def run_collectives(contest):
    works = {name: _lead_only(*name) for name in COLLECTIVES}
    others = {name: work for name, work in works.items() if name not in ALL_REDUCES}
    _compare(contest, "collectives-2", "host", MPI, others)
    _compare(contest, "collectives-4", "host", MPI, works, ranks=4)


def run_torch(contest):
    works = {name: _timed(*name) for name in [*ALL_REDUCES, DDP]}
    few = [("all_reduce", size) for size in (8, MiB, 64 * MiB)]
    _compare(contest, "torch", "host", GLOO, works, PLACES["host"], asleep=few[:2])
    # Without a size, these stay out of the chart, which is about one host.
    works = {name: works[name]._replace(size=None) for name in few}
    _compare(contest, "torch", "veth", GLOO, works, PLACES["veth"])
