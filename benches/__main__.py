"""Measure everything that docs/benchmarks.md shows, or some parts of it."""

import argparse
import signal
import sys
import time
from pathlib import Path

from benches import machine, page, results, tables
from benches.compare.launch import ROOT
from benches.options import positive
from benches.parts import PARTS
from tests.support import netns


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benches", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    add("--rounds", type=positive(int), help="runs behind each median (default: each part's own)")
    add("--seconds", type=positive(float), help="length of most timed runs (default: each part's own)")
    add(
        "--file",
        type=Path,
        default=ROOT / "build" / "benchmarks.json",
        help="keeps every round. Each part replaces its own results there (default: build/benchmarks.json)",
    )
    add("--no-measure", action="store_true", help="use the results in the file")
    add(
        "--write-docs",
        nargs="?",
        type=Path,
        const=ROOT / "docs" / "benchmarks.md",
        metavar="PAGE",
        help="rewrite the tables and charts of docs/benchmarks.md, or of PAGE, from the whole file",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    return options


def measure(names, options):
    if netns.obstacle() is not None:
        netns.restart_in_user_namespace()
    about = machine.describe()
    earlier, reports = results.load(options.file) if options.file.exists() else (about, {})
    if differing := [key for key in about if earlier.get(key) != about[key]]:
        raise results.Unusable(
            f"{options.file} was measured with different {', '.join(differing)}: remove it, or give --file"
        )
    results.save(options.file, about, reports)  # A bad path should show before any measuring.
    for name in names:
        print(f"Measuring {name}...", file=sys.stderr)
        start = time.monotonic()
        reports[name] = PARTS[name].measure(options.rounds, options.seconds)
        results.save(options.file, about, reports)
        tables.show(reports[name], about["cores"])
        print(f"Measured {name} in {time.monotonic() - start:.0f} s.", file=sys.stderr)


def main():
    options = parse_arguments()
    names = options.parts or list(PARTS)
    try:
        if options.write_docs:
            page.check(options.write_docs)
        if not options.no_measure:
            measure(names, options)
        about, reports = results.load(options.file)
        if missing := [name for name in options.parts if name not in reports]:
            raise results.Unusable(f"{options.file} has no results of {', '.join(missing)}")
        names = [name for name in names if name in reports]
        if options.write_docs:
            page.write(options.write_docs, about, {name: reports[name] for name in PARTS if name in reports})
        elif options.no_measure:
            for name in names:
                tables.show(reports[name], about["cores"])
    except (results.Unusable, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(f"Interrupted. The parts that had finished are in {options.file}.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    print(*machine.in_words(about), sep="\n")
    if failed := [name for name in names if reports[name].failures]:
        sys.exit(f"error: to measure again what failed, run `python -m benches {' '.join(failed)}`")


if __name__ == "__main__":
    main()
