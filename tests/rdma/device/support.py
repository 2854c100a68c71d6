"""Helpers that peer processes import too."""

import json
import os
import re
import resource
import subprocess
from pathlib import Path

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import KiB

WINDOW = 64 * KiB
NOBODY = 65534


def as_if_on_another_host(endpoint):
    """Takes shared memory out of the running for the endpoint's listeners."""
    endpoint._runtime.local.transports["shm"].host = b""


def fabric_of(endpoint):
    return endpoint._runtime.local.transports["verbs"].fabric


def is_up(endpoint):
    return endpoint._runtime.core.fabric_problem() is None


def resources(kind):
    """This process's queue pairs or memory regions, as the kernel lists them."""
    listing = subprocess.check_output(["rdma", "-j", "resource", "show", kind])
    # Its "pid" is the thread that made the resource.
    entries = json.loads(listing or "[]")
    return [entry for entry in entries if Path(f"/proc/self/task/{entry.get('pid')}").exists()]


def pinned():
    return int(re.search(r"VmPin:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * KiB


def limit_pinning(limit):
    """Binds this process to so much pinned memory, as an unprivileged user.

    The first call must come before the device is opened, since the kernel refuses a later change of user.
    """
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
    if os.getuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def dial_in(world, side, **options):
    """Both ends of a connection from a fresh process, which is spared the import of pytest."""
    listener = world.near.listen(**options)
    far = side.run(bw.connect, listener.address, **world.options | options)
    return world.near.accept(listener), far


def transfer(side, sender, reader_side, reader, sizes):
    reading = reader_side.start(traffic.expect_sizes, reader, sizes)
    side.run(traffic.send_sizes, sender, sizes)
    reading.result()


def until_by_rdma(side, sender, reader_side, reader):
    """Sends long messages until one has gone by RDMA, so that the next finds the queue pairs ready."""
    before = sender.stats()["rdma_bytes_sent"]
    for _ in range(200):
        transfer(side, sender, reader_side, reader, [4 * WINDOW])
        if sender.stats()["rdma_bytes_sent"] > before:
            return
    raise AssertionError(f"nothing went by RDMA: {sender.stats()}")
