"""Compares the current build with the latest release, which `make releases` builds."""

import functools
import sys

from rich import box

from benches import duel
from benches.compare import launch, links
from benches.compare.rows import BANDWIDTH, CPU, IDLE, P50, RATE, Job, MiB
from tests.release import builds

#: The link that gives each transport.
LINKS = {"shm": "host", "udp": "veth"}
#: The workload of each way to receive.
RECEIVES = {"recv": "bulk-bytes", "recv_into": "bulk"}
BATCH_SIZE = 9_600_000
CONNECTIONS = 100

#: The least ratio to the release, and the least share of its speed that a reader keeps with a `Selector`.
TARGET, SELECTOR_TARGET = 0.95, 0.8

#: The jobs of one pair of processes, in order, each with its row's name and metric. `None` has no row.
SETTINGS = {
    "64 B": {Job("pingpong", 64): ("latency", P50), Job("stream", 64): ("rate", RATE)},
    **{
        f"{size} MiB": {Job(load, size * MiB): (call, BANDWIDTH) for call, load in RECEIVES.items()}
        for size in (1, 64)
    },
    **{
        f"9.6 MB, {call}": {
            Job(load, BATCH_SIZE): ("plain", BANDWIDTH),
            Job(f"{load}-selected", BATCH_SIZE): ("Selector", BANDWIDTH),
        }
        for call, load in RECEIVES.items()
    },
    "idle": {Job("connect", 64): None, IDLE: ("both ends", CPU)},
}


def rows(jobs):
    """Each measured job's row, and the key of its figure."""
    named = {job: shown for job, shown in jobs.items() if shown}
    return {job: (duel.Row(name, it.unit, it.lower_is_better), it.key) for job, (name, it) in named.items()}


def measure(jobs, link, seconds, environments, build, places):
    results = launch.run(duel.OURS, link, places, list(jobs), seconds, CONNECTIONS, environments[build])
    figures = dict(zip(jobs, results, strict=True))
    return {row: figures[job][key] for job, (row, key) in rows(jobs).items()}


def main():
    version = list(builds.RELEASES)[-1]
    contest = duel.Duel(__doc__, version)
    quiet = {"PYTHONWARNINGS": "ignore:BURSTWIRE_ENCRYPT"}  # A variable that 0.1.0 does not know.
    environments, shares = {duel.OURS: {}, version: builds.environment(version) | quiet}, []
    for transport, link in LINKS.items():
        if link == "veth" and (obstacle := links.no_namespaces()):
            print(f"Skipped {transport}: it {obstacle}", file=sys.stderr)
            continue
        for name, jobs in SETTINGS.items():
            setting, target = f"{transport}, {name}", None if name == "idle" else TARGET
            run = functools.partial(measure, jobs, link, contest.options.seconds, environments)
            medians = contest.run(setting, link, run, {row: target for row, _ in rows(jobs).values()})
            if medians and name.startswith("9.6 MB"):
                ours, theirs = (selected / plain for plain, selected in zip(*medians.values(), strict=True))
                verdict = f"{SELECTOR_TARGET}x: {'met' if ours >= SELECTOR_TARGET else 'MISSED'}"
                shares.append(f"| {setting} | {ours:.2f}x | {theirs:.2f}x | {verdict} |")
    contest.show(box.MARKDOWN)
    if shares and not contest.options.json:
        print(
            f"\n| Selector over plain | {duel.OURS} | {version} | target |\n|---|---|---|---|",
            *shares,
            sep="\n",
        )


if __name__ == "__main__":
    main()
