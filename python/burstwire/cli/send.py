"""`burstwire send`: the end of a file transfer that connects."""

import argparse
import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator

import burstwire as bw
from burstwire.cli import _common, _records, _transfer
from burstwire.cli._common import Failure
from burstwire.errors import Closed

_DETAILS = """\
Start `burstwire recv` first. The exit status is 0 only once the receiver has
stored the file and confirmed its SHA-256.

examples:
  burstwire send data.bin node2:7000
  tar c results | burstwire send - node2:7000"""


def add_parser(subparsers: _common.Subparsers) -> None:
    parser = _common.add_command(subparsers, "send", "send a file or a pipe to `burstwire recv`", _DETAILS)
    parser.add_argument("file", metavar="FILE", help="the file to send, or - for standard input")
    parser.add_argument("address", metavar="ADDRESS", help="where the receiver listens, as host:port")
    _transfer.add_quiet_option(parser)
    _common.add_connection_options(parser, listens=False, default_transport="auto")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options = _common.connection_options(args)
    name = "standard input" if args.file == "-" else args.file
    with _opened(args.file, name) as fd:
        connection = _common.connect(args.address, _transfer.PROTOCOL, "burstwire recv", options)
        path, started = _common.describe_path(connection), time.perf_counter()
        try:
            with _records.hearing_peer(connection):
                result = _send(connection, fd, name, args.quiet)
        except BaseException:
            connection.abort()
            raise
        _transfer.hang_up(connection)
    if not args.quiet:
        _transfer.summarise("Sent", result, started, path)
    return 0


@contextlib.contextmanager
def _opened(path: str, name: str) -> Iterator[int]:
    with _transfer.file_errors(f"read {name}"):
        fd = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY)
    try:
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise Failure(f"{name} is a directory: pack it, as in `tar c {name} | burstwire send - ADDRESS`")
        yield fd
    finally:
        os.close(fd)


def _send(connection: "bw.Connection", fd: int, name: str, quiet: bool) -> _transfer.Result:
    before = os.fstat(fd)
    regular = stat.S_ISREG(before.st_mode)
    expected = max(0, before.st_size - os.lseek(fd, 0, os.SEEK_CUR)) if regular else None
    buffer = memoryview(bytearray(min(_transfer.CHUNK, connection.limits.max_message_size)))
    checksum, size = hashlib.sha256(), 0

    _records.send(connection, size=expected)
    with _transfer.progress_bar(expected, quiet) as advance:
        while True:
            with _transfer.file_errors(f"read {name}"):
                chunk = buffer[: os.readv(fd, [buffer])]
            if not chunk:
                break
            connection.send(chunk)
            checksum.update(chunk)
            size += len(chunk)
            advance(len(chunk))

    # The checksum covers what was read, so it would pass a mixture of the old and the new contents.
    after = os.fstat(fd)
    if regular and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise Failure(f"{name} changed while it was being sent: send it again, or pipe it through `cat`")

    connection.send(b"")
    _records.send(connection, sha256=checksum.hexdigest())
    try:
        confirmed = _records.recv(connection).get("sha256")
    except Closed:
        confirmed = None
    if confirmed != checksum.hexdigest():
        raise Failure(f"{connection.peer} did not confirm the checksum")
    return _transfer.Result(size, checksum.hexdigest())
