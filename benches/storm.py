"""A start-up storm in simulation: `python -m benches.storm 100 300 1000`.

Every endpoint dials at the same instant. The code is the real one; the network and the clock are simulated.
"""

import argparse
import gc
import json
import multiprocessing
import os
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import burstwire as bw
from tests.simulation.cluster import MICROSECOND, MILLISECOND, SECOND, Cluster, Node

#: What the connection manager is charged, in virtual time, for each message that it handles or sends.
COST = 15 * MICROSECOND
BATCH = 32
DELAY = 50e-6
VARIANTS = ("backoff+jitter", "backoff", "jitter", "neither")
#: The resolution of the times, and the interval over which the peak rate is taken.
SLICE = 2 * MILLISECOND


class Rank(Node):
    """A node whose manager takes time, so that queues form as they do on a real host."""

    def __init__(self, cluster, port, variant, peers):
        params = {"backlog": max(peers, 1), "max_handshakes": 2 * peers + 1}
        if "backoff" not in variant:
            # The first wait over and over, for about as long as the default retries last.
            params |= {"backoff_cap": 0.02, "retries": 1000}
        super().__init__(cluster, port, **params)
        manager = self.runtime.manager
        if "jitter" not in variant:
            manager._jitter = 0
        self.listener = self.listen()
        self.attempts, self.dialled, self.accepted = [], [], []
        self._work, self._sliced = deque(), False

    def is_starting(self):
        return self.runtime.manager.handshakes or self._work

    def run_manager(self):
        """The driver's round, cut into slices so that a late reply also leaves late."""
        manager, commands = self.runtime.manager, self.runtime.driver._commands
        network, now, work = self.cluster.network, self.cluster.now / SECOND, self._work
        if not work:
            work.extend(partial(manager.handle, event) for event in self.core.next_events(0))
            work.extend(commands)
            work.append(manager.run_timers)
            commands.clear()
        before, taken = network.stats()["sent"], min(len(work), BATCH)
        for _ in range(taken):
            due = work.popleft()(now)
        self.busy_until = self.cluster.now + COST * (taken + network.stats()["sent"] - before)
        # What came during the slices has already rung the bell, so look once more.
        again, self._sliced = work or self._sliced, bool(work)
        return now if again else due


def resident():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGESIZE")


def start(cluster, ranks, targets):
    """Runs until every handshake has ended. Returns the highest rate of packets after the first 20 ms."""
    for rank in ranks:
        rank.attempts = [rank.dial(port) for port in targets(rank)]
    began, sent, peak, waiting = cluster.now, 0, 0, list(ranks)
    while waiting:
        cluster.run_for(SLICE)
        before, sent = sent, cluster.network.stats()["sent"]
        if cluster.now - began > 20 * MILLISECOND:
            peak = max(peak, sent - before)
        while waiting and not waiting[-1].is_starting():
            waiting.pop()
        waiting = waiting or [rank for rank in ranks if rank.is_starting()]
    return peak * SECOND // SLICE


def collect(ranks):
    for rank in ranks:
        results, rank.attempts = [attempt.result for attempt in rank.attempts], []
        rank.dialled = [result for result in results if isinstance(result, bw.Connection)]
        rank.accepted = [rank.listener.accept(timeout=0) for _ in range(len(rank.listener._backlog._ready))]


def prove(cluster, ranks):
    """Sends a message over every connection, a few at a time, and returns how many arrived intact."""
    far_ends = {(end.peer, rank.address): end for rank in ranks for end in rank.accepted}
    arrived = 0
    for turn in range(max(len(rank.dialled) for rank in ranks)):
        senders = [(rank, rank.dialled[turn]) for rank in ranks if turn < len(rank.dialled)]
        for rank, end in senders:
            end.send(rank.address.encode(), timeout=0)
            rank.wake()
        cluster.run_for(300 * MICROSECOND)
        for rank, end in senders:
            arrived += far_ends[rank.address, end.peer].recv(timeout=0) == rank.address.encode()
    return arrived


def measure(count, pattern, variant, loss):
    cluster, empty = Cluster(1, delay=DELAY, loss=loss), resident()
    ranks = [Rank(cluster, port, variant, count) for port in range(1, count + 1)]
    cluster.run_for(0)

    def targets(rank):
        if pattern == "one":
            return [1] * (rank.port != 1)
        return [(rank.port + step) % count + 1 for step in range(count - 1)]

    wanted = (count - 1) * (count if pattern == "all" else 1)
    idle, began, cpu = resident(), cluster.now, time.process_time()
    # A process with one endpoint has a small heap. Here the collector would walk those of all.
    gc.disable()
    try:
        peak = start(cluster, ranks, targets)
    finally:
        gc.enable()
    cpu, took, network = time.process_time() - cpu, cluster.now - began, cluster.network.stats()
    highest = resident()
    collect(ranks)
    counters = sum((Counter(rank.runtime.stats()) for rank in ranks), Counter())
    cluster.network.configure(loss=0)
    failed = wanted - prove(cluster, ranks)
    cluster.close()
    return {
        "endpoints": count,
        "pattern": pattern,
        "variant": variant,
        "connections": wanted,
        "failed": failed,
        "virtual_ms": took // MILLISECOND,
        "packets_each": round(network["sent"] / wanted, 1),
        "retries_each": round(counters["handshake_retries"] / wanted, 2),
        "dropped": network["overflowed"] + counters["control_dropped"],
        "peak_kpps": peak // 1000,
        "cpu_us_each": round(cpu / wanted * 1e6),
        "bytes_per_end": (highest - idle) // (2 * wanted),
        "kib_per_endpoint": (idle - empty) // count // 1024,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benches.storm", description=__doc__)
    parser.add_argument("endpoints", type=int, nargs="*", default=[30, 100, 300])
    parser.add_argument(
        "--pattern", choices=("all", "one"), default="all", help="each dials all others, or all dial one"
    )
    parser.add_argument("--variant", choices=VARIANTS, action="append", help="may be repeated (default: all)")
    parser.add_argument("--loss", type=float, default=0.0)
    parser.add_argument("--json", action="store_true", help="one object on each line")
    args = parser.parse_args()
    if not all(2 <= count <= 16000 for count in args.endpoints):
        parser.error("use 2 to 16000 endpoints")
    cases = [(count, variant) for count in args.endpoints for variant in args.variant or VARIANTS]
    for index, (count, variant) in enumerate(cases):
        # A process for each case, so that none inherits the freed memory of another.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            row = pool.submit(measure, count, args.pattern, variant, args.loss).result()
        if args.json:
            print(json.dumps(row), flush=True)
            continue
        if index == 0:
            print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
        print("|", " | ".join(map(str, row.values())), "|", flush=True)


if __name__ == "__main__":
    main()
