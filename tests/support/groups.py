"""Ranks of a group in processes of their own, and what NumPy says that each collective gives."""

import functools
import operator
import os
import zlib

import numpy as np

import burstwire as bw

SECRET = "correct horse battery staple"
#: In a rank's process: its group.
current = None

UFUNCS = {
    **{"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum},
    **{"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor},
}
_OPS = {"b": UFUNCS.keys() - {"avg"}, "f": {"sum", "avg", "prod", "min", "max"}, "c": {"sum", "avg", "prod"}}
DTYPES = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
KINDS = [
    "barrier",
    "broadcast",
    "reduce",
    "all_reduce",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
]


def ops_for(dtype):
    return sorted(_OPS.get(np.dtype(dtype).kind, _OPS["b"]))


def free_address():
    with bw.listen("127.0.0.1:0") as listener:
        return listener.address


def join(address, rank, size, **options):
    global current
    current = bw.Group(address, rank=rank, size=size, **{"timeout": 60} | options)


def on_group(function, *args):
    return function(current, *args)


def adopt(group):
    global current
    current = group
    return group.rank, group.size


class Ranks:
    """One group, with a rank in each of the processes."""

    def __init__(self, processes, address=None, **options):
        self.processes, address = processes, address or free_address()
        size = len(processes)
        for job in [
            each.start_in_main(join, address, rank, size, **options) for rank, each in enumerate(processes)
        ]:
            job.result()

    def start(self, function, *args, ranks=None):
        """Calls `function(group, *args)` in the main thread of each of those processes."""
        ranks = range(len(self.processes)) if ranks is None else ranks
        return [self.processes[rank].start_in_main(on_group, function, *args) for rank in ranks]

    def run(self, function, *args, ranks=None):
        __tracebackhide__ = True
        return [job.result() for job in self.start(function, *args, ranks=ranks)]


def failure(group, function, *args):
    """The type of what the function raises, its text, and the ranks that it names."""
    try:
        function(group, *args)
    except Exception as error:
        return type(error).__name__, str(error), getattr(error, "ranks", None)
    raise AssertionError("it did not raise")


def die(group=None):
    os.kill(os.getpid(), 9)


def values(rank, dtype, count, op="sum"):
    """Small whole numbers, so that a float's result is exact in any order. Integers overflow."""
    random, kind = np.random.default_rng(rank), np.dtype(dtype).kind
    if kind in "iu":
        return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype).copy()
    most = 2 if op == "prod" else 9
    real, imaginary = random.integers(0 if kind == "b" else -most, most + (kind != "b"), (2, count), np.int8)
    return (real % 2 if kind == "b" else real + 1j * imaginary if kind == "c" else real).astype(dtype)


def reduced(size, dtype, count, op):
    result = functools.reduce(UFUNCS[op], (values(rank, dtype, count, op) for rank in range(size)))
    return result / size if op == "avg" else result


def check(group, kind, dtype, count, op="sum", root=0, async_op=False):
    """Runs one collective, compares it with NumPy, and returns what must be the same on every rank."""
    rank, size, root = group.rank, group.size, root % group.size
    own, out = (functools.partial(values, rank, dtype, op=op), functools.partial(np.zeros, dtype=dtype))

    def call(*args):
        transfer = getattr(group, kind)(*args, async_op=async_op)
        assert (transfer.wait() if async_op else transfer) is None

    def gathered(counts):
        return [values(other, dtype, counts(other), op) for other in range(size)]

    match kind:
        case "barrier":
            call()
            result = expected = out(0)
        case "broadcast":
            call(result := own(count), root)
            expected = values(root, dtype, count, op)
        case "reduce":
            call(result := own(count), root, op)
            expected = reduced(size, dtype, count, op) if rank == root else own(count)
        case "all_reduce":
            call(result := own(count), op)
            expected = reduced(size, dtype, count, op)
        case "all_gather":
            call(result := out(size * count), own(count))
            expected = np.concatenate(gathered(lambda _: count))
        case "gather":
            call(result := out(size * count), own(count), root)
            expected = np.concatenate(gathered(lambda _: count)) if rank == root else out(size * count)
        case "scatter":
            call(result := out(count), own(size * count) if rank == root else None, root)
            expected = values(root, dtype, size * count, op)[rank * count :][:count]
        case "reduce_scatter":
            call(result := out(count), own(size * count), op)
            expected = reduced(size, dtype, size * count, op)[rank * count :][:count]
        case "all_to_all":
            # With a root other than 0, the parts are uneven.
            splits = [
                [count * ((root * (one + 2 * other) + 1) % 3) for other in range(size)] for one in range(size)
            ]
            coming = [*map(operator.itemgetter(rank), splits)]
            call(
                result := out(sum(coming)), own(sum(splits[rank])), *([coming, splits[rank]] if root else [])
            )
            whole = gathered(lambda other: sum(splits[other]))
            parts = [np.split(whole[other], np.cumsum(splits[other]))[rank] for other in range(size)]
            expected = np.concatenate(parts)
    if op == "avg":
        np.testing.assert_allclose(result, expected, atol=8 * 9 * np.finfo(dtype).eps)
    else:
        assert np.array_equal(result, expected), f"rank {rank} has {result}, and not {expected}"
    return zlib.crc32(result) if kind in ("all_reduce", "all_gather", "broadcast") else None
