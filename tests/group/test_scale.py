"""Many real ranks on one host."""

import subprocess
import sys

from tests.support.groups import free_address
from tests.support.traffic import MiB

#: The ranks are forked, which saves 64 starts of Python. Each adds its share of all shared pages.
PROGRAM = """
import array, os, re, sys
import burstwire as bw

rank = next((rank for rank in range(1, 64) if not os.fork()), 0)
with bw.Group(sys.argv[1], rank=rank, size=64, timeout=100, peer_timeout=60) as group:
    numbers = array.array("i", [rank]) * (1 << 20)
    group.all_to_all(mixed := array.array("i", [0]) * len(numbers), numbers)
    group.all_reduce(numbers)
    assert set(numbers) == {sum(range(64))} and mixed[:: 1 << 14].tolist() == [*range(64)]
    with open("/proc/self/smaps_rollup") as usage:
        total = array.array("q", [int(re.search(r"Pss_Shmem: +(\\d+)", usage.read())[1]) << 10])
    group.all_reduce(total)
if rank == 0:
    assert not any(os.wait()[1] for _ in range(63))
    print(total[0])
"""


def test_64_ranks_commit_under_512_mib_of_shared_memory():
    done = subprocess.run([sys.executable, "-c", PROGRAM, free_address()], capture_output=True, timeout=110)
    assert (done.returncode, done.stderr) == (0, b"")
    assert 64 * MiB < int(done.stdout) < 512 * MiB
