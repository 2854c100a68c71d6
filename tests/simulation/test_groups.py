"""Groups in virtual time, with ranks that die, stop and are cut off. GROUP_SEEDS sets the number of seeds."""

import itertools
import math
import os
from collections import defaultdict
from contextlib import closing, suppress
from unittest import mock

import numpy as np
import pytest

from burstwire.errors import PeerLost, Timeout, Unreachable
from burstwire.group import Group
from burstwire.group._join import read_options
from burstwire.group._mesh import Mesh
from burstwire.group._rendezvous import Hello, Rendezvous, read_answer
from burstwire.selector import Selector
from tests.simulation.cluster import MICROSECOND, MILLISECOND, SECOND, Cluster, Node

PEER_TIMEOUT, JOIN_TIMEOUT = 6 * SECOND, 40 * SECOND


class Rank(Node):
    """Its program is a generator, which yields the condition that it waits for."""

    def __init__(self, job, rank):
        limits = job.limits
        names = "window", "max_message_size", "read_ahead", "backlog", "peer_timeout"
        super().__init__(job.cluster, rank + 1, **{name: getattr(limits, name) for name in names})
        self.job, self.rank, self.phase = job, rank, "join"
        self.mesh = self.group = self.error = None
        #: The members of each group that it has been in, by the ranks that they joined with.
        self.history = []
        #: When the last all_reduce that has succeeded in its present group began.
        self.summed_at = -1
        self.listen()
        self._script, self._is_ready = self._main(), lambda: True
        self.wake()

    def _poll(self, now):
        due = super()._poll(now)
        return min(self.mesh.native.step(), super()._poll(now)) if self.mesh else due

    def step(self, now):
        due = super().step(now)
        return now if now >= self.stopped_until and self._is_ready() else due

    def program(self):
        while self._is_ready():
            self._is_ready = next(self._script, lambda: False)

    def _alarm(self, duration):
        end = self.cluster.now + duration
        self.cluster.after(duration, lambda: self.due is None or self.wake())
        return lambda: self.cluster.now >= end

    def _enter(self, phase):
        self.phase = phase
        self.job.notice(phase)

    def _main(self):
        try:
            yield from self._join()
            while True:
                with suppress(PeerLost):
                    yield from self._sum_for_ever()
                assert self.job.harmed, f"rank {self.rank} reports a loss, and there was none"
                self._enter("shrink")
                self._adopt((yield from _result(self.group._shrink(None, True))))
        except (PeerLost, Timeout, Unreachable) as error:
            self.error = error.with_traceback(None)
            self.runtime.begin_close(clean=False)
            self.cluster.after(SECOND, lambda: self.due is None or self.kill())

    def _join(self):
        hello, rendezvous = Hello(self.rank, self.job.size, "", 0, ""), None
        if self.rank:
            roster = yield from self._attend(hello)
        else:
            rendezvous = Rendezvous(hello, self.address, self.runtime.local.counters)
            roster = yield from self._gather(rendezvous)
        self.mesh, membership = Mesh.start(self.runtime, self._listener, roster, self.rank)
        self.mesh.rendezvous = rendezvous
        self._adopt(membership)
        with suppress(PeerLost):
            yield from _result(self.group.barrier(async_op=True))

    def _attend(self, hello):
        yield self._alarm(self.cluster.random.randrange(self.job.stagger))
        attempt = self.dial(1, hello.pack())
        yield lambda: attempt.result
        conn = attempt.take()
        self._enter("join")
        try:
            return read_answer((yield from _result(conn.irecv())), hello.size)
        finally:
            conn._close_quietly()

    def _gather(self, rendezvous):
        is_late = self._alarm(JOIN_TIMEOUT)
        with Selector() as selector:
            selector.register(self._listener)
            while not rendezvous.is_complete:
                yield lambda: is_late() or selector.select(timeout=0)
                if is_late():
                    rendezvous.fail(rendezvous.timeout())
                    raise rendezvous.failure
                for member in selector.select(timeout=0):
                    if member is self._listener:
                        selector.register(conn := member.accept(timeout=0))
                        rendezvous.admit(conn)
                    else:
                        selector.unregister(member)
                        rendezvous.hear(member)
        with mock.patch("secrets.randbits", self.cluster.random.getrandbits):
            return rendezvous.form()

    def _adopt(self, membership):
        self.group, self.summed_at = Group._of(self.mesh, membership), -1
        members = self.group._identity()[1]
        assert members == sorted(members)
        assert members[self.group.rank] == self.rank
        self.history.append(members)

    def _sum_for_ever(self):
        total, lengths = sum(1 << rank % 32 for rank in self.history[-1]), self.job.lengths
        for call in itertools.count():
            self._enter("sum")
            began_at = self.cluster.now
            pattern = np.arange(lengths[call % len(lengths)]) + call + 1000 * len(self.history)
            buffer = pattern << self.rank % 32
            yield from _result(self.group.all_reduce(buffer, async_op=True))
            assert np.array_equal(buffer, pattern * total), f"rank {self.rank}"
            self.summed_at = began_at
            # The pauses grow, so that a long wait for the next fault is cheap.
            yield self._alarm(min(10 ** min(call, 9) * MICROSECOND, 2 * SECOND))


def _result(transfer):
    yield transfer.done
    return transfer.wait(timeout=0)


class Job:
    """Each fault of the plan strikes shortly after some rank has next entered its phase."""

    def __init__(self, cluster, size, *, plan=(), lengths=(1,), stagger=MILLISECOND):
        self.cluster, self.size, self.plan = cluster, size, list(plan)
        self.lengths, self.stagger = lengths, stagger
        options = read_options({"transport": cluster.network, "peer_timeout": PEER_TIMEOUT / SECOND})
        self.limits = options.registry.limits
        #: The fault, and the rank with the phase that it was in.
        self.harmed = []
        self.killed, self.calm_at = set(), 0
        self.ranks = [Rank(self, rank) for rank in range(size)]

    @property
    def running(self):
        return [rank for rank in self.ranks if rank.rank not in self.killed and not rank.error]

    def notice(self, phase):
        pick = self.cluster.random
        while self.plan and self.plan[0][0] == phase and pick.random() < 0.5:
            fault, delay = self.plan.pop(0)[1], int(self.stagger * 10 ** pick.uniform(-2, 1))
            self.calm_at = max(self.calm_at, self.cluster.now + delay + 1)
            self.cluster.after(delay, lambda fault=fault: self._strike(fault))

    def _strike(self, fault):
        cluster, pick, running = self.cluster, self.cluster.random, self.running
        if len(running) < 2:
            return
        # The lowest rank leads the joining and the shrinking.
        victim = running[0] if pick.random() < 0.4 else pick.choice(running)
        self.harmed.append((fault, victim.rank, victim.phase))
        if fault == "kill":
            self.killed.add(victim.rank)
            return victim.kill()
        duration = int(PEER_TIMEOUT * pick.uniform(1, 3))
        self.calm_at = max(self.calm_at, cluster.now + duration)
        if fault == "stop":
            victim.stopped_until = cluster.now + duration
        else:
            cluster.network.set_partition({victim.port}, True)
            cluster.after(duration, lambda: cluster.network.set_partition({victim.port}, False))

    def is_settled(self):
        """Whether each running rank has summed since the last fault, in a group whose members all agree."""
        holders = defaultdict(list)
        for rank in self.running:
            if rank.summed_at < self.calm_at:
                return False
            holders[tuple(rank.history[-1])].append(rank.rank)
        return all(list(members) == ranks for members, ranks in holders.items())

    def describe(self):
        lines = [f"{rank.rank}: {rank.phase} {rank.history} {rank.error!r}" for rank in self.ranks]
        return "\n".join([f"faults: {self.harmed}", *lines])


def run(seed):
    """Returns what has happened, by name."""
    with closing(Cluster(seed)) as cluster:
        pick = cluster.random
        delay = pick.choice((20, 200, 2000)) * MICROSECOND
        noise = {name: pick.choice((0, 0.01, 0.1)) for name in ("loss", "duplicate", "reorder")}
        cluster.network.configure(delay=delay / SECOND, **noise)
        faults = pick.choice((["kill"], ["kill"], ["kill", "stop", "cut"]))
        phases = [pick.choice(("join", "sum", "sum")), *pick.choices(("sum", "shrink", "shrink"), k=3)]
        plan = [(phase, pick.choice(faults)) for phase in phases[: pick.randint(1, 4)]]
        lengths = pick.choices((1, 7, 1000, 20_000), (4, 4, 2, 1), k=5)
        job = Job(cluster, pick.randint(2, 9), plan=plan, lengths=lengths, stagger=2 * delay)
        try:
            cluster.run_for(SECOND)
            assert cluster.run_until(job.is_settled, 300 * SECOND), "a rank hangs, or the ranks disagree"
            check_survivors(job)
        except BaseException as error:
            error.add_note(f"seed {seed}, {job.describe()}")
            raise
        return {f"{fault} in {phase}" for fault, _, phase in job.harmed} | {
            f"{type(rank.error).__name__} in {rank.phase}" for rank in job.ranks if rank.error
        }


def check_survivors(job):
    failed = [rank for rank in job.ranks if rank.error]
    assert all(isinstance(rank.error, PeerLost) for rank in failed if rank.history)
    if any(not rank.history for rank in failed):
        assert any(phase == "join" or not victim for _, victim, phase in job.harmed), "a rank could not join"
    if all(fault == "kill" for fault, _, _ in job.harmed):
        assert not any(rank.history for rank in failed), "a survivor was left out"
        for rank in job.running:
            assert rank.history[-1] == [other.rank for other in job.running]
            assert rank.history == job.running[0].history


def test_survivors_agree_and_go_on():
    seen = set()
    for seed in range(int(os.environ.get("GROUP_SEEDS", "100"))):
        seen.update(run(seed))
    assert {"kill in join", "kill in sum", "kill in shrink", "stop in sum", "cut in sum"} <= seen


@pytest.mark.parametrize("seed", [1623, 2154])
def test_a_rank_that_only_some_have_given_up_dialling(seed):
    assert "cut in join" in run(seed)


def most_links(size):
    with closing(Cluster(0, delay=50e-6)) as cluster:
        job, end = Job(cluster, size), cluster.now + SECOND
        # Small strides, since every further all_reduce of 1,024 ranks costs a second.
        while not job.is_settled():
            assert cluster.now < end
            cluster.run_for(100 * MICROSECOND)
        assert all(rank.history == [list(range(size))] and not rank.error for rank in job.ranks)
        return max(rank.mesh.native.link_count() for rank in job.ranks)


def test_links_grow_as_the_logarithm_of_the_size():
    links = {size: most_links(size) for size in (16, 128, 1024)}
    assert all(count <= 3 * math.log2(size) for size, count in links.items()), links
