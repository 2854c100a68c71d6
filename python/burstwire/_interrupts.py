"""Coping with the exception of a signal handler, such as an alarm's `TimeoutError`, which comes anywhere."""

from contextlib import suppress


def clear_frames(error: BaseException) -> None:
    """A traceback keeps its frames' variables, and with them what a call had half made. This lets that go."""
    entry = error.__traceback__
    while entry := entry and entry.tb_next:
        with suppress(RuntimeError):  # An exception that was raised before can list a running frame.
            entry.tb_frame.clear()


def let_through(error: BaseException) -> None:
    """Raises `error` again if a signal handler has raised it. Call it first in an `except` that is wide.

    A handler's frame is known by its argument, which is the frame that it has interrupted.
    """
    # The `traceback` module is slow to import from Python 3.14 on.
    entry = error.__traceback__
    while entry and entry.tb_next:
        interrupted, entry = entry.tb_frame, entry.tb_next
        for value in entry.tb_frame.f_locals.values():
            if any(each is interrupted for each in (value if type(value) is tuple else [value])):
                try:
                    raise error
                finally:
                    del error  # Its traceback has this frame, which would make a cycle.
