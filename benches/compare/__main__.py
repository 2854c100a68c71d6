"""Compare burstwire with other libraries in chosen rows. `python -m benches` runs them all for the page."""

import argparse
import json
import os
import sys

from benches import tables
from benches.compare import measure
from benches.compare.rows import CONNECTIONS, ROWS, matching
from benches.duel import Duel
from benches.options import positive
from tests.support import netns


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benches.compare",
        description=__doc__,
        epilog=f"rows: {', '.join(row.name for row in ROWS)}",
    )
    add = parser.add_argument
    add("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns, such as 'host-*'")
    add(
        "--peers",
        nargs="*",
        choices=list(dict.fromkeys(peer for row in ROWS for peer in row.peers)),
        metavar="PEER",
        help="of %(choices)s; with no name, burstwire runs alone",
    )
    add("--rounds", type=positive(int), default=5, help="runs behind each median (default: %(default)s)")
    add("--seconds", type=positive(float), default=0.15, help="of most timed runs (default: %(default)s)")
    add(
        "--connections",
        type=positive(int),
        default=CONNECTIONS,
        help="for connect-* and selector-* (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the result, with every sample, as JSON")
    options = parser.parse_args()
    for pattern in options.rows:
        if not matching([pattern]):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    return options


def as_json(row, result):
    found = {name: {"median": result.median(name), "samples": it} for name, it in result.samples.items()}
    return {"name": row.name, "unit": result.work.unit, "results": found}


def main():
    options = parse_arguments()
    if netns.obstacle() is not None:
        netns.restart_in_user_namespace()
    duel, cores = Duel(options.rounds, options.seconds), len(os.sched_getaffinity(0))
    measure.run(duel, options.rows, options.peers, options.connections)
    if options.json:
        rows = list(map(as_json, matching(options.rows), duel.report.results))
        print(json.dumps({"rows": rows, "caveats": tables.caveats(duel.report, cores)}, indent=2))
    else:
        tables.show(duel.report, cores)
    sys.exit(bool(duel.report.failures))


if __name__ == "__main__":
    main()
