"""`burstwire path`: what the subnet administrator knows of the way to a port."""

import argparse
import json

from burstwire.cli import _common

_DETAILS = """\
It needs native InfiniBand (RoCE has no subnet administrator), libibumad, and
access to /dev/infiniband/umad*. Unanswered queries are repeated, ever more
slowly, for 16 to 24 seconds.

examples:
  burstwire path 12
  burstwire path fe80::2:c903:1:2 --device mlx5_0 --json"""


def add_parser(subparsers: _common.Subparsers) -> None:
    parser = _common.add_command(subparsers, "path", "ask the subnet administrator for a path", _DETAILS)
    parser.add_argument("destination", metavar="DESTINATION", help="a LID, in decimal or 0x hex, or a GID")
    parser.add_argument("--device", metavar="NAME", help="ask from this adapter (default: the first active)")
    parser.add_argument(
        "--port", metavar="N", type=int, help="and from this port (default: the first active)"
    )
    parser.add_argument("--timeout", metavar="SECONDS", type=float, help="give up sooner")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    # Imported here so that the other commands do not load ctypes.
    from burstwire.sa import Resolver, _records

    destination = _records.parse_destination(args.destination)
    with Resolver(args.device, args.port) as resolver:
        path = resolver.path(destination, timeout=args.timeout)
    if args.json:
        derived = {"rate_gbps": path.rate_gbps, "packet_lifetime_ms": path.packet_lifetime_ms}
        print(json.dumps(path._asdict() | derived, indent=2, default=str))
        return 0
    rows = {
        "From": f"LID {path.slid}, GID {path.sgid}",
        "To": f"LID {path.dlid}, GID {path.dgid}",
        "MTU": f"{path.mtu} bytes",
        "Rate": f"{path.rate_gbps} Gb/s" if path.rate_gbps else f"code {path.rate}",
        "Packet lifetime": f"{path.packet_lifetime_ms} ms",
        "Service level": path.service_level,
        "P_Key": f"{path.pkey:#06x}",
        "Hop limit": path.hop_limit,
        "Traffic class": path.traffic_class,
        "Flow label": path.flow_label,
        "Reversible": "yes" if path.reversible else "no",
    }
    print("\n".join(f"{name:<17}{value}" for name, value in rows.items()))
    return 0
