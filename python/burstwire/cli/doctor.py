"""`burstwire doctor`: what stops or slows burstwire here, and what to do about it."""

import argparse
import json
import warnings
from collections.abc import Iterator

from burstwire import address
from burstwire.cli import _common, _host, _host_checks, _peer_checks
from burstwire.cli._findings import Finding

_DETAILS = """\
It checks this host's settings, shared memory, socket buffers, offloads, RDMA and
memlock. With an address it also connects, sends no message, and checks the
reachability, secret, encryption, transport and path MTU. Any burstwire listener
will do, such as `burstwire perf --listen`. It exits with 1 if it finds an error.

examples:
  burstwire doctor
  burstwire doctor node1:7000 --secret-file ~/.burstwire-secret"""
_STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "error": "bold red"}


def add_parser(subparsers: _common.Subparsers) -> None:
    parser = _common.add_command(subparsers, "doctor", "check this host, and the way to a listener", _DETAILS)
    parser.add_argument("address", metavar="ADDRESS", nargs="?", help="the host:port of a listener")
    parser.add_argument(
        "--timeout",
        metavar="TIME",
        type=_common.quantity("seconds", 0.001, 3600),
        default=5.0,
        help="how long to wait for the listener (default: 5s)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    _common.add_connection_options(parser, listens=False, default_transport="auto")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.address is not None:
        address.parse(args.address)
    findings = list(_examine(args))
    errors = [finding.check for finding in findings if finding.status == "error"]
    if args.json:
        report = {"peer": args.address, "ok": not errors, "findings": [each._asdict() for each in findings]}
        print(json.dumps(report, indent=2), flush=True)
    else:
        _print(findings)
    if errors:
        raise _common.Failure(f"failed: {', '.join(errors)}")
    return 0


def _examine(args: argparse.Namespace) -> Iterator[Finding]:
    # Whatever the library would warn of becomes a finding, once.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = _common.connection_options(args)
        caught.clear()  # the secret has a check of its own
        host = _host.examine(args.transport or "auto")
        for text in dict.fromkeys(str(warning.message) for warning in caught):
            yield Finding("environment", "warning", text, "Correct or unset the variable.")
        yield from _host_checks.findings(host, options.get("secret"), args.secret_file)
        if args.address is not None:
            yield from _peer_checks.findings(host, args.address, options, args.timeout)


def _print(findings: list[Finding]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    # Lines are left whole, so that a command in one can be copied.
    for check, status, summary, advice in findings:
        console.print(Text.assemble((f"{status:<9}", _STYLES[status]), f"{check:<18}", summary))
        if advice:
            console.print(Text.assemble(" " * 27, (advice, "bold" if status != "note" else "dim")))
