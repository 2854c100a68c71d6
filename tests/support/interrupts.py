"""Running a signal handler at a chosen point of a call, in the main thread."""

import _thread
import signal


class Interrupt(TimeoutError, ValueError, TypeError, RuntimeError):
    """As from an alarm. Unlike `KeyboardInterrupt`, nearly any `except` would take it."""


class Trip:
    """`trip[number]` makes that signal pending. Unlike a call, that gives no handler the chance to run."""

    __getitem__ = staticmethod(_thread.interrupt_main)


def at_point(point, action, call):
    """Runs `call`, and `action` from a real signal handler at the `point`th bytecode that looks for signals.

    A bytecode counts again when it has another caller. Returns whether the call got that far, and its result
    or exception.
    """
    trip, seen = Trip(), set()

    def handler(number, frame):
        if armed and frame.f_code is not at_point.__code__:
            seen.add((frame.f_code, frame.f_lasti, frame.f_back.f_code))
            if len(seen) > point:
                return action()
        if armed:
            trip[number]

    armed = True
    signal.signal(signal.SIGUSR1, handler)
    try:
        trip[signal.SIGUSR1]
        result = call()
    except Exception as error:
        armed = False
        return len(seen) > point, error
    armed = False
    return len(seen) > point, result


def interrupt():
    raise Interrupt
