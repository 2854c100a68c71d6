"""What many connections to one listener cost: two processes, real UDP over loopback, default settings."""

import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import burstwire as bw
from benches.compare import links
from benches.results import Work
from tests.support import usage

SIDES = ("client", "server")
COUNTS = (100, 1000, 10_000)
#: The seconds at rest before memory is read.
IDLE = 2
PATIENCE = 120
DESCRIPTORS = Work("New descriptors, both sides", "")
PACKETS = {side: Work(f"Packets sent for each, {side}", "") for side in SIDES}

# Each side is a process of its own, and these are its state between calls.
_endpoint = _listener = None
_connections = []


def start():
    global _endpoint, _listener
    _endpoint = bw.Endpoint(transport="udp")
    _listener = _endpoint.listen()
    return _listener.address


def dial(address, count):
    for number in range(count):
        _connections.append(conn := _endpoint.connect(address, timeout=PATIENCE))
        conn.send(message := number.to_bytes(64))
        if conn.recv(timeout=PATIENCE) != message:
            raise RuntimeError(f"connection {number} echoed something else")


def answer(count):
    for _ in range(count):
        _connections.append(conn := _listener.accept(timeout=PATIENCE))
        conn.send(conn.recv(timeout=PATIENCE))


def reading():
    gc.collect()
    stats = _endpoint.stats()
    used = {"bytes": usage.resident(), "descriptors": usage.descriptors()}
    return used | {"packets": stats["packets_sent"], "connections": stats["connections"]}


def close():
    _endpoint.close()


def measure(count, idle):
    """Opens `count` connections in turn, each with one echo, between two fresh processes."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as client, ProcessPoolExecutor(1, spawn) as server:

        def both(function, *args):
            return [done.result() for done in [side.submit(function, *args) for side in (client, server)]]

        def connect(count):
            answering = server.submit(answer, count)
            client.submit(dial, address, count).result()
            answering.result()

        address = both(start)[1]
        connect(1)  # What the first connection sets up belongs to the endpoint.
        before, cpu_before, began = both(reading), sum(both(time.process_time)), time.perf_counter()
        connect(count)
        seconds, cpu = time.perf_counter() - began, sum(both(time.process_time)) - cpu_before
        idle_shares = both(usage.cpu_share, time.sleep, idle)
        after, began = both(reading), time.perf_counter()
        both(close)
        closing = time.perf_counter() - began

    figures = {
        Work("Time to open and echo", "s"): seconds,
        Work("Time to close", "s"): closing,
        Work("CPU time for each, both sides", "µs"): cpu / count * 1e6,
        Work("CPU use when idle, both sides", "% of a core"): 100 * sum(idle_shares),
        DESCRIPTORS: sum(
            new["descriptors"] - old["descriptors"] for old, new in zip(before, after, strict=True)
        ),
    }
    for side, old, new in zip(SIDES, before, after, strict=True):
        grown = {key: new[key] - old[key] for key in new}
        if grown["connections"] != count:
            raise RuntimeError(f"the {side} holds {grown['connections']} of {count} connections")
        figures[PACKETS[side]] = grown["packets"] / count
        figures[Work(f"Memory for each when idle, {side}", "B")] = grown["bytes"] / count
    return figures


def run(contest):
    with links.one_host() as (host, _), host.entered():
        outcomes = contest.in_turn(COUNTS, lambda count: measure(count, IDLE))
    for work in next(iter(outcomes.values()))[0]:
        samples = {f"{count:,}": [each[work] for each in rounds] for count, rounds in outcomes.items()}
        contest.record("scale", work, samples)
