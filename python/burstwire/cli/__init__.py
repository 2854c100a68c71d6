"""The `burstwire` command. Each subcommand is a module with `add_parser`, which sets `run(args) -> int`."""

import argparse
import contextlib
import signal
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from burstwire import __version__
from burstwire.cli import doctor, info, path, perf, recv, send
from burstwire.cli._common import Failure, say
from burstwire.errors import ConfigError, Error

__all__ = ["main"]

_COMMANDS = (perf, send, recv, info, doctor, path)
_EPILOG = """\
Exit status: 0 on success, 1 on failure, 2 for a bad argument or setting, 130 after Ctrl-C.
Parameters come from the environment, as in BURSTWIRE_WINDOW=16M."""


class _Terminated(BaseException):
    """SIGTERM or SIGHUP. As an exception it lets a command clean up, just as after Ctrl-C."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        with _orderly_termination(), _plain_warnings():
            return int(args.run(args))
    except KeyboardInterrupt:
        say(f"burstwire {args.command}: interrupted")
        return 128 + signal.SIGINT
    except _Terminated as stop:
        return 128 + int(stop.args[0])
    except (Error, Failure, OSError) as error:
        say(f"burstwire {args.command}: error: {error}")
        return 2 if isinstance(error, ConfigError) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="burstwire",
        description="Fast, reliable messages between processes.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"burstwire {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    return parser


@contextlib.contextmanager
def _orderly_termination() -> Iterator[None]:
    def terminate(number: int, _: object) -> None:
        raise _Terminated(number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP must stay ignored
                stack.callback(signal.signal, number, signal.signal(number, terminate))
        yield


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    seen = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"burstwire: warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
