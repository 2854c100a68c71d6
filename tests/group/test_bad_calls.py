"""Calls that are wrong, that do not match, or that a rank never makes."""

import numpy as np
import pytest

import burstwire as bw
from tests.support.groups import Ranks, check, failure


def floats(count, dtype="f4"):
    return np.zeros(count, dtype)


ODD_ONES_OUT = {
    "length": (lambda group: group.all_reduce(floats(5)), "5 of float32"),
    "long": (lambda group: group.all_reduce(floats(3_000_000)), "3000000 of float32"),
    "dtype": (lambda group: group.all_reduce(floats(4, "i4")), "4 of int32"),
    "op": (lambda group: group.all_reduce(floats(4), "max"), "op='max'"),
    "kind": (lambda group: group.barrier(), "barrier"),
}


@pytest.mark.parametrize(("odd", "shown"), ODD_ONES_OUT.values(), ids=ODD_ONES_OUT.keys())
def test_calls_that_do_not_match_raise_on_every_rank_and_show_both(ranks, odd, shown):
    def call(group):
        odd(group) if group.rank == 2 else group.all_reduce(floats(4))

    for kind, text, _ in ranks(3).run(failure, call):
        assert kind == "ValueError"
        assert all(part in text for part in ("rank 2", shown, "all_reduce(4 of float32, op='sum')"))


def test_ranks_that_each_wait_for_another_root_do_not_hang(ranks):
    for kind, text, _ in ranks(2).run(failure, lambda group: group.broadcast(floats(1), 1 - group.rank)):
        assert (kind, "src=0" in text, "src=1" in text) == ("ValueError", True, True)


def test_a_rank_whose_arguments_are_refused_does_not_leave_the_others_waiting(ranks):
    results = ranks(3).run(failure, lambda group: group.all_gather(floats(3 + (group.rank == 1)), floats(1)))
    assert all(kind == "ValueError" and "rank 1" in text for kind, text, _ in results)
    assert "`out` has 16 bytes, but needs 3 times the 4 of `buf`" in results[1][1]


@pytest.mark.parametrize("odd", [{"timeout": -1}, {"dst": 0.0}])
def test_a_call_that_is_refused_for_a_number_still_counts(ranks, odd):
    def calls(group):
        if group.rank:
            failure(group, lambda group: group.reduce(floats(1), **odd))
        group.reduce(floats(1))
        group.barrier()

    assert [kind for kind, _, _ in ranks(2).run(failure, calls)] == ["ValueError"] * 2


def test_a_rank_that_is_out_of_step_after_a_refusal_elsewhere_does_not_hang(spawn):
    """Only shared memory has rounds, in which a rank can fall behind."""

    def calls(group):
        if group.rank:
            failure(group, lambda group: group.broadcast(b"read-only", 0))
        else:
            group.broadcast(b"read-only", 0)
        group.broadcast(floats(1), 1)
        group.recv_into(floats(1))

    assert [kind for kind, _, _ in Ranks([spawn(), spawn()]).run(failure, calls)] == ["ValueError"] * 2


def test_a_timeout_counts_while_the_call_waits_for_its_turn(ranks):
    def calls(group):
        group.barrier(async_op=True)
        group.barrier(timeout=0.1)

    [(kind, text, _)] = ranks(2).run(failure, calls, ranks=[0])
    assert (kind, "rank 1 had not called it" in text) == ("Timeout", True)


def test_a_close_that_times_out_says_so(ranks):
    def calls(group):
        group.isend(bytes(1_000_000), 1)
        group.close(timeout=0.05)

    assert ranks(2).run(failure, calls, ranks=[0])[0][0] == "Timeout"


def test_bad_arguments_that_all_ranks_give_leave_the_group_usable(ranks):
    def calls(group):
        for cause, call in {
            "op='band' makes no sense for float32": lambda: group.all_reduce(floats(1), "band"),
            "median": lambda: group.all_reduce(floats(1), "median"),
            "native byte order": lambda: group.all_reduce(floats(1, ">f4")),
            "src=2 is no rank": lambda: group.broadcast(floats(1), 2),
            "read-only|writable": lambda: group.all_reduce(b"x"),
            "contiguous": lambda: group.all_reduce(floats(4)[::2]),
            "list": lambda: group.all_reduce([1.0]),
            "overlap": lambda: group.all_to_all(same := floats(2), same),
            "in_splits": lambda: group.all_to_all(floats(2), floats(2), None, [3, -1]),
            "dst=5": lambda: group.send(b"", 5),
            "color='red'": lambda: group.split("red"),
            "color=''": lambda: group.split(""),
            "color=array": lambda: group.split(floats(2)),
            "pickle": lambda: group.all_gather_object((each for each in ()) if group.rank else 0),
        }.items():
            with pytest.raises((ValueError, TypeError, BufferError), match=cause):
                call()
            check(group, "all_reduce", "f4", 10)

    ranks(2, secret="sesame").run(calls)


def test_a_timeout_names_the_ranks_that_are_missing_and_shrink_gives_a_fresh_group(ranks):
    def call(group):
        group.all_reduce(floats(1), timeout=1 if group.rank == 0 else None)

    def again(group):
        with group.shrink() as fresh:
            check(fresh, "all_reduce", "f4", 10)
            return fresh.size

    world = ranks(4)
    for kind, text, _ in world.run(failure, call, ranks=[0, 2]) + world.run(failure, call, ranks=[1]):
        assert (kind, "ranks 1, 3 had not called it" in text) == ("Timeout", True)
    assert world.run(again) == [4] * 4


def test_objects_need_a_secret_or_shared_memory(ranks, transport):
    def gather(group):
        try:
            return group.all_gather_object(group.rank)
        except bw.AuthError:
            return "refused"

    assert ranks(2).run(gather) == [[0, 1] if transport == "auto" else "refused"] * 2
