"""A normal exit delivers what was sent."""

import atexit
import os
import sys
import threading
from typing import Any, Protocol

from burstwire import _core, _log
from burstwire.errors import Error


class _Closable(Protocol):
    def begin_close(self) -> bool: ...

    def finish_close(self, timeout: float | None) -> None: ...


_open: set[_Closable] = set()
_finalizer: Any = None


def register(endpoint: _Closable) -> None:
    global _finalizer
    _open.add(endpoint)
    # A forked child of `multiprocessing` skips `atexit`, but runs these.
    util, process = sys.modules.get("multiprocessing.util"), sys.modules.get("multiprocessing.process")
    if util and process and process.parent_process() and not (_finalizer and _finalizer.still_active()):
        _finalizer = util.Finalize(None, _close_after_threads, exitpriority=-1)


def unregister(endpoint: _Closable) -> None:
    _open.discard(endpoint)


def _close_after_threads() -> None:
    # Older releases of `multiprocessing` run finalizers first, while other threads may still be sending.
    getattr(threading, "_shutdown", lambda: None)()
    _close_all()


def _close_all() -> None:
    if not _open:
        return
    _core.begin_exit()
    for endpoint in [endpoint for endpoint in list(_open) if endpoint.begin_close()]:
        try:
            endpoint.finish_close(None)
        except Error as error:
            _log.info("at exit, %s", error)  # The manager has warned of each connection.


def _forget() -> None:
    global _finalizer
    _finalizer = None
    _open.clear()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_forget)
