"""What an asynchronous call returns, and the threads that complete its future.

Those are Python's, because a tensor that is dropped on a native thread at exit aborts the process.
"""

import atexit
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from burstwire import Transfer, errors
from burstwire._waiting import Deadline
from burstwire.torch._errors import as_torch_error

#: A completer looks this often, in seconds, whether it is to stop.
_SLICE = 0.1

_running: set["Completer"] = set()


@atexit.register
def _stop_all() -> None:
    for completer in list(_running):
        completer.stop()


class Completer:
    """Waits for works in their order, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._works: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="burstwire-torch", daemon=True)
        self._start = threading.Lock()
        #: Keeps a work from being queued behind the end.
        self._lock = threading.RLock()
        self._is_stopping = False

    def add(self, work: "Work", *, is_last: bool = False) -> None:
        with self._lock:
            # A future's callback may wait for a further collective, which nobody else would complete.
            if is_queued := threading.current_thread() is not self._thread and not self._is_stopping:
                self._works.put(work)
        if not is_queued:
            return work.complete(lambda: False)
        if is_last:
            self._works.put(None)
        if self._start.acquire(blocking=False):
            _running.add(self)
            self._thread.start()

    def _run(self) -> None:
        while work := self._works.get():
            work.complete(lambda: self._is_stopping)
            del work
        _running.discard(self)

    def stop(self) -> None:
        with self._lock:
            self._is_stopping = True
        self._works.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()


class Work(dist.Work):
    """`finish` runs once after the transfers, to put their results where the caller wants them."""

    def __init__(
        self,
        transfers: Sequence[Transfer[Any]],
        finish: Callable[[], object] | None,
        tensors: list[torch.Tensor],
        timeout: float,
        completer: Completer | None,
    ) -> None:
        """Sends and receives have no `completer`, since they may end in any order."""
        super().__init__()
        self._transfers, self._finish, self._tensors = transfers, finish, tensors
        self._timeout, self._completer = timeout, completer
        self._lock, self._is_watched = threading.RLock(), False
        self._done: torch.futures.Future[Exception | None] = torch.futures.Future()
        if finish and completer:
            self._watch()

    def _watch(self) -> None:
        with self._lock:
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            (self._completer or Completer()).add(self, is_last=not self._completer)

    def _wait(self, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        for transfer in self._transfers:
            transfer.wait(timeout=deadline.left())
        with self._lock:
            finish, self._finish = self._finish, None
            if finish:
                with torch.no_grad():
                    finish()

    def complete(self, is_stopping: Callable[[], bool]) -> None:
        failure: Exception | None = None
        while True:
            was_over = self._is_over()
            try:
                self._wait(_SLICE)
            except Exception as error:
                if isinstance(error, errors.Timeout) and not (was_over or is_stopping()):
                    continue
                failure = as_torch_error(error, self._timeout)
            self._done.set_result(failure)
            return

    def _is_over(self) -> bool:
        return all(transfer.done() for transfer in self._transfers)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        # A collective has the group's timeout already.
        seconds = timeout.total_seconds() or (None if self._completer else self._timeout)
        try:
            self._wait(seconds)
        except (errors.Error, ValueError) as error:
            if isinstance(error, errors.Timeout):
                for transfer in self._transfers:
                    transfer.cancel()
            raise as_torch_error(error, seconds or self._timeout) from None
        return True

    def is_completed(self) -> bool:
        if not self._is_over():
            return False
        with suppress(errors.Error, ValueError):
            self._wait(0)
        return True

    def get_future(self) -> Any:
        tensors = self._tensors

        # Before torch 2.16, only an exception from a callback is an error that C++ sees.
        def result(done: Any) -> list[torch.Tensor]:
            if failure := done.value():
                raise failure
            return tensors

        future = self._done.then(result)
        self._watch()
        return future

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def source_rank(self) -> int:
        return int(self._transfers[0].wait()[1])
