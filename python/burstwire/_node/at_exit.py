"""Finding the last moment of a process at which Python still works, and whether the process has crashed.

That moment comes after the threads that are not daemons, and after all exit hooks, in whatever order.
"""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

#: Is told whether the end is clean.
Action = Callable[[bool], None]

_hook: "weakref.ref[Callable[[], None]] | None" = None
_watches_child = False
#: What a child of `multiprocessing` has died of. Its traceback keeps the connections in its frames from being
#: dropped, which would close them cleanly.
_child_crash: list[BaseException | None] = []
os.register_at_fork(after_in_child=_child_crash.clear)


def call_last(action: Action) -> None:
    """Every call must give the same action, which runs once."""
    global _watches_child
    if _hook is None or _hook() is None:
        _register(action)
    if not _watches_child and _is_multiprocessing_child():
        _watch_child(action)
        _watches_child = True


def _register(action: Action) -> None:
    """`atexit` lets go of its hooks after it has run them all, and of those that came too late to run too."""
    global _hook

    # With no GIL, an object is freed only once the thread that made it runs, which a daemon may never do. So
    # the exiting thread replaces the hook with one of its own.
    def hook() -> None:
        _register(action)

    atexit.register(hook)
    _hook = weakref.ref(hook, lambda dropped: _end(action) if dropped is _hook else None)


def _end(action: Action) -> None:
    action(not _child_crash and not _script_has_crashed())
    _child_crash.clear()


def _script_has_crashed() -> bool:
    """Prompts, debuggers and test runners set `sys.last_traceback` too, for exceptions that they survive."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or hasattr(sys, "ps1"):
        return False
    outermost = traceback.tb_frame
    return outermost.f_back is None and outermost.f_code.co_name in ("<module>", "_run_module_as_main")


def _is_multiprocessing_child() -> bool:
    process = sys.modules.get("multiprocessing.process")
    # A child has `_inheriting` while it imports the main module, before it learns of its parent.
    return bool(process and (process.parent_process() or hasattr(process.current_process(), "_inheriting")))


def _watch_child(action: Action) -> None:
    """`multiprocessing` catches its child's exception, and offers no hook for that or for after its threads.

    So this wraps what its `_bootstrap` calls at those two moments.
    """
    import traceback
    from multiprocessing import util

    def after_threads(frame: FrameType) -> None:
        # A forked child ends by `os._exit`. Only newer releases run the exit hooks before that.
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_globals.get("__name__") in (
                "multiprocessing.popen_fork",
                "multiprocessing.forkserver",
            ):
                return None if "atexit" in caller.f_globals else _end(action)

    _before_bootstrap_calls(traceback, "print_exc", lambda _: _child_crash.append(sys.exception()))
    _before_bootstrap_calls(util, "_flush_std_streams", after_threads)


def _before_bootstrap_calls(module: ModuleType, name: str, notify: Callable[[FrameType], None]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (caller := sys._getframe(1)).f_code.co_qualname == "BaseProcess._bootstrap":
            notify(caller)
        return original(*args, **kwargs)

    setattr(module, name, wrapper)
