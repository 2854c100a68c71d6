"""`burstwire perf`: latency, message rate and bandwidth of each transport."""

import argparse
import json
import os
from typing import Any, NoReturn

from burstwire._transports.verbs import adapter
from burstwire.cli import _all_reduce, _common, _load, _measure
from burstwire.cli._common import Failure, say
from burstwire.errors import ConfigError, Error
from burstwire.params import Registry, _units

_SERVER = "burstwire perf --listen"
_DETAILS = """\
With no address it starts a peer process on this host. Latency is half a round
trip. Every byte is checked, and the checking is part of the figures.

examples:
  burstwire perf
  burstwire perf --listen :7000 --secret-file ~/.burstwire-secret    # on node1
  burstwire perf node1:7000 --secret-file ~/.burstwire-secret        # on node2
  burstwire perf --all-reduce --ranks 4                              # a group on this host
  srun burstwire perf --all-reduce                                   # or under mpirun or torchrun"""


def add_parser(subparsers: _common.Subparsers) -> None:
    parser = _common.add_command(subparsers, "perf", "measure latency, message rate and bandwidth", _DETAILS)
    parser.add_argument(
        "address", metavar="ADDRESS", nargs="?", help="the host:port to measure against, or to listen on"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--listen", action="store_true", help="serve clients at ADDRESS, one at a time, until Ctrl-C"
    )
    mode.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--all-reduce",
        "--allreduce",
        action="store_true",
        help="measure a group's all_reduce, alone or under a launcher",
    )
    parser.add_argument(
        "--ranks",
        metavar="N",
        type=_common.quantity("count", 1, 1024),
        help="with --all-reduce, start this many ranks on this host (default: 2, or the launcher's)",
    )
    parser.add_argument(
        "--duration",
        metavar="TIME",
        type=_common.quantity("seconds", 0.001, 3600),
        default=1.0,
        help="the time for each of a transport's four tests (default: 1s)",
    )
    parser.add_argument(
        "--size",
        type=_common.quantity("bytes", 1, _measure.LARGEST_SMALL),
        default=64,
        help="the message size for latency and rate (default: 64)",
    )
    parser.add_argument(
        "--bulk-size",
        metavar="SIZE",
        type=_common.quantity("bytes", 1, _measure.LARGEST_BULK),
        default=_units.MIB,
        help="the message size for bandwidth (default: 1M)",
    )
    _common.add_connection_options(parser, listens=True, default_transport="each in turn")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options = _common.connection_options(args)
    if args.ranks and not args.all_reduce:
        raise ConfigError("--ranks needs --all-reduce")
    if args.all_reduce and args.listen:
        raise ConfigError(
            "--all-reduce takes no --listen: give every rank the address of rank 0, or use --ranks"
        )
    if args.all_reduce:
        _all_reduce.run(args.address, args.ranks, args.duration, options, as_json=args.json)
        return 0
    if args.listen:
        if args.address is None:
            raise ConfigError("--listen needs an address, as in `burstwire perf --listen :7000`")
        _serve(args.address, options)
    Registry()  # a bad variable is one error, not a reason for each transport to be unavailable
    with _load.watched():
        _report(options, args)
    return 0


def _report(options: dict[str, Any], args: argparse.Namespace) -> None:
    if args.address is None:
        from burstwire.cli import _local_peer  # it is also run with -m, which an earlier import upsets

        secret = os.urandom(16).hex()
        with _local_peer.started(secret) as (address, verbs_address):
            results = _survey(address, verbs_address, options | {"secret": secret}, args)
    else:
        results = _survey(args.address, args.address, options, args)

    if args.json:
        report = {"peer": args.address, "size": args.size, "bulk_size": args.bulk_size, "transports": results}
        print(json.dumps(report, indent=2), flush=True)
    else:
        _print_table(results, args)
    if not any(result["available"] for result in results):
        raise Failure("no transport works")


def _serve(address: str, options: dict[str, Any]) -> NoReturn:
    with _common.listen(address, _measure.PROTOCOL, _SERVER, options, admit_doctor=True) as listener:
        say(f"Listening on {listener.address}")
        while True:
            connection = listener.accept()
            client = f"{connection.peer} over {connection.transport}"
            try:
                with connection:
                    _measure.serve(connection)
            except (Error, Failure) as error:
                say(f"Lost {client}: {error}")
            else:
                say(f"Served {client}")


def _survey(
    address: str, verbs_address: str, options: dict[str, Any], args: argparse.Namespace
) -> list[dict[str, Any]]:
    blocked: dict[str, str] = {}
    if not args.transport:
        # A wrong address or secret is one error too, and a silent peer is waited for only once.
        with _common.connect(address, _measure.PROTOCOL, _SERVER, options | {"transport": "auto"}) as first:
            blocked = first.stats()["passed_over"] if first.transport == "tcp" else {}
    results: list[dict[str, Any]] = []
    for transport in [args.transport] if args.transport else _common.TRANSPORTS:
        if transport in blocked:
            results.append({"transport": transport, "available": False, "reason": blocked[transport]})
            continue
        try:
            connection = _common.connect(
                verbs_address if transport == "verbs" else address,
                _measure.PROTOCOL,
                _SERVER,
                options | {"transport": transport},
            )
        except Error as error:
            if args.transport:
                raise
            results.append({"transport": transport, "available": False, "reason": str(error)})
            continue
        with connection:
            if not args.json:
                say(f"Measuring {connection.transport}...")
            figures = _measure.measure(connection, args.size, args.bulk_size, args.duration)
            path = {"transport": connection.transport, "available": True, "mtu": connection.mtu}
            path["encrypted"] = connection.encrypted
        results.append(path | figures._asdict())
    return results


def _print_table(results: list[dict[str, Any]], args: argparse.Namespace) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table("Transport", box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for heading in ("MTU", "Latency", "p99", "Rate", "Batched", "Bandwidth"):
        table.add_column(heading, justify="right", overflow="fold")
    for result in results:
        if result["available"]:
            table.add_row(
                result["transport"],
                str(result["mtu"] or "-"),
                f"{result['latency_p50_us']:.2f} us",
                f"{result['latency_p99_us']:.2f} us",
                _scaled(result["messages_per_second"], "/s"),
                _scaled(result["batched_messages_per_second"], "/s"),
                _scaled(result["bytes_per_second"], "B/s"),
            )
    console = Console(markup=False, highlight=False, emoji=False)
    if table.rows:
        small, bulk = _units.show(args.size, "bytes"), _units.show(args.bulk_size, "bytes")
        console.print("", table, "", sep="\n")
        console.print(f"Latency (one way) and rates: {small} messages. Bandwidth: {bulk}. All data checked.")
        encrypted = [result["transport"] for result in results if result.get("encrypted")]
        console.print(f"Encrypted: {', '.join(encrypted) or 'none'}.")
    for result in results:
        if result["available"]:
            continue
        if result["transport"] == "verbs" and adapter.absence():
            console.print("RDMA was skipped, since this host has no adapter.")
        else:
            console.print(f"{result['transport']} is unavailable: {result['reason']}", soft_wrap=True)


def _scaled(value: float, unit: str) -> str:
    for prefix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{value / scale:.2f} {prefix}{unit}"
    return f"{value:.2f} {unit}"
