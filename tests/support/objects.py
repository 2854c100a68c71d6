"""What every peer process runs for a `World`. It is apart so that they need not import pytest."""

import contextlib
import importlib

import burstwire as bw


def construct(face, name, args, options):
    return getattr(importlib.import_module(face), name)(*args, **options)


def pose_as_another_host():
    """From now on, `transport="auto"` passes shared memory over for this process's new endpoints."""
    bw._transports.shm.host_identity = lambda: b""


def release(things):
    for thing in things:
        # The test may have left it broken, or its peer gone.
        with contextlib.suppress(bw.Error):
            thing.abort() if hasattr(thing, "abort") else thing.close()
