"""How a blocking call waits in a process that gevent has patched. Only the bindings call this.

`sleep` and `wait_readable` suspend the calling greenlet, and let through whatever is thrown into it.
"""

import sys


class _Elapsed(Exception):
    """Ends our own wait. Nothing that the program throws into a greenlet can be mistaken for it."""


def can_suspend() -> bool:
    """A thread with no hub has no other greenlets, and a callback of the hub itself cannot be suspended."""
    if "gevent.socket" not in sys.modules:
        return False
    hub = sys.modules["gevent._hub_local"].get_hub_if_exists()
    return hub is not None and hub is not sys.modules["gevent"].getcurrent()


def sleep(seconds: float) -> None:
    sys.modules["gevent"].sleep(seconds)


def wait_readable(descriptor: int, seconds: float) -> bool:
    """Whether it became readable in time."""
    try:
        sys.modules["gevent.socket"].wait_read(descriptor, seconds, _Elapsed())
    except _Elapsed:
        return False
    return True
