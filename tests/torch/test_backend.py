"""The calls of `torch.distributed`, on three ranks in shared processes. Each test has a new group."""

import contextlib
import os
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import burstwire as bw
from tests.support import needs, netns
from tests.support.peer import Process

SIZE = 3
RANKS = range(SIZE)
BRIEF = timedelta(seconds=0.2)


@pytest.fixture(scope="module")
def processes():
    needs.require_namespaces()
    with netns.isolated() as namespace, contextlib.ExitStack() as stack:
        env = {"OMP_NUM_THREADS": "1"}
        yield [stack.enter_context(Process(namespace.command(), env=env, patience=110)) for _ in RANKS]


def init(rank, path):
    store = dist.FileStore(os.fspath(path), SIZE)
    dist.init_process_group(
        "burstwire", store=store, rank=rank, world_size=SIZE, timeout=timedelta(seconds=90)
    )


def on_every_rank(check):
    def in_group(rank, path):
        init(rank, path)
        try:
            check(rank)
        finally:
            dist.destroy_process_group()

    def test(processes, tmp_path):
        run(processes, in_group, tmp_path / "store")

    return test


def run(processes, function, *args):
    jobs = [process.start_in_main(function, rank, *args) for rank, process in enumerate(processes)]
    failures = []
    for job in jobs:
        try:
            job.result()
        except BaseException as error:
            failures.append(error)
    if failures:
        raise BaseExceptionGroup("ranks failed", failures)


def same(actual, expected):
    """`assert_close` would cost each rank seconds of imports."""

    def plain(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.tolist()
        return value and [*map(plain, value)]

    if plain(actual) != plain(expected):
        raise AssertionError(f"{actual} is not {expected}")


def of(rank, dtype=torch.float32):
    """That rank's input. Its sums are exact in every dtype."""
    return (torch.arange(6).reshape(3, 2) + 10 * rank).to(dtype)


def total(dtype=torch.float32):
    return sum(of(rank, dtype) for rank in RANKS)


def strided(tensor):
    """An equal tensor, transposed in memory and with gaps."""
    return torch.zeros(*tensor.shape[::-1], 2, dtype=tensor.dtype)[..., 0].t().copy_(tensor)


def check_collectives(rank, dtype, layout, async_op):
    def call(function, *args, **options):
        work = function(*args, **options, async_op=async_op)
        assert work.wait() if async_op else work is None

    def room(rows=3):
        return layout(torch.zeros(rows, 2, dtype=dtype))

    def own():
        return layout(of(rank, dtype))

    everyone, summed = [of(each, dtype) for each in RANKS], total(dtype)
    call(dist.all_reduce, out := own())
    same(out, summed)
    call(dist.broadcast, out := own(), 1)
    same(out, everyone[1])
    call(dist.reduce, out := own(), 2)
    same(out, summed if rank == 2 else own())
    call(dist.all_gather, outs := [room() for _ in RANKS], own())
    same(outs, everyone)
    call(dist.all_gather_single, out := room(9), own())
    same(out, torch.cat(everyone))
    call(dist.gather, own(), outs := [room() for _ in RANKS] if rank == 1 else None, 1)
    same(outs, everyone if rank == 1 else None)
    call(dist.scatter, out := room(), [*map(layout, everyone)] if rank == 2 else None, 2)
    same(out, own())
    call(dist.reduce_scatter, out := room(1), list(own().split(1)))
    same(out[0], summed[rank])
    call(dist.reduce_scatter_single, out := room(1), own())
    same(out[0], summed[rank])
    call(dist.all_to_all_single, out := room(), own())
    same(out, torch.stack([each[rank] for each in everyone]))
    call(dist.all_to_all, outs := [room(1) for _ in RANKS], list(own().split(1)))
    same(outs, [each[rank : rank + 1] for each in everyone])
    call(dist.barrier)


@on_every_rank
def test_contiguous_tensors(rank):
    for async_op in (False, True):
        check_collectives(rank, torch.float32, torch.clone, async_op)
        check_collectives(rank, torch.int64, torch.clone, async_op)


@on_every_rank
def test_strided_tensors(rank):
    for async_op in (False, True):
        check_collectives(rank, torch.float32, strided, async_op)
    whole = of(rank)
    dist.all_reduce(whole[:, 0])
    same(whole, torch.stack([total()[:, 0], of(rank)[:, 1]], 1))


@on_every_rank
def test_bfloat16(rank):
    check_collectives(rank, torch.bfloat16, torch.clone, False)
    check_collectives(rank, torch.bfloat16, strided, True)
    dist.all_reduce(out := of(rank, torch.bfloat16), dist.ReduceOp.AVG)
    same(out, of(1, torch.bfloat16))


@on_every_rank
def test_parts_of_unequal_length(rank):
    parts = [torch.full((each,), each + 1.0) for each in RANKS]
    dist.all_gather(outs := [torch.zeros(each) for each in RANKS], parts[rank])
    same(outs, parts)
    dist.all_to_all_single(out := torch.zeros(3), parts[rank].repeat(SIZE), [*RANKS], [rank] * SIZE)
    same(out, torch.cat(parts))
    dist.reduce_scatter(out := torch.zeros(rank), parts)
    same(out, parts[rank] * SIZE)


@on_every_rank
def test_sparse_tensors(rank):
    # Rank 0 has no entries, and the others share a row.
    dense = [of(each) * (torch.arange(3) < each).unsqueeze(1) for each in RANKS]
    dist.all_reduce(out := dense[rank].to_sparse(1))
    same(out.to_dense(), sum(dense))
    future = dist.all_reduce(dense[rank].to_sparse(), dist.ReduceOp.AVG, async_op=True).get_future()
    same(future.wait()[0].to_dense(), sum(dense) / SIZE)
    with pytest.raises(ValueError, match="summed or averaged"):
        dist.all_reduce(out, dist.ReduceOp.MAX)
    with pytest.raises(ValueError, match="differ in shape"):
        dist.all_reduce(torch.ones(rank + 1).to_sparse())


@on_every_rank
def test_coalesced_calls(rank):
    def inputs(rank):
        return [strided(of(rank)), of(rank)[:, 0].clone()]

    def coalesced(function, *columns):
        with dist._coalescing_manager(async_ops=True) as manager:
            for args in zip(*columns, strict=True):
                function(*args)
        manager.wait()

    sums = [total(), total()[:, 0]]
    coalesced(dist.all_reduce, outs := inputs(rank))
    same(outs, sums)
    coalesced(dist.all_gather_single, outs := [strided(torch.zeros(9, 2)), torch.zeros(9)], inputs(rank))
    same(outs, [*map(torch.cat, zip(*map(inputs, RANKS), strict=True))])
    coalesced(dist.reduce_scatter_single, outs := [strided(torch.zeros(1, 2)), torch.zeros(1)], inputs(rank))
    same(outs, [each[rank : rank + 1] for each in sums])
    dist.all_gather_coalesced(outs := [inputs(9) for _ in RANKS], inputs(rank))
    same(outs, [*map(inputs, RANKS)])


@on_every_rank
def test_subgroups(rank):
    lists = [[0, 1], [1, 2], [0, 1], [2], [0, 1, 2]]
    groups = [(ranks, dist.new_group(ranks)) for ranks in lists]
    # Groups are independent, so their ranks may start them in different orders.
    own = [(ranks, group, of(rank)) for ranks, group in groups if rank in ranks][:: -1 if rank == 1 else 1]
    for work in [dist.all_reduce(out, group=group, async_op=True) for _, group, out in own]:
        work.wait()
    for ranks, _, out in own:
        same(out, sum(map(of, ranks)))
    if rank:
        dist.broadcast(out := of(rank), 2, groups[1][1])
        same(out, of(2))
        dist.destroy_process_group(groups[1][1])
    dist.all_reduce(out := of(rank))
    same(out, total())


@on_every_rank
def test_batch_isend_irecv(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    long, short = torch.zeros(1 << 20), strided(of(9))
    ops = [
        dist.P2POp(dist.isend, torch.full_like(long, rank), after),
        dist.P2POp(dist.isend, strided(of(rank)), before),
        dist.P2POp(dist.irecv, long, before),
        dist.P2POp(dist.irecv, short, after),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    same([long, short], [torch.full_like(long, before), of(after)])


@on_every_rank
def test_a_receive_from_any_rank_names_the_sender(rank):
    if rank:
        dist.send(of(rank), 0, tag=rank)
        return
    for tag in (2, 1):
        out = of(9)
        assert dist.recv(out, tag=tag) == tag
        same(out, of(tag))


@on_every_rank
def test_monitored_barrier_names_the_late_and_leaves_the_group_usable(rank):
    dist.monitored_barrier()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="Ranks 1, 2 failed to pass"):
            dist.monitored_barrier(timeout=BRIEF, wait_all_ranks=True)
    dist.barrier()
    if rank:
        with pytest.raises(dist.DistBackendError, match=f"Rank {rank} successfully reached"):
            dist.monitored_barrier(timeout=BRIEF)
    dist.monitored_barrier()


@on_every_rank
def test_work_is_pending_until_the_last_rank_calls(rank):
    gate, out = dist.new_group(), strided(of(rank))
    if rank == 2:
        dist.barrier(gate)
    work = dist.all_reduce(out, async_op=True)
    future = work.get_future()
    if rank != 2:
        assert not work.is_completed()
        assert not future.done()
        dist.barrier(gate)
    same(future.wait(), [total()])
    assert work.is_completed()
    same(out, total())


@on_every_rank
def test_many_futures_and_a_callback_that_waits_for_a_collective(rank):
    futures = [dist.all_reduce(of(rank) * n, async_op=True).get_future() for n in range(20)]
    same(torch.futures.wait_all(futures), [[total() * n] for n in range(20)])

    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

    same(dist.all_reduce(of(rank), async_op=True).get_future().then(again).wait(), [total() * SIZE])


@on_every_rank
def test_mismatched_shapes_are_an_error_that_names_the_ranks(rank):
    tensor, text = (
        torch.ones(5 if rank == 2 else 4),
        r"rank [01] is all_reduce\(4 .* rank 2 is all_reduce\(5 ",
    )
    work = dist.all_reduce(tensor, group=dist.new_group(), async_op=True)
    with pytest.raises(RuntimeError, match=text):
        work.get_future().wait()
    for call in (work.wait, lambda: dist.all_reduce(tensor.clone())):
        with pytest.raises(dist.DistBackendError, match=text) as caught:
            call()
        assert isinstance(caught.value, ValueError)


@on_every_rank
def test_a_timeout_is_an_error_of_both_libraries(rank):
    group = dist.new_group(timeout=BRIEF)
    if rank == 0:
        with pytest.raises(bw.Timeout) as caught:
            dist.barrier(group)
        assert isinstance(caught.value, dist.DistBackendError)
    dist.barrier()


@on_every_rank
def test_the_timeout_of_a_receive_names_the_sender(rank):
    group = dist.new_group(timeout=BRIEF)
    if rank == 0:
        with pytest.raises(bw.Timeout, match="waiting for rank 1 to send a message with tag 3"):
            dist.recv(of(rank), 1, group, tag=3)
    dist.barrier()


def test_destroy_and_init_again(processes, tmp_path):
    def live(rank):
        # The store outlives the groups, as torchrun's does.
        store = dist.FileStore(os.fspath(tmp_path / "store"), SIZE)
        for _ in range(4):
            dist.init_process_group("burstwire", store=store, rank=rank, world_size=SIZE)
            for group in (None, dist.new_group()):
                same(dist.all_reduce(of(rank), group=group, async_op=True).get_future().wait(), [total()])
            dist.destroy_process_group()
            assert "burstwire-torch" not in [thread.name for thread in threading.enumerate()]

    run(processes, live)
