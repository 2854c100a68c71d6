"""What the calls that wait in Python have in common."""

import time

from burstwire import _core
from burstwire.errors import ConfigError, InvalidState


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be None or a number of seconds, not {type(timeout).__name__}")
    if timeout is not None and not timeout >= 0:
        raise ConfigError(f"timeout={timeout} is not valid: use None, or 0 or more seconds")


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        check_timeout(timeout)
        self._end = time.monotonic() + (float("inf") if timeout is None else timeout)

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
