"""What the commands share: options, connecting and listening, and messages for the user."""

import argparse
import codecs
import contextlib
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import burstwire as bw
from burstwire import _log
from burstwire.errors import ConfigError, Rejected
from burstwire.params import _units

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

TRANSPORTS = ("shm", "udp", "tcp", "verbs")
#: The private data with which `burstwire doctor` connects.
DOCTOR = b"burstwire doctor"

_LONGEST_SECRET = 1 << 16


class Failure(Exception):
    """The command cannot go on. The message is for the user, who needs no traceback."""


def say(text: str) -> None:
    """Write a line to standard error. Standard output may be carrying a file or JSON."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(text, file=sys.stderr, flush=True)


def add_command(subparsers: Subparsers, name: str, summary: str, details: str) -> argparse.ArgumentParser:
    return subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=details,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # Otherwise `--secret hunter2` would be taken for `--secret-file hunter2`.
        allow_abbrev=False,
    )


def quantity(unit: _units.Unit, low: float, high: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = _units.read(text, unit)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid: {error}") from None
        if not low <= value <= high:
            raise argparse.ArgumentTypeError(
                f"{text!r} is out of range: use {_units.show(low, unit)} to {_units.show(high, unit)}"
            )
        return value

    return convert


def describe_path(connection: "bw.Connection") -> str:
    """Such as "encrypted over udp"."""
    return f"{'encrypted' if connection.encrypted else 'unencrypted'} over {connection.transport}"


def add_connection_options(parser: argparse.ArgumentParser, *, listens: bool, default_transport: str) -> None:
    about = "With a secret, data is encrypted if the peer agrees. BURSTWIRE_ENCRYPT=1 insists."
    group = parser.add_argument_group("connection", about)
    group.add_argument(
        "--transport",
        choices=("auto", *TRANSPORTS),
        help=f"a named transport never falls back (default: {default_transport})",
    )
    group.add_argument(
        "--secret-file", metavar="PATH", help="read the shared secret from PATH (default: $BURSTWIRE_SECRET)"
    )
    if listens:
        group.add_argument(
            "--allow-anonymous",
            action="store_true",
            help="listen beyond loopback without a secret, so that anybody can connect",
        )


def connection_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `connect` and `listen`. What the user left out is left to the library."""
    options: dict[str, Any] = {}
    if args.transport:
        options["transport"] = args.transport
    if args.secret_file is not None:
        options["secret"] = _read_secret(args.secret_file)
    if getattr(args, "allow_anonymous", False):
        options["allow_anonymous"] = True
    return options


def _read_secret(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            secret = file.read(_LONGEST_SECRET + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the secret file {path}: {error.strerror}") from None
    if len(secret) > _LONGEST_SECRET:
        raise ConfigError(
            f"the secret file {path} is longer than {_LONGEST_SECRET} bytes: is it the right file?"
        )
    if not secret.strip():
        raise ConfigError(f"the secret file {path} is empty")
    if oddity := secret_oddity(secret):
        warnings.warn(f"the secret file {path} {oddity}, which counts as part of the secret", stacklevel=1)
    return secret


def secret_oddity(secret: bytes) -> str | None:
    """What an editor may have added unseen. A secret is any bytes, so that cannot just be dropped."""
    secret = secret.rstrip(b"\r\n")
    if secret.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "starts with a byte order mark"
    try:
        text = secret.decode()
    except UnicodeDecodeError:
        return None
    if text != text.strip():
        return "starts or ends with white space"
    return None if text.replace("\n", "").isprintable() else "has an invisible character"


class _SayRefusals(logging.Handler):
    """A client repeats its request until the refusal reaches it, and one line is enough."""

    _last = ""

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) != self._last:
            self._last = text
            say(f"{text[0].upper()}{text[1:]}")


def listen(
    address: str, protocol: bytes, command: str, options: dict[str, Any], *, admit_doctor: bool = False
) -> "bw.Listener":
    """A listener that admits only those who ask for `protocol`, and says whom it turns away."""
    refusals = logging.getLogger(_log.REFUSALS)
    refusals.setLevel(logging.INFO)
    refusals.addHandler(_SayRefusals())
    admitted = (protocol, DOCTOR) if admit_doctor else (protocol,)

    def on_request(request: Any) -> bytes:
        if request.private_data not in admitted:
            raise Rejected(f"this is `{command}`, which speaks only {protocol.decode()}")
        return protocol

    try:
        return bw.listen(address, on_request=on_request, **options)
    except ConfigError as error:
        if "allow_anonymous" not in str(error):
            raise
        raise ConfigError(
            f"{address} can be reached from other hosts: set BURSTWIRE_SECRET, "
            "or give --secret-file, or let anybody connect with --allow-anonymous"
        ) from None


def connect(address: str, protocol: bytes, command: str, options: dict[str, Any]) -> "bw.Connection":
    """A connection to a listener that answers with `protocol`, which `command` does."""
    connection = bw.connect(address, private_data=protocol, **options)
    if connection.private_data != protocol:
        connection.abort()
        raise Failure(f"the program that listens at {address} is not `{command}`")
    return connection
