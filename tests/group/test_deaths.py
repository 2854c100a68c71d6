"""A rank that dies, leaves or is interrupted raises on the others, and they go on together."""

import functools
import os
import threading

import numpy as np
import pytest

import burstwire as bw
from tests.support import groups
from tests.support.groups import check, die, failure, free_address
from tests.support.peer import wait_until


def survive(group, size, count=10):
    """Reduces until only `size` ranks are left. Returns their first ranks, and those that errors named."""
    first, lost = group.rank, set()
    while True:
        try:
            check(group, "all_reduce", "f4", count)
            if group.size == size:
                group.all_gather(members := np.zeros(size, int), np.array([first]))
                return members.tolist(), sorted(lost)
        except bw.PeerLost as error:
            lost = lost or set(error.ranks)
            group = groups.current = group.shrink(timeout=60)


def die_while_reducing(group, count):
    check(group, "all_reduce", "f4", count)
    threading.Timer(0.01, die).start()
    survive(group, 0, count)


@pytest.mark.parametrize(("victim", "count"), [(0, 10), (2, 10), (0, 2_000_000), (3, 2_000_000)])
def test_a_rank_that_is_killed_in_a_collective(ranks, victim, count):
    world, others = ranks(4, peer_timeout=3), [rank for rank in range(4) if rank != victim]
    world.start(die_while_reducing, count, ranks=[victim])
    assert world.run(survive, 3, count, ranks=others) == [(others, [victim])] * 3


@pytest.mark.parametrize("second", [0, 3])
def test_a_rank_that_is_killed_during_shrink(ranks, second):
    def die_while_shrinking(group):
        assert failure(group, check, "all_reduce", "f4", 10)[0] == "PeerLost"
        threading.Timer(0.05, die).start()
        group.shrink()

    world, others = ranks(5, peer_timeout=3), [rank for rank in range(5) if rank not in (1, second)]
    world.processes[1].kill()
    world.start(die_while_shrinking, ranks=[second])
    early = world.start(survive, 3, ranks=others[:2])
    # The agreement cannot end before the last survivor has called.
    world.processes[second].wait()
    assert [job.result()[0] for job in early + world.start(survive, 3, ranks=others[2:])] == [others] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_the_group_forms(spawn, transport, victim):
    def die_after_hello():
        from burstwire.group import _join, _rendezvous

        _join._hear = lambda conn, deadline: conn.flush() or die()
        _rendezvous.Rendezvous.form = lambda self: die()

    address, processes = free_address(), [spawn() for _ in range(3)]
    processes[victim].run(die_after_hello)
    options = {"transport": transport, "peer_timeout": 3}
    jobs = [
        each.start_in_main(groups.join, address, rank, 3, **options) for rank, each in enumerate(processes)
    ]
    if victim == 0:
        for job in jobs[1:]:
            with pytest.raises(bw.PeerLost, match="lost rank 0"):
                job.result()
    else:
        assert [jobs[rank].result() for rank in (0, 2)] == [None] * 2
        jobs = [processes[rank].start_in_main(groups.on_group, survive, 2) for rank in (0, 2)]
        assert [job.result() for job in jobs] == [([0, 2], [1])] * 2


def test_a_subgroup_without_the_dead_rank_goes_on(ranks):
    def split(group):
        groups.half = group.split(group.rank // 2)

    world = ranks(4, peer_timeout=3)
    world.run(split)
    world.run(bw.Group.barrier, ranks=range(4))
    world.processes[3].kill()
    [(kind, text, lost)] = world.run(lambda _: failure(groups.half, bw.Group.barrier), ranks=[2])
    assert (kind, lost, "numbered 3 in the first group" in text) == ("PeerLost", [1], True)
    world.run(lambda _: check(groups.half, "all_reduce", "f4", 10), ranks=[0, 1])


def test_a_grid_recovers_if_each_rank_aborts_its_subgroups_first(ranks):
    def work(group):
        row, column = group.split(group.rank // 2), group.split(group.rank % 2)
        try:
            group.barrier()
            if group.rank == 3:
                row.barrier()
                die()
            while True:
                row.barrier()
                column.barrier()
        except bw.PeerLost:
            row.abort()
            column.abort()
        return group.shrink().size

    assert [job.result() for job in ranks(4, peer_timeout=3).start(work)[:3]] == [3] * 3


@pytest.mark.parametrize("options", [{}, {"transport": "udp"}], ids=["one host", "a host each"])
def test_nobody_waits_in_a_subgroup_for_a_rank_whose_split_has_failed(ranks, options):
    """A death can fail a collective on one survivor after it has succeeded on another."""

    def gather_and_fail(group, *args, **kwargs):
        bw.Group.all_gather(group, *args, **kwargs)
        raise bw.PeerLost("as if a rank had died at the last moment")

    def work(group):
        if group.rank == 0:
            group.all_gather = functools.partial(gather_and_fail, group)
        try:
            with group.split(0) as half:
                half.barrier()
        except bw.PeerLost as lost:
            return lost.ranks, group.shrink().size

    assert ranks(3, **options).run(work) == [([], 3), ([0], 3), ([0], 3)]


@pytest.mark.parametrize("how", ["close", "abort", "exit"])
def test_a_rank_that_leaves_is_lost_to_those_that_need_it(ranks, how):
    world = ranks(3)
    waiting = world.start(survive, 2, ranks=[0, 2])
    if how == "exit":
        world.processes[1].begin_exit()
        assert world.processes[1].wait() == 0
    else:
        world.run(getattr(bw.Group, how), ranks=[1])
    assert [job.result() for job in waiting] == [([0, 2], [1])] * 2


@pytest.mark.parametrize("leaver", [0, 2])
def test_shrink_leaves_out_a_rank_that_has_left_only_this_group(ranks, leaver):
    def calls(group):
        part = group.split(0)
        result = part.abort() if group.rank == leaver else survive(part, 2)
        group.barrier()
        return result

    assert ranks(3).run(calls)[1] == ([rank for rank in range(3) if rank != leaver], [leaver])


def test_a_thread_in_shrink_does_not_hold_up_an_exit(ranks):
    def start(group):
        threading.Thread(target=failure, args=(group, bw.Group.shrink), daemon=True).start()
        wait_until(lambda: group.closed)

    pair = ranks(2)
    pair.run(start, ranks=[1])
    pair.processes[1].begin_exit()
    assert pair.processes[1].wait() == 0


def test_an_exit_finishes_what_was_started(ranks):
    def start(group):
        group.broadcast(np.ones(3_000_000), 0, async_op=True)
        group.isend(bytes(1_000_000), 1)

    def finish(group):
        group.broadcast(ones := np.zeros(3_000_000), 0)
        return bool(ones.all()), group.recv_into(bytearray(1_000_000), 0)

    pair = ranks(2)
    pair.run(start, ranks=[0])
    pair.processes[0].begin_exit()
    assert pair.run(finish, ranks=[1]) == [(True, (1_000_000, 0))]
    assert pair.processes[0].wait() == 0


def test_ctrl_c_ends_a_collective_and_the_others_hear_of_it(ranks):
    def interrupted(group):
        threading.Timer(0.2, os.kill, (os.getpid(), 2)).start()
        with pytest.raises(KeyboardInterrupt):
            group.barrier()

    world = ranks(3)
    waiting = world.start(failure, bw.Group.barrier, ranks=[0])
    world.run(interrupted, ranks=[1])
    assert waiting[0].result()[::2] == ("PeerLost", [1])


def test_a_forked_child_cannot_use_or_harm_the_group(ranks):
    def fork(group):
        if not (child := os.fork()):
            try:
                failure(group, bw.Group.barrier)
                group.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        check(group, "all_reduce", "f4", 10)

    ranks(2).run(fork)
