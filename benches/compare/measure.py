"""Runs rows in interleaved rounds."""

import collections
import contextlib
import datetime
import statistics
import sys
import time

from benches.compare import launch, machine, results
from benches.compare.libraries import ways
from benches.compare.links import LINKS
from benches.compare.workloads import WORKLOADS

#: The most rounds that a row without a target gets.
FEW_ROUNDS = 3


def _sessions(row, library):
    """One for each way to use the library. The jobs of a session run in turn in one pair of processes."""
    workload = row.job_of(library).workload
    return [(row.link, way, WORKLOADS[workload].crowd) for way in ways(library, workload)]


def _fastest(metric, candidates):
    best = min if metric.lower_is_better else max
    return best(candidates, key=lambda runs: statistics.median(run[metric.key] for run in runs))


def in_order(jobs):
    """A workload's sizes run side by side, or a change in the machine's speed would look like a dip."""
    workloads = [job.workload for job in jobs]
    return sorted(jobs, key=lambda job: (workloads.index(job.workload), job.size))


def measure(rows, wanted, rounds, seconds, connections):
    """Every library runs once in each round, so that drift in the machine's speed reaches all alike.

    `wanted(row)` gives the libraries to run for a row.
    """
    libraries = dict.fromkeys(library for row in rows for library in wanted(row))
    links = dict.fromkeys(row.link for row in rows)
    skipped = {library: why for library in libraries if (why := launch.library_obstacle(library))}
    skipped |= {f"{link} rows": why for link in links if (why := LINKS[link].obstacle())}
    entrants = {
        row: [library for library in wanted(row) if library not in skipped]
        for row in rows
        if f"{row.link} rows" not in skipped
    }
    needed = {row: rounds if row.targets else min(rounds, FEW_ROUNDS) for row in entrants}
    samples, failed = collections.defaultdict(list), {}

    busy = machine.busy_cores()
    with contextlib.ExitStack() as stack:
        places = {link: stack.enter_context(LINKS[link].lay()) for link in {row.link for row in entrants}}
        for number in range(rounds):
            start, plan = time.monotonic(), collections.defaultdict(dict)
            for row in (row for row in entrants if number < needed[row]):
                for library in entrants[row]:
                    for session in _sessions(row, library):
                        plan[session][row.job_of(library)] = None
            for session, planned in list(plan.items())[:: -1 if number % 2 else 1]:
                if session in failed:
                    continue
                link, library, _ = session
                jobs = in_order(planned)
                try:
                    outcomes = launch.run(library, link, places[link], jobs, seconds, connections)
                except launch.Failed as error:
                    failed[session] = str(error)
                    continue
                for job, outcome in zip(jobs, outcomes, strict=True):
                    samples[session, job].append(outcome)
            busy = max(busy, machine.busy_cores())
            print(f"round {number + 1} of {rounds}: {time.monotonic() - start:.0f} s", file=sys.stderr)

    summaries = []
    for row, libraries in entrants.items():
        sessions = {library: _sessions(row, library) for library in libraries}
        ran = {
            library: _fastest(row.metric, [samples[each, row.job_of(library)][: needed[row]] for each in own])
            for library, own in sessions.items()
            if failed.keys().isdisjoint(own)
        }
        conditions = {"rounds": needed[row], "seconds": seconds, "connections": connections}
        conditions |= {"date": datetime.date.today().isoformat(), "busy_cores": busy}
        conditions["failures"] = [
            failed[session] for own in sessions.values() for session in own if session in failed
        ]
        if sessions:
            summaries.append(results.summarise(row, ran) | conditions)
    return {"machine": machine.describe(), "rows": summaries, "skipped": skipped}
