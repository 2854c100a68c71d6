"""Wherever a signal handler raises in a call that makes a group, no other rank waits in that group."""

import contextlib
import itertools

import pytest

import burstwire as bw
from tests.support.interrupts import Interrupt, at_point, interrupt

CALLS = {"split": lambda group: group.split(0), "shrink": lambda group: group.shrink()}


def interrupted(point, call, group):
    """Whether the call got that far, and its result. If it had not begun, the rank makes it again."""
    before = group.stats()["collectives"]
    reached, result = at_point(point, interrupt, lambda: call(group))
    assert isinstance(result, Interrupt | bw.Group), result
    has_begun = group.closed or group.stats()["collectives"] > before
    return reached, result if has_begun else call(group)


def sweep(everybody, name):
    for point in itertools.count():
        with everybody.split(0) as group:
            reached = made = False
            with contextlib.suppress(bw.PeerLost):
                if group.rank == 0:
                    reached, made = interrupted(point, CALLS[name], group)
                else:
                    made = CALLS[name](group)
                if isinstance(made, bw.Group):
                    with made:
                        made.barrier(timeout=10)
            # Rank 0 still keeps the exception here, and with it the frames of the call.
            if not everybody.broadcast_object(reached):
                return point
            group.abort()


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_each_point_leaves_no_rank_waiting(ranks, name):
    assert min(ranks(2, secret="sesame").run(sweep, name)) > 3
