"""What the commands share: options, connecting and listening, and messages for the user."""

import argparse
import contextlib
import sys
from typing import Any, TypeAlias

import burstwire as bw
from burstwire.errors import ConfigError, Rejected

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

TRANSPORTS = ("shm", "udp", "verbs")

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


def add_connection_options(parser: argparse.ArgumentParser, *, listens: bool, default_transport: str) -> None:
    group = parser.add_argument_group("connection")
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
    return secret


def listen(address: str, protocol: bytes, command: str, options: dict[str, Any]) -> "bw.Listener":
    """A listener that admits only those who ask for `protocol`."""

    def on_request(request: Any) -> bytes:
        if request.private_data != protocol:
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
