"""Compare burstwire with other libraries and with the physical limits."""

import argparse
import fnmatch
import json
import math
import sys
from pathlib import Path

from benches.compare import launch, machine, page, report, results
from benches.compare.libraries import OURS
from benches.compare.measure import FEW_ROUNDS, measure
from benches.compare.rows import ROWS
from tests.support import netns


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benches.compare",
        description=__doc__,
        epilog=f"rows: {', '.join(row.name for row in ROWS)}",
    )
    peers = list(dict.fromkeys(peer for row in ROWS for peer in row.peers))
    add = parser.add_argument
    add("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns, such as 'host-*'")
    add(
        "--peers",
        nargs="*",
        default=peers,
        choices=peers,
        metavar="PEER",
        help="of %(choices)s; with no name, burstwire runs alone",
    )
    add("--peers-only", action="store_true", help="leave burstwire out")
    add(
        "--rounds",
        type=int,
        default=5,
        help=f"runs behind each median, but at most {FEW_ROUNDS} without a target (default: %(default)s)",
    )
    add("--seconds", type=float, default=0.15, help="length of most timed runs (default: %(default)s)")
    add("--connections", type=int, default=10_000, help="for connect-* and selector-* (default: %(default)s)")
    add("--json", action="store_true", help="print the result, with every sample, as JSON")
    add("--check", action="store_true", help="exit with status 1 unless every floor was measured and met")
    add(
        "--write-docs",
        nargs="?",
        type=Path,
        const=launch.ROOT / "docs" / "benchmarks.md",
        metavar="PAGE",
        help="rewrite the results in docs/benchmarks.md, or PAGE, and the charts beside it",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--load", type=Path, metavar="FILE", help="measure nothing, and use the result saved in FILE")
    add(
        "--merge",
        type=Path,
        metavar="FILE",
        help="put the measured rows into the result in FILE, or start one there, and use the whole",
    )
    options = parser.parse_args()
    if options.rounds < 1 or options.connections < 1 or not 0 < options.seconds < math.inf:
        parser.error("--rounds, --seconds and --connections must be above 0")
    for pattern in options.rows:
        if not fnmatch.filter((row.name for row in ROWS), pattern):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    if options.merge and not options.merge.parent.is_dir():
        parser.error(f"--merge: there is no directory {options.merge.parent}")
    return options


def obtain(options, rows):
    if options.load:
        return results.load(options.load)
    if netns.obstacle() is not None:
        netns.restart_in_user_namespace()
    saved = results.load(options.merge) if options.merge and options.merge.exists() else None
    if saved:
        results.check_same_machine(saved, machine.describe())

    def wanted(row):
        peers = [peer for peer in row.peers if peer in options.peers]
        return peers if options.peers_only else [OURS, *peers]

    result = measure(rows, wanted, options.rounds, options.seconds, options.connections)
    if saved:
        result = results.merge(saved, result)
    if options.merge:
        options.merge.write_text(json.dumps(result, indent=2) + "\n")
    return result


def main():
    options = parse_arguments()
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in options.rows)]
    try:
        if options.write_docs:
            page.check(options.write_docs)
        result = obtain(options, rows)
        if options.json:
            print(json.dumps(result, indent=2))
        else:
            report.show(result)
        if options.write_docs:
            page.write(options.write_docs, result)
    except results.Unusable as error:
        sys.exit(f"error: {error}")

    if failures := report.failures(result):
        sys.exit(f"error: {'; '.join(failures)}")
    names = {row.name for row in rows}
    floors = sum(target.tier == "floor" for row in rows for target in row.targets)
    judged = [target for row in result["rows"] if row["name"] in names for target in row["targets"]]
    met = sum(target["tier"] == "floor" and bool(target["met"]) for target in judged)
    if options.check and met < floors:
        sys.exit(f"{floors - met} of {floors} floors were missed or not measured")


if __name__ == "__main__":
    main()
