"""What `send` and `recv` share.

The sender sends a record with the expected `size` (null for a pipe), the data in messages of 1 to `CHUNK`
bytes, an empty message, and a record with the `sha256`. Once the file is in place, the receiver answers with
its own `sha256`.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import burstwire as bw
from burstwire.cli._common import Failure, say
from burstwire.errors import Error

PROTOCOL = b"burstwire-file/1"
CHUNK = 1 << 20


class Result(NamedTuple):
    size: int
    sha256: str


def add_quiet_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors and warnings")


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Keep network calls out of the block: their exceptions are `OSError`s too."""
    try:
        yield
    except OSError as error:
        raise Failure(f"cannot {action}: {error.strerror or error}") from None


@contextlib.contextmanager
def progress_bar(total: int | None, quiet: bool) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with the size of each chunk. Only a terminal gets a bar."""
    if quiet or not os.isatty(2):
        yield lambda _: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)


def hang_up(connection: "bw.Connection") -> None:
    """Close after the outcome is known, when the loss of the peer can no longer change it."""
    with contextlib.suppress(Error):
        connection.close()


def summarise(verb: str, result: Result, started: float, path: str) -> None:
    from rich.filesize import decimal

    seconds = time.perf_counter() - started
    speed = decimal(int(result.size / seconds))
    say(f"{verb} {result.size:,} bytes in {seconds:.2f} s ({speed}/s), {path}")
    say(f"sha256 {result.sha256}")
