"""A rank's work in the soak test: rounds of collectives, each compared with what NumPy gives."""

import itertools
import random
import time

import numpy as np

import burstwire as bw
from tests.soak.styles import PATIENCE
from tests.support.traffic import KiB

PAUSE = 0.1


def _part(rank, number, length):
    return np.arange(length, dtype=np.int32) * (rank + 1) + number


def _use_a_subgroup(group):
    with group.split(group.rank % 2, timeout=PATIENCE) as half:
        try:
            members = half.all_gather_object(group.rank, timeout=PATIENCE)
        except bw.PeerLost:
            # That error has the subgroup's numbers, and may name a survivor. This one names the dead rank.
            group.barrier(timeout=PATIENCE)
            raise
    assert members == [*range(group.rank % 2, group.size, 2)]


def rounds(group, wants_to_stop):
    """Yields after each round, until some rank wants to stop."""
    draw, ranks = random.Random(0), range(group.size)
    for number in itertools.count():
        length = draw.randrange(1, draw.choices([16, 4 * KiB, 512 * KiB], [70, 29, 1])[0])
        parts = [_part(rank, number, length) for rank in ranks]
        mine, total, gathered = parts[group.rank], parts[group.rank].copy(), np.empty_like(parts)

        reduction = group.all_reduce(total, async_op=True)
        group.all_gather(gathered, mine, timeout=PATIENCE)
        reduction.wait(timeout=PATIENCE)
        assert (total == sum(parts)).all()
        assert (gathered == parts).all()

        left, right = (group.rank - 1) % group.size, (group.rank + 1) % group.size
        send = group.isend(mine, right, tag=number)
        assert group.recv_into(total, tag=number, timeout=PATIENCE) == (mine.nbytes, left)
        send.wait(timeout=PATIENCE)
        assert (total == parts[left]).all()

        if number % 2 == 0:
            _use_a_subgroup(group)

        votes = group.all_gather_object(wants_to_stop(), timeout=PATIENCE)
        yield
        if any(votes):
            return
        time.sleep(PAUSE)
