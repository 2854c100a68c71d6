"""Runs rows in interleaved rounds."""

import collections
import contextlib
import statistics
from typing import NamedTuple

from benches.compare import launch
from benches.compare.libraries import LIMITS, ways
from benches.compare.links import LINKS
from benches.compare.rows import CONNECTIONS, matching
from benches.compare.workloads import WORKLOADS


class Session(NamedTuple):
    """Its jobs run one after another in one pair of processes."""

    link: str
    library: str
    crowd: str

    def __str__(self):
        return f"{self.library} on the {self.link} link"


def _sessions(row, library):
    """One for each way to use the library."""
    crowd = WORKLOADS[row.job_of(library).workload].crowd
    return [Session(row.link, way, crowd) for way in ways(library, row.job.workload)]


def in_order(jobs):
    """A workload's sizes run side by side, or a change in the machine's speed would look like a dip."""
    workloads = [job.workload for job in jobs]
    return sorted(jobs, key=lambda job: (workloads.index(job.workload), job.size))


def samples(row, libraries, outcomes):
    """Each library's rounds, in the way that has the best median. It has none if any of its ways failed."""
    best, found = min if row.metric.lower_is_better else max, {}
    for library in libraries:
        job, tried = row.job_of(library), [outcomes.get(session) for session in _sessions(row, library)]
        if all(tried):
            figures = ([jobs[job][row.metric.key] for jobs in rounds] for rounds in tried)
            found["limit" if library in LIMITS else library] = best(figures, key=statistics.median)
    return found


def run(duel, patterns, peers=None, connections=CONNECTIONS):
    """Records one result for each row that matches. `peers` limits the rivals."""
    entrants, plan = {}, collections.defaultdict(dict)
    for row in matching(patterns):
        wanted = [row.ours, *(peer for peer in row.peers if peers is None or peer in peers)]
        entrants[row] = list(filter(duel.has_library, wanted)) if duel.has_link(row.link) else []
        for library in entrants[row]:
            for session in _sessions(row, library):
                plan[session][row.job_of(library)] = None

    def measure(session):
        link, jobs = session.link, in_order(plan[session])
        figures = launch.run(session.library, link, places[link], jobs, duel.seconds, connections)
        return dict(zip(jobs, figures, strict=True))

    with contextlib.ExitStack() as stack:
        places = {link: stack.enter_context(LINKS[link].lay()) for link in {each.link for each in plan}}
        outcomes = duel.in_turn(plan, measure)
    for row, libraries in entrants.items():
        duel.record(row.table, row.work(connections), samples(row, libraries, outcomes))
