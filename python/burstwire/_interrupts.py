"""Telling the exception of a signal handler, such as an alarm's `TimeoutError`, from that of a call."""

from itertools import pairwise
from traceback import walk_tb


def let_through(error: BaseException) -> None:
    """Raises `error` again if a signal handler has raised it. Call it first in an `except` that is wide.

    A handler's frame is known by its argument, which is the frame that it has interrupted.
    """
    for (interrupted, _), (frame, _) in pairwise(walk_tb(error.__traceback__)):
        for value in frame.f_locals.values():
            if any(each is interrupted for each in (value if type(value) is tuple else [value])):
                try:
                    raise error
                finally:
                    del error  # Its traceback has this frame, which would make a cycle.
