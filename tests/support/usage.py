"""What the calling process uses."""

import os
import time
from pathlib import Path


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def threads():
    """The kernel's own count. A listing of /proc/self/task can skip live threads while another one ends."""
    return _status("Threads")


def _status(name):
    return int(Path("/proc/self/status").read_text().split(f"\n{name}:")[1].split()[0])


def resident():
    """Bytes of memory, shared mappings included."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_growth(action):
    """How far resident memory rises while `action` runs."""
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    action()
    return _status("VmHWM") * 1024 - before


def cpu_share(function, *args):
    """The share of one core that all threads together use while `function` runs."""
    cpu, wall = time.process_time(), time.monotonic()
    function(*args)
    return (time.process_time() - cpu) / (time.monotonic() - wall)
