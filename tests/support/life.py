"""For tests of what a process holds, and of how it ends."""

import contextlib
import ipaddress
import os
import resource
import subprocess
import sys
import textwrap
import time

from tests.support import usage
from tests.support.peer import PATIENCE, ROOT


def held():
    """The numbers of this process's descriptors and threads."""
    return usage.descriptors(), usage.threads()


def wait_until_held(wanted):
    deadline = time.monotonic() + PATIENCE
    while (now := held()) != wanted and time.monotonic() < deadline:
        time.sleep(0.0002)
    assert now == wanted, f"(descriptors, threads) went from {wanted} to {now}"


@contextlib.contextmanager
def descriptors(count):
    """Leaves the process that many more."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    next_ones = [os.dup(0) for _ in range(count + 1)]
    for descriptor in next_ones:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (next_ones[-1], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def own_address():
    """One that stays free: a port below those that the kernel hands out, on an IP for this process alone."""
    return f"{ipaddress.ip_address('127.64.0.0') + os.getpid()}:7471"


@contextlib.contextmanager
def program(folder, source, *args, options=(), **popen):
    """Starts a script, which is killed if it outlasts the block."""
    path = folder / "program.py"
    path.write_text(textwrap.dedent(source))
    argv = [sys.executable, *options, path, *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(argv, cwd=ROOT, text=True, **pipes, **popen) as process:
        try:
            yield process
        finally:
            process.kill()


def run(folder, source, *args, typed="", **options):
    """Its exit status, output and errors."""
    with program(folder, source, *args, **options) as process:
        output, errors = process.communicate(typed, timeout=PATIENCE)
    return process.returncode, output, errors
