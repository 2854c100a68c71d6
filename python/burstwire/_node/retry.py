"""When `connect(wait=True)` tries again. The blocking and the asyncio `connect` share this policy."""

import math
import re
import time

from burstwire.backoff import Backoff
from burstwire.errors import ConfigError, Timeout, Unreachable
from burstwire.params import Limits

#: The pause that would outlast the timeout ends this many seconds before it, for one last try.
_LAST_TRY = 0.1
#: A try that the timeout ends within this many seconds says nothing new about the cause.
_SILENCE = 0.5


class Retry:
    """Follows one call through its tries, the first of which starts now."""

    def __init__(self, wait: bool, timeout: float | None) -> None:
        if not isinstance(wait, bool):
            raise ConfigError(f"wait={wait!r} is not valid: use True or False, and `timeout` for how long")
        self._wait = wait
        self._try_began = time.monotonic()
        self._end = math.inf if timeout is None else self._try_began + timeout
        self._backoff: Backoff | None = None
        #: The message of the last failure. The error itself would keep its caller's frames alive.
        self._failure = ""

    def absorbs(self, error: Unreachable | Timeout) -> bool:
        """Whether to go on after a try that ended so. If not, the caller raises the error."""
        if not self._wait or (isinstance(error, Unreachable) and not error._transient):
            return False
        if isinstance(error, Unreachable):
            self._failure = str(error)
        elif not self._failure or time.monotonic() - self._try_began > _SILENCE:
            subject, _, cause = str(error).partition(": ")
            self._failure = f"{subject}: {re.sub('^timed out(?=;|$)', 'no answer', cause)}"
        return True

    def next_pause(self, limits: Limits) -> float:
        """The seconds to wait before the next try."""
        if self._backoff is None:
            self._backoff = Backoff(round(limits.reply_time * 1000), round(limits.backoff_cap * 1000))
        pause, left = next(self._backoff) / 1000, max(0, self._end - time.monotonic())
        return min(pause, left - _LAST_TRY if left > 2 * _LAST_TRY else left)

    def begin_try(self) -> None:
        """Raises `Timeout`, with the last cause, if the time is up."""
        self._try_began = time.monotonic()
        if self._try_began >= self._end:
            subject, _, cause = self._failure.partition(": ")
            raise Timeout(f"{subject}: timed out waiting for a listener (last cause: {cause})")
