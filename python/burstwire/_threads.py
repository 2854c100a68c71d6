"""Threads of the operating system and their locks, whatever gevent or eventlet has patched.

Those libraries change `_thread` in place, and eventlet also replaces the locks that exist. They do not know
of a second copy of the module.
"""

import _thread
import errno
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, ModuleSpec
from typing import TYPE_CHECKING

from burstwire._interrupts import let_through
from burstwire.errors import BindError

if TYPE_CHECKING:
    _unpatched = _thread
else:
    _unpatched = BuiltinImporter.create_module(ModuleSpec("_thread", BuiltinImporter))
    BuiltinImporter.exec_module(_unpatched)

get_ident = _unpatched.get_ident
#: Whether the calling thread holds that `RLock`.
is_mine: Callable[[object], bool] = vars(_unpatched.RLock)["_is_owned"]

# The locks are re-entrant, because a signal handler or a `__del__` may call the library within another call.
if sys.version_info < (3, 14):
    RLock = _unpatched.RLock
else:

    class RLock(_unpatched.RLock):
        """Python 3.14 runs signal handlers between a native `__enter__` and its block, which can leak a lock.

        It runs none after the return of a Python one.
        """

        def __enter__(self) -> bool:
            depth = self._recursion_count()
            try:
                self.acquire()
            except BaseException:
                if self._recursion_count() > depth:
                    self.release()
                raise
            return True


def start(body: Callable[[], object]) -> None:
    """Runs `body` on a daemon thread. Unlike `Thread.start`, it is one step that no interrupt can split."""
    try:
        _unpatched.start_new_thread(_run, (body,))
    except RuntimeError as error:
        let_through(error)
        raise BindError(errno.EAGAIN, f"cannot start a thread: {os.strerror(errno.EAGAIN)}") from None


def _run(body: Callable[[], object]) -> None:
    try:
        body()
    finally:
        # A patched call, such as `getaddrinfo`, gives the thread a hub, which has descriptors.
        if (gevent := sys.modules.get("gevent._hub_local")) and (hub := gevent.get_hub_if_exists()):
            hub.destroy(destroy_loop=True)
        # Before Python 3.13, `threading` lists a thread that has logged anything for ever.
        vars(threading)["_active"].pop(threading.get_ident(), None)
