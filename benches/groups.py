"""Collectives of float32: a `Group` beside mpi4py, and the torch backend beside Gloo."""

import gc
import os
import time

import numpy as np

import burstwire as bw
from benches import duel
from benches.compare import launch
from benches.compare.libraries import MPI
from tests.support.traffic import KiB, MiB

GLOO = "gloo"
PORT = 7000
SIZES = {"8 B": 8, "64 KiB": 64 * KiB, "1 MiB": MiB, "64 MiB": 64 * MiB}
IN_MPI = {
    **{"barrier": "Barrier", "all_reduce": "Allreduce", "broadcast": "Bcast", "reduce": "Reduce"},
    **{"all_gather": "Allgather", "gather": "Gather", "scatter": "Scatter"},
    **{"reduce_scatter": "Reduce_scatter_block", "all_to_all": "Alltoall"},
}
COLLECTIVES = ["barrier", *(f"{kind} {size}" for kind in [*IN_MPI][1:] for size in SIZES)]
TORCH = ["all_reduce 8 B", "all_reduce 1 MiB", "all_reduce 64 MiB"]
DDP = "DDP step"


def row(name):
    return duel.Row(name, "us", True)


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
    calls, arrange = {duel.OURS: ours, MPI: mpi}[library](rank, size, host)

    def add_up(array):
        calls["all_reduce"](*arrange("all_reduce", array, array))

    for name in names:
        kind, _, length = name.partition(" ")
        arguments = ()
        if length:
            out, buf, expected = buffers(kind, SIZES[length], rank, size)
            calls[kind](*(arguments := arrange(kind, out, buf)))
            if rank == 0 and not (out == expected).all():
                raise RuntimeError(f"{name} is wrong")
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
    dist.init_process_group(library, init_method=f"tcp://{host}:{PORT}", rank=rank, world_size=size)

    def add_up(array):
        dist.all_reduce(torch.from_numpy(array))

    for name in names:
        if name == DDP:
            yield timed(ddp_step(torch), (), add_up, 4 * seconds)
            continue
        out, _, expected = buffers("all_reduce", SIZES[name.partition(" ")[2]], rank, size)
        add_up(out)
        if not (out == expected).all():
            raise RuntimeError(f"{name} is wrong")
        yield timed(dist.all_reduce, (torch.from_numpy(out).zero_(),), add_up, seconds)
    # Gloo can abort at exit if a model still holds its threads.
    gc.collect()
    dist.destroy_process_group()


def work(library, rank, uses_torch, *arguments):
    return list((in_torch if uses_torch else collectives)(library, rank, *arguments))


def measure(library, places, uses_torch, names, seconds):
    arguments = uses_torch, len(places), places[0].ipv4, names, seconds
    figures = launch.ranks("benches.groups", library, places, *arguments, env=duel.ENVIRONMENT)
    return dict(zip(map(row, names), figures, strict=True))


def main():
    run = duel.Duel(__doc__, MPI, GLOO)

    def compare(setting, link, rival, targets, copies=1):
        def measured(library, places):
            return measure(library, [*places] * copies, rival == GLOO, [*targets], run.options.seconds)

        run.run(setting, link, measured, {row(name): ratio for name, ratio in targets.items()}, [rival])

    level = dict.fromkeys(COLLECTIVES, 1)
    leads = dict(zip(COLLECTIVES[1:5], (2, 2, 1.5, 2), strict=True)) | {"broadcast 1 MiB": 1.5}
    compare("2 ranks", "host", MPI, level | leads)
    compare("4 ranks", "host", MPI, level, copies=2)
    compare("torch, one host", "host", GLOO, dict(zip([*TORCH, DDP], (20, 10, 3, 1.3), strict=True)))
    compare("torch, veth", "veth", GLOO, dict(zip(TORCH, (5, 1.5, 1.2), strict=True)))
    run.show()


if __name__ == "__main__":
    main()
