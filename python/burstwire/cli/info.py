"""`burstwire info`: transports, interfaces, RDMA devices, and each parameter with its origin."""

import argparse
import contextlib
import json
import os
import platform
import socket
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import burstwire as bw
from burstwire import _verbs_info
from burstwire.cli import _common, _host, _interfaces
from burstwire.cm import auth
from burstwire.params import Setting, _units
from burstwire.params._table import PARAMETERS

_DETAILS = """\
It shows what a program started from this shell would get: BURSTWIRE_ variables
count. It sends nothing, and never prints the secret. For advice, run
`burstwire doctor`.

examples:
  burstwire info
  BURSTWIRE_WINDOW=16M burstwire info --json"""


def add_parser(subparsers: _common.Subparsers) -> None:
    parser = _common.add_command(subparsers, "info", "show transports, devices and parameters", _DETAILS)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    host = _host.examine()
    report = {
        "version": bw.__version__,
        "python": platform.python_version(),
        "kernel": os.uname().release,
        "machine": os.uname().machine,
        "secret_set": auth.read_secret(None) is not None,
        "transports": [
            {"transport": name, "available": reason is None, "reason": reason}
            for name, reason in host.obstacles.items()
        ],
        "interfaces": [interface._asdict() for interface in _interfaces.active()],
        "rdma": host.rdma,
        "parameters": [
            setting._asdict() | {"unit": PARAMETERS[setting.name].unit, "help": PARAMETERS[setting.name].help}
            for setting in _settings(host)
        ],
    }
    if args.json:
        print(json.dumps(report, indent=2), flush=True)
    else:
        _print(report)
    return 0


def _settings(host: _host.Host) -> Iterator[Setting]:
    for setting in map(host.registry.describe, PARAMETERS):
        sysctl, granted = min(host.buffers.items(), key=lambda item: item[1])
        if setting.name == "socket_buffer" and granted < host.limits.socket_buffer:
            setting = setting._replace(value=granted, capped_by=sysctl)
        yield setting


def _print(report: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(markup=False, highlight=False, emoji=False)

    def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        columns = (Column(heading, overflow="fold") for heading in headings)
        grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in rows:
            grid.add_row(*map(str, row))
        if grid.rows:
            console.print("", grid, sep="\n")

    console.print("burstwire {version}, Python {python}, Linux {kernel} on {machine}".format_map(report))
    console.print(f"BURSTWIRE_SECRET is {'set' if report['secret_set'] else 'not set'}")
    table(
        ("Transport", "State"),
        (
            (row["transport"], "available" if row["available"] else f"unavailable: {row['reason']}")
            for row in report["transports"]
        ),
    )
    switch = {True: "on", False: "off", None: "unknown"}
    table(
        ("Interface", "MTU", "Checksum offload", "GRO"),
        ((i["name"], i["mtu"], switch[i["tx_checksum"]], switch[i["gro"]]) for i in report["interfaces"]),
    )
    rdma = report["rdma"]
    table(("RDMA device", "Details"), ((device["name"], _describe(device)) for device in rdma["devices"]))
    table(("Port", "State", "Link", "LID", "Active MTU", "Largest MTU", "Largest transfer"), _port_rows(rdma))
    table(("Port", "Index", "GID", "Type", "Interface", "Chosen"), _gid_rows(rdma))
    table(("Parameter", "Value", "Source", "Capped"), map(_parameter_row, report["parameters"]))


def _describe(device: _verbs_info.Device) -> str:
    limits = "GUID {guid}, firmware {firmware}, max_qp {max_qp}, max_qp_wr {max_qp_wr}, max_cqe {max_cqe}"
    return device["problem"] or limits.format_map(device)


def _port_rows(rdma: _verbs_info.Survey) -> Iterator[Sequence[object]]:
    for device in rdma["devices"]:
        for port in device["ports"]:
            link = port["state"], port["link_layer"], port["lid"] or "-"
            sizes = port["active_mtu"], port["max_mtu"], _units.show(port["max_msg_sz"], "bytes")
            yield f"{device['name']}:{port['number']}", *link, *sizes


def _gid_rows(rdma: _verbs_info.Survey) -> Iterator[Sequence[object]]:
    for device in rdma["devices"]:
        for port in device["ports"]:
            for gid in port["gids"]:
                this = {"device": device["name"], "port": port["number"], "gid_index": gid["index"]}
                interface, chosen = "-", "yes" if this == rdma["chosen"] else ""
                with contextlib.suppress(OSError):
                    interface = socket.if_indextoname(gid["interface_index"])
                yield (
                    f"{device['name']}:{port['number']}",
                    gid["index"],
                    gid["gid"],
                    gid["kind"],
                    interface,
                    chosen,
                )


def _parameter_row(row: dict[str, Any]) -> Sequence[object]:
    def show(value: Any) -> str:
        return (value or "-") if row["unit"] == "text" else _units.show(value, row["unit"])

    capped = f"from {show(row['desired'])} by {row['capped_by']}" if row["capped_by"] else ""
    return row["name"], show(row["value"]), row["source"], capped
