"""What the calls that wait in Python have in common."""

import threading
import time

from burstwire import _core
from burstwire.errors import ConfigError, InvalidState

# A signal that lands on another thread does not end a wait on a lock, so the main thread looks up this often.
_SLICE = 0.05


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be None or a number of seconds, not {type(timeout).__name__}")
    if timeout is not None and not timeout >= 0:
        raise ConfigError(f"timeout={timeout} is not valid: use None, or 0 or more seconds")


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        check_timeout(timeout)
        self._end = time.monotonic() + (float("inf") if timeout is None else timeout)

    def next_wait(self) -> float:
        """How long to sleep before looking again; 0 once the time is up."""
        longest = _SLICE if threading.current_thread() is threading.main_thread() else 3600
        return max(0, min(self._end - time.monotonic(), longest))


def closed_error(what: str) -> BaseException:
    """While the process is ending, the threads that are left end quietly."""
    return SystemExit() if _core.is_exiting() else InvalidState(f"{what} is closed")
