"""The thread that runs an endpoint's connection manager. Other threads leave it commands."""

import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from burstwire import _core, _log, _threads
from burstwire.cm.manager import Manager

#: Is given the time.
Command = Callable[[float], object]

#: A round this soon after a session's last change belongs to the same exchange.
_EXCHANGE_TIME = 0.002
#: Seconds until the timers run again after one has raised.
_PAUSE_AFTER_FAILURE = 0.01
_IS_FREE_THREADED = "t" in sys.abiflags


class Driver:
    def __init__(self, manager: Manager, clock: Callable[[], float] = time.monotonic) -> None:
        self._manager = manager
        self._core = manager.local.core
        self._clock = clock
        self._commands: deque[Command] = deque()
        #: Takes a command in one native step, and does not wake the thread.
        self.enqueue = self._commands.append
        self._disowned: deque[_core.Connection] = deque()
        #: Ends `run` once the core is woken.
        self.stopping = False
        #: Why one of the core's threads has died, if one has. That ends `run` too.
        self.failure = ""
        #: Whether the last round was part of an exchange. More is then likely, and worth polling for.
        self._lively = False
        self._thread_id: int | None = None
        #: Called after each round with the time. Returns when it wants to be called again, if ever.
        self.after_round: Callable[[float], float | None] | None = None
        #: The same, for what lives on the endpoint, such as a group's mesh.
        self.service: Callable[[float], float | None] | None = None

    def is_current(self) -> bool:
        return _threads.get_ident() == self._thread_id

    def submit(self, command: Command) -> None:
        self.enqueue(command)
        self._core.wake()

    def disown(self, connection: _core.Connection) -> _core.Connection:
        """For the thread that takes a new connection, so that dropping it will close it at once.

        With no GIL, Python frees an object only once the thread that made it runs, and this one may sleep for
        ever. The object loses that tie when this thread drops a reference that another thread has made.
        """
        if _IS_FREE_THREADED:
            self._disowned.append(connection)
            self._core.wake()
        return connection

    def run_round(self, timeout: float | None) -> float | None:
        """Handles what has come, waiting at most `timeout` for it. Returns when the next timer is due."""
        events = self._core.next_events(timeout, self._lively)
        self._disowned.clear()
        had_work = bool(events or self._commands)
        # Commands go first, so that a listener which was dropped before a request came does not see it.
        while self._commands:
            try:
                self._commands.popleft()(self._clock())
            except Exception:
                self._report()
        for event in events:
            try:
                if event[0] == "failed":
                    self._fail(event[1])
                else:
                    self._manager.handle(event, self._clock())
            except Exception:
                self._report()
        now = self._clock()
        self._lively = had_work and now < self._manager.last_change + _EXCHANGE_TIME
        due = self._manager.run_timers(now)
        for hook in (self.service, self.after_round):
            if also := hook and hook(self._clock()):
                due = min(due, also) if due else also
        return due or None

    def run(self) -> None:
        """Makes the calling thread the manager's, until `stopping`."""
        self._thread_id, due = _threads.get_ident(), None
        while not self.stopping:
            try:
                has_work = self._commands or self._disowned
                due = self.run_round(0 if has_work else due and max(0, due - self._clock()))
            except Exception:
                self._report()
                due = self._clock() + _PAUSE_AFTER_FAILURE

    def _fail(self, reason: str) -> None:
        self.failure, self.stopping = reason, True
        _log.error("%s; its endpoint is aborted", reason)

    def _report(self) -> None:
        """Logs the exception that is being handled. Whoever runs rounds by hand gets it instead."""
        if self._thread_id is None:
            raise
        # When the system has run out of something, logging fails too.
        with suppress(Exception):
            _log.exception("the connection manager failed; it goes on")
