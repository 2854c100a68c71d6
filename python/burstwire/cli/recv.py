"""`burstwire recv`: the end of a file transfer that listens."""

import argparse
import contextlib
import hashlib
import time

import burstwire as bw
from burstwire.cli import _common, _records, _transfer
from burstwire.cli._common import Failure
from burstwire.cli._output import Output
from burstwire.errors import Closed, Error, PeerLost

_DETAILS = """\
It takes one transfer and exits. FILE appears, or is replaced, only once its
SHA-256 matches the sender's. With `-o -` the data goes out as it arrives, so
check the exit status. Listening beyond loopback takes a secret.

examples:
  burstwire recv :7000 -o data.bin --secret-file ~/.burstwire-secret
  burstwire recv 127.0.0.1:7000 -o - | tar x"""


def add_parser(subparsers: _common.Subparsers) -> None:
    parser = _common.add_command(subparsers, "recv", "receive one file from `burstwire send`", _DETAILS)
    parser.add_argument(
        "address", metavar="ADDRESS", help="where to listen: host:port, or :port for every interface"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the file to write, or - for standard output"
    )
    _transfer.add_quiet_option(parser)
    _common.add_connection_options(parser, listens=True, default_transport="auto")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options = _common.connection_options(args)
    with Output(args.output) as output:
        with _common.listen(args.address, _transfer.PROTOCOL, "burstwire recv", options) as listener:
            if not args.quiet:
                _common.say(f"Listening on {listener.address}")
            connection = listener.accept()
        path, started = _common.describe_path(connection), time.perf_counter()
        try:
            with _records.telling_peer(connection):
                result = _receive(connection, output, args.quiet)
                output.commit()
        except BaseException:
            connection.abort()
            raise
    with contextlib.suppress(Error):  # the file is sound, whether or not the sender hears of it
        _records.send(connection, sha256=result.sha256)
    _transfer.hang_up(connection)
    if not args.quiet:
        _transfer.summarise("Received", result, started, path)
    return 0


def _receive(connection: "bw.Connection", output: Output, quiet: bool) -> _transfer.Result:
    buffer = memoryview(bytearray(_transfer.CHUNK))
    checksum, size = hashlib.sha256(), 0
    try:
        expected = _records.recv(connection).get("size")
        total = expected if isinstance(expected, int) and 0 < expected < 1 << 63 else None
        with _transfer.progress_bar(total, quiet) as advance:
            while chunk := buffer[: connection.recv_into(buffer)]:
                output.write(chunk)
                checksum.update(chunk)
                size += len(chunk)
                advance(len(chunk))
        claimed = _records.recv(connection).get("sha256")
    except (Closed, PeerLost) as error:
        raise Failure(f"the transfer broke off after {size:,} bytes: {error}") from None
    if claimed != checksum.hexdigest():
        raise Failure(f"the checksum of the {size:,} bytes received is not the sender's")
    return _transfer.Result(size, checksum.hexdigest())
