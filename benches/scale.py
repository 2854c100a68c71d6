"""What many connections to one listener cost: two processes, real UDP over loopback, default settings."""

import argparse
import gc
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from rich import box
from rich.console import Console
from rich.table import Table

import burstwire as bw
from tests.support import usage

SIDES = ("client", "server")
#: The most memory that an idle connection may take on each side.
MEMORY_TARGET = 4096
#: Growth counts as linear while the cost of each connection stays within this factor.
LINEAR = 1.5
PATIENCE = 120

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

    result = {"count": count, "open_s": seconds, "close_s": closing, "cpu_us_each": cpu / count * 1e6}
    for side, old, new, share in zip(SIDES, before, after, idle_shares, strict=True):
        grown = {key: new[key] - old[key] for key in new}
        if grown["connections"] != count:
            raise RuntimeError(f"the {side} holds {grown['connections']} of {count} connections")
        result[side] = {"bytes_each": grown["bytes"] / count, "packets_each": grown["packets"] / count}
        result[side] |= {"descriptors": grown["descriptors"], "idle_cpu_percent": 100 * share}
    return result


def judge(runs):
    """Memory is judged on the largest run, where whole pages and the endpoint's pools weigh least."""
    first, last = runs[0], runs[-1]
    verdicts = {
        "no descriptor per connection": all(run[side]["descriptors"] <= 0 for run in runs for side in SIDES),
        f"at most {MEMORY_TARGET} B per idle connection on each side": all(
            last[side]["bytes_each"] <= MEMORY_TARGET for side in SIDES
        ),
    }
    if last is not first:
        few, many = (sum(run[side]["packets_each"] for side in SIDES) for run in (first, last))
        verdicts["packets grow linearly"] = many <= LINEAR * few
        verdicts["CPU time grows linearly"] = last["cpu_us_each"] <= LINEAR * first["cpu_us_each"]
    return verdicts


def show(runs, verdicts):
    table = Table("Connections", *(f"{run['count']:,}" for run in runs), box=box.SIMPLE_HEAD)
    table.add_row("Seconds to open and echo", *(f"{run['open_s']:.3f}" for run in runs))
    table.add_row("Seconds to close", *(f"{run['close_s']:.3f}" for run in runs))
    table.add_row("CPU µs each, both sides", *(f"{run['cpu_us_each']:,.0f}" for run in runs))
    for title, key, style in (
        ("Packets sent each", "packets_each", ".1f"),
        ("Resident bytes each", "bytes_each", ",.0f"),
        ("New descriptors in all", "descriptors", "d"),
        ("Idle, % of a core", "idle_cpu_percent", ".2f"),
    ):
        cells = (" / ".join(format(run[side][key], style) for side in SIDES) for run in runs)
        table.add_row(f"{title}, {' / '.join(SIDES)}", *cells)
    console = Console(highlight=False, width=110)
    console.print(table)
    for target, met in verdicts.items():
        console.print(f"{target}: {'[green]met[/]' if met else '[red]MISSED[/]'}")


def main():
    parser = argparse.ArgumentParser(prog="python -m benches.scale", description=__doc__)
    add = parser.add_argument
    add("counts", nargs="*", type=int, default=[100, 1000, 10_000], help="default: %(default)s")
    add("--idle", type=float, default=2, help="seconds at rest before memory is read (default: %(default)s)")
    add("--json", action="store_true", help="print the result as JSON")
    add("--check", action="store_true", help="exit with status 1 if a target is missed")
    options = parser.parse_args()
    if min(options.counts) < 1 or not options.idle > 0:
        parser.error("the counts and --idle must be above 0")

    runs = [measure(count, options.idle) for count in sorted(options.counts)]
    verdicts = judge(runs)
    if options.json:
        print(json.dumps({"runs": runs, "targets": verdicts}, indent=2))
    else:
        show(runs, verdicts)
    if options.check and not all(verdicts.values()):
        sys.exit("a target was missed")


if __name__ == "__main__":
    main()
