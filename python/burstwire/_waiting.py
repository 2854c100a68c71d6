"""What the calls that wait in Python have in common."""

import time

from burstwire import _core
from burstwire.errors import InvalidState


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._end = _core.check_timeout(timeout) + time.monotonic()

    def left(self) -> float:
        """In seconds, which may be infinite; 0 once the time is up."""
        return max(0, self._end - time.monotonic())


def wait_for(flag: _core.Flag, timeout: float) -> bool:
    """Whether the flag is raised in time. Every blocking wait of an endpoint's Python code is this one.

    Unlike the waits of `threading`, a selector's has no lock for an interrupt to leave held, and the
    manager's thread can wake a greenlet through it.
    """
    selector = _core.Selector()
    selector.add(0, flag)
    return bool(selector.select(timeout))


def closed_error(what: str) -> InvalidState:
    """While the process is ending, the threads that are left end here, so the caller must hold no lock."""
    _core.end_if_exiting()
    return InvalidState(f"{what} is closed")
