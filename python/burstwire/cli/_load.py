"""Whether other programs leave enough of the machine for a measurement between two processes."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from burstwire.cli._common import say


def busy_cores(seconds: float = 0.1) -> float:
    """How many of the cores that this process may use are busy. Call it while no measurement runs."""
    names = {f"cpu{core}" for core in os.sched_getaffinity(0)}

    def ticks() -> int:
        try:
            lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        except (FileNotFoundError, PermissionError):
            return 0  # A sandbox may hide the file, and must still get its figures.
        # The first three columns are the time spent in programs, in niced programs and in the kernel.
        return sum(int(count) for name, *counts in lines if name in names for count in counts[:3])

    before, start = ticks(), time.monotonic()
    time.sleep(seconds)
    return min((ticks() - before) / os.sysconf("SC_CLK_TCK") / (time.monotonic() - start), len(names))


def warning(busy: float, cores: int) -> str | None:
    """What to tell the user, if `busy` takes half a core or more of the two that a measurement needs."""
    if busy < max(cores - 2, 0) + 0.5:
        return None
    return f"Other programs kept the CPU {busy / cores:.0%} busy, so these figures mean little."


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Looks at the machine before and after the block, and says so if it was too busy."""
    before = busy_cores()
    yield
    if text := warning(max(before, busy_cores()), len(os.sched_getaffinity(0))):
        say(text)
