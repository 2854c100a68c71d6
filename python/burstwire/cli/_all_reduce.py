"""`burstwire perf --all-reduce`: the time of a group's `all_reduce`, by size."""

import array
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

from burstwire._waiting import Deadline
from burstwire.address import Address
from burstwire.cli import _load
from burstwire.cli._common import Failure
from burstwire.errors import ConfigError
from burstwire.group import Group
from burstwire.group._join import join, read_options
from burstwire.group._launcher import Seat, is_launched
from burstwire.params import _units

SIZES = (8, _units.KIB, 64 * _units.KIB, _units.MIB, 16 * _units.MIB, 64 * _units.MIB)
_PATIENCE = 60.0
_RANK = "from burstwire.cli._all_reduce import serve; serve()"


def _measure(group: Group, duration: float) -> Iterator[dict[str, float]]:
    """The first call of each size is checked. The timed ones add zeros, which cannot overflow."""
    for size in SIZES:
        numbers = array.array("f", [group.rank % 100]) * (size // 4)
        group.all_reduce(numbers)
        if numbers != array.array("f", [sum(rank % 100 for rank in range(group.size))]) * len(numbers):
            raise Failure(f"a sum of {size} bytes is wrong at rank {group.rank}")
        zeros, count, took = memoryview(bytearray(size)).cast("f"), 1, array.array("d", [0])
        while True:
            start = time.perf_counter()
            for _ in range(count):
                group.all_reduce(zeros)
            took[0] = time.perf_counter() - start
            group.all_reduce(took, "max")
            if took[0] >= duration / 3:
                break
            count *= 3
        yield {
            "size": size,
            "microseconds": took[0] / count * 1e6,
            "bytes_per_second": size * count / took[0],
        }


def serve() -> None:
    """A rank that `run` has started. Its arguments come by standard input, since they hold the secret."""
    address, rank, size, duration, options = json.load(sys.stdin)
    with Group(address, rank=rank, size=size, timeout=_PATIENCE, **options) as group:
        list(_measure(group, duration))


def _start_here(stack: ExitStack, size: int, duration: float, options: dict[str, Any]) -> Group:
    options, deadline = options | {"secret": os.urandom(16).hex()}, Deadline(_PATIENCE)

    def start_others(port: int) -> None:
        for rank in range(1, size):
            # In a session of its own, it leaves Ctrl-C to this process.
            argv = [sys.executable, "-P", "-c", _RANK]
            process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
            )
            stack.callback(stack.enter_context(process).kill)
            assert process.stdin
            with process.stdin:
                process.stdin.write(json.dumps([f"127.0.0.1:{port}", rank, size, duration, options]).encode())

    seat = Seat(Address("127.0.0.1", 0), 0, size)
    return Group._formed(*join(seat, read_options(dict(options)), deadline, announce=start_others), deadline)


def run(
    address: str | None, ranks: int | None, duration: float, options: dict[str, Any], *, as_json: bool
) -> None:
    is_alone = not (address or is_launched())
    if ranks and not is_alone:
        raise ConfigError("--ranks starts ranks on this host, so it goes with no address and no launcher")
    # Ranks that something else starts and ends would count as other programs.
    with _load.watched() if is_alone else nullcontext():
        with (
            ExitStack() as stack,
            _start_here(stack, ranks or 2, duration, options)
            if is_alone
            else Group(address, timeout=_PATIENCE, **options) as group,
        ):
            results, hosts = list(_measure(group, duration)), group.stats()["hosts"]
        if group.rank == 0:
            _print(results, group.size, hosts, as_json=as_json)


def _print(results: list[dict[str, float]], ranks: int, hosts: int, *, as_json: bool) -> None:
    if as_json:
        return print(
            json.dumps({"ranks": ranks, "hosts": hosts, "all_reduce": results}, indent=2), flush=True
        )
    print(f"all_reduce of float32, with {ranks} ranks on {hosts} host{'s' * (hosts > 1)}\n")
    print(f"{'Size':>8} {'Time':>14} {'Bandwidth':>13}")
    for result in results:
        size = _units.show(result["size"], "bytes")
        print(f"{size:>8} {result['microseconds']:>11.2f} us {result['bytes_per_second'] / 1e9:>8.3f} GB/s")
