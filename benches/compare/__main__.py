"""Compare burstwire with mpi4py, pyzmq and plain TCP, on one host and across a veth pair."""

import argparse
import collections
import contextlib
import fnmatch
import json
import sys

from benches.compare import launch, report
from benches.compare.libraries import LIBRARIES
from benches.compare.rows import OURS, ROWS
from tests.support import netns


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benches.compare",
        description=__doc__,
        epilog=f"rows: {', '.join(row.name for row in ROWS)}",
    )
    peers = [library for library in LIBRARIES if library != OURS]
    add = parser.add_argument
    add("--rows", nargs="+", default=["*"], metavar="PATTERN", help="names or patterns, such as 'host-*'")
    add("--peers", nargs="*", default=peers, choices=peers, help="with no name, burstwire runs alone")
    add("--peers-only", action="store_true", help="leave burstwire out")
    add("--rounds", type=int, default=5, help="runs behind each median (default: %(default)s)")
    add("--seconds", type=float, default=0.25, help="length of one timed run (default: %(default)s)")
    add("--json", action="store_true", help="print the report, with every sample, as JSON")
    add("--check", action="store_true", help="exit with status 1 unless every floor was measured and met")
    options = parser.parse_args()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    for pattern in options.rows:
        if not fnmatch.filter((row.name for row in ROWS), pattern):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    return options


def measure(rows, libraries, rounds, seconds):
    """Every library runs once in each round, so that drift in the machine's speed reaches all alike."""
    plan = collections.defaultdict(dict)
    for row in rows:
        for library in (OURS, *row.peers):
            if library in libraries:
                plan[row.link, library][row.job(library)] = []
    with contextlib.ExitStack() as stack:
        places = {link: stack.enter_context(launch.LINKS[link]()) for link in {row.link for row in rows}}
        for number in range(rounds):
            print(f"round {number + 1} of {rounds}", file=sys.stderr)
            for (link, library), jobs in list(plan.items())[:: -1 if number % 2 else 1]:
                results = launch.run(library, link, places[link], list(jobs), seconds)
                for samples, result in zip(jobs.values(), results, strict=True):
                    samples.append(result)
    for row in rows:
        ran = [library for library in (OURS, *row.peers) if library in libraries]
        if ran:
            yield report.summarise(
                row, {library: plan[row.link, library][row.job(library)] for library in ran}
            )


def main():
    options = parse_arguments()
    if netns.obstacle() is not None:
        netns.restart_in_user_namespace()

    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, pattern) for pattern in options.rows)]
    libraries = options.peers if options.peers_only else [OURS, *options.peers]
    skipped = {library: why for library in libraries if (why := launch.library_obstacle(library))}
    skipped |= {f"{row.link} rows": why for row in rows if (why := launch.link_obstacle(row.link))}
    libraries = [library for library in libraries if library not in skipped]
    runnable = [row for row in rows if f"{row.link} rows" not in skipped]
    busy_before = report.busy_cores()
    try:
        summaries = list(measure(runnable, libraries, options.rounds, options.seconds))
    except launch.Failed as error:
        sys.exit(f"error: {error}")

    result = {"machine": report.machine(libraries), "rounds": options.rounds, "seconds": options.seconds}
    result |= {"rows": summaries, "skipped": skipped, "busy_cores": max(busy_before, report.busy_cores())}
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        report.show(result)
    floors = sum(target.tier == "floor" for row in rows for target in row.targets)
    met = sum(
        target["tier"] == "floor" and bool(target["met"]) for row in summaries for target in row["targets"]
    )
    if options.check and met < floors:
        sys.exit(f"{floors - met} of {floors} floors were missed or not measured")


if __name__ == "__main__":
    main()
