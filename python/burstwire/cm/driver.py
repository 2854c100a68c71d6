"""The thread that runs an endpoint's connection manager. Other threads leave it commands."""

import threading
import time
from collections import deque
from collections.abc import Callable

from burstwire import _log
from burstwire.cm.manager import Manager

#: Is given the time.
Command = Callable[[float], object]

#: A round this soon after a session's last change belongs to the same exchange.
_EXCHANGE_TIME = 0.002


class Driver:
    def __init__(self, manager: Manager, clock: Callable[[], float] = time.monotonic) -> None:
        self._manager = manager
        self._core = manager.local.core
        self._clock = clock
        self._commands: deque[Command] = deque()
        self._stopping = False
        #: Whether the last round was part of an exchange. More is then likely, and worth polling for.
        self._lively = False
        self._thread: threading.Thread | None = None
        #: Called after each round with the time. Returns when it wants to be called again, if ever.
        self.after_round: Callable[[float], float | None] | None = None

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="burstwire-cm", daemon=True)
        self._thread.start()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, command: Command) -> None:
        self._commands.append(command)
        self._core.wake()

    def stop(self) -> None:
        """Ends the thread after one more round. An `on_request` that takes long is not waited for."""
        self._stopping = True
        self._core.wake()
        if self._thread is None or self.is_current():
            self.run_round(0, 0)
        else:
            self._thread.join(1)

    def run_round(self, ticket: int, timeout: float | None) -> float | None:
        """Handles what has come, waiting at most `timeout` for it. Returns when the next timer is due."""
        events = self._core.next_events(ticket, timeout, self._lively)
        had_work = bool(events or self._commands)
        for event in events:
            self._manager.handle(event, self._clock())
        while self._commands:
            self._commands.popleft()(self._clock())
        now = self._clock()
        self._lively = had_work and now < self._manager.last_change + _EXCHANGE_TIME
        due = self._manager.run_timers(now)
        also = self.after_round and self.after_round(self._clock())
        return min(due, also) if due and also else due or also or None

    def _run(self) -> None:
        due = None
        while True:
            ticket, stopping = self._core.ticket(), self._stopping
            timeout = 0 if stopping or self._commands else due and max(0, due - self._clock())
            try:
                due = self.run_round(ticket, timeout)
            except Exception:
                # The peers repeat whatever this round dropped.
                _log.exception("the connection manager failed; it goes on")
                due = self._clock() + 0.01
            if stopping:
                return
