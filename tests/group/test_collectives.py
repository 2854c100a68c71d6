"""Every collective, dtype and operation against NumPy, with 1 to 8 ranks, on one host and over several."""

import contextlib
import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import groups, needs, netns
from tests.support.groups import DTYPES, KINDS, SECRET, Ranks, check, ops_for
from tests.support.peer import Process

#: The host of each rank. No host's ranks follow each other, and the first few ranks make uneven hosts too.
LAYOUTS = {"one host": [0] * 8, "mixed hosts": [0, 1, 0, 2, 1, 0, 0, 1], "a host each": None}
#: In a rank's process: the subgroup of the first ranks, by its size.
subgroups = {}


def split_by_size(group):
    for size in range(1, group.size + 1):
        subgroups[size] = group.split(0 if group.rank < size else None)


def check_in(group, size, *args):
    return check(subgroups[size], *args)


@pytest.fixture(scope="module", params=LAYOUTS)
def world(request):
    with contextlib.ExitStack() as stack:
        if request.param == "mixed hosts":
            needs.require_namespaces()
            hosts = stack.enter_context(netns.routed())
            prefixes, address = (
                [hosts[host].command() for host in LAYOUTS[request.param]],
                f"{hosts[0].ipv4}:7000",
            )
        else:
            prefixes, address = [()] * 8, None
        processes = [stack.enter_context(Process(prefix, patience=100)) for prefix in prefixes]
        world = Ranks(
            processes, address, secret=SECRET, transport="auto" if LAYOUTS[request.param] else "udp"
        )
        world.run(split_by_size)
        assert (
            world.run(lambda group: group.stats()["hosts"])
            == [len(set(LAYOUTS[request.param] or range(8)))] * 8
        )
        yield world


def run(world, size, *args):
    assert len(set(world.run(check_in, size, *args, ranks=range(size)))) == 1


@st.composite
def calls(draw):
    dtype = draw(st.sampled_from(DTYPES))
    count = draw(st.integers(0, 70) | st.integers(0, 300_000 // np.dtype(dtype).itemsize))
    op, root = draw(st.sampled_from(ops_for(dtype))), draw(st.integers(0, 7))
    return draw(st.sampled_from(KINDS)), dtype, count, op, root, draw(st.booleans())


@settings(deadline=None, max_examples=int(os.environ.get("GROUP_EXAMPLES", 300)))
@given(st.integers(1, 8), calls())
def test_any_call(world, size, call):
    run(world, size, *call)


def test_each_dtype_with_each_operation(world):
    for dtype in DTYPES:
        for op, kind in itertools.product(ops_for(dtype), ["reduce", "all_reduce", "reduce_scatter"]):
            run(world, 3, kind, dtype, 301, op, 1)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_long_buffers(world, kind):
    for size in (2, 5):
        whole = 9_000_003 if kind in ("broadcast", "reduce", "all_reduce") else 9_000_003 // size
        run(world, size, kind, "u1", whole, "sum", 1)


def random_sums(group):
    results = []
    for count in (5, 100_000):
        array = np.random.default_rng(group.rank).standard_normal(count, np.float32)
        group.all_reduce(array)
        results.append(array.tobytes())
    return results


def test_floats_have_the_same_bits_on_every_rank_and_in_every_run(world):
    first, *others = world.run(random_sums) + world.run(random_sums)
    assert all(other == first for other in others)
    for result in first:
        parts = [
            np.random.default_rng(rank).standard_normal(len(result) // 4, np.float32) for rank in range(8)
        ]
        np.testing.assert_allclose(np.frombuffer(result, np.float32), sum(parts), atol=1e-5)


def test_an_average_of_16_bit_floats_does_not_overflow_and_a_nan_wins(world):
    def reduce(group):
        large, odd = np.full(3, 60000, "f2"), np.array([np.nan if group.rank == 5 else group.rank, 1.0])
        group.all_reduce(large, "avg")
        group.reduce_scatter(mean := np.zeros(1, "f2"), np.full(8, 60000, "f2"), "avg")
        group.all_reduce(odd, "min")
        assert np.allclose([*large, *mean], 60000, rtol=0.01)
        assert np.array_equal(odd, [np.nan, 1], equal_nan=True)

    world.run(reduce)


def test_in_place_forms_and_inputs_that_are_strided_or_read_only(world):
    def calls(group):
        rank, table = group.rank, np.zeros((8, 50_000))
        table[rank] = rank
        group.all_gather(table, table[rank])
        assert (range(8) == table.T).all()
        group.reduce_scatter(table[rank], table)
        assert (table[rank] == 8 * rank).all()
        group.all_gather(evens := np.zeros((8, 2), int), np.array([rank, -1, rank, -1])[::2])
        assert (range(8) == evens.T).all()
        group.broadcast(text := b"hello" if rank == 3 else bytearray(5), 3)
        assert text == b"hello"
        group.all_to_all(
            rows := np.zeros((8, 3), int), np.full((8, 3), rank), [1] * 8, [1] * 8 if rank else None
        )
        assert (range(8) == rows.T).all()

    world.run(calls)


def test_many_calls_in_flight_finish_in_order(world):
    def calls(group):
        arrays = [np.full(1000 * number, group.rank + number) for number in range(40)]
        transfers = [group.all_reduce(array, async_op=True) for array in arrays[:-1]]
        group.all_reduce(arrays[-1])
        assert all(transfer.done() and not transfer.cancel() for transfer in transfers[:-1])
        assert all((array == 28 + 8 * number).all() for number, array in enumerate(arrays))

    world.run(calls)


def test_objects_and_split(world):
    def calls(group):
        rank = group.rank
        weights = group.broadcast_object({"w": np.arange(100_000)} if rank == 2 else None, 2)
        assert weights["w"].flags.writeable
        assert np.array_equal(weights["w"], np.arange(100_000))
        assert group.all_gather_object("x" * rank) == ["x" * other for other in range(8)]
        with group.split(rank % 2, key=-rank) as half, half.split(half.rank // 2) as quarter:
            assert half.all_gather_object(rank) == [*range(rank % 2, 8, 2)][::-1]
            check(quarter, "all_reduce", "i4", 10)
            return half.rank, quarter.size

    assert world.run(calls) == [(3 - rank // 2, 2) for rank in range(8)]


def test_nothing_was_lost_on_the_way(world):
    assert world.run(groups.check, "barrier", "u1", 0) == [None] * 8
    assert world.run(lambda group: group.stats()["connections_lost"]) == [0] * 8
