"""Compares wheels of burstwire, interleaved: `python benches/wheels.py FIRST.whl SECOND.whl`.

It measures where the bindings weigh most: 64-byte messages over shared memory, one call each. The rows for
one thread send and then receive, and count CPU time, so they hold on a busy machine too.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

MESSAGE = bytes(range(64))
COUNT = 20_000  # as many fit the window


def write(connection):
    send = connection.send
    for _ in range(COUNT):
        send(MESSAGE)


def rate(clock, start_writing, connection, call):
    buffer, recv, recv_into = bytearray(len(MESSAGE)), connection.recv, connection.recv_into
    started = clock()
    start_writing()
    if call == "recv":
        for _ in range(COUNT):
            buffer = recv()
    else:
        for _ in range(COUNT):
            recv_into(buffer)
    elapsed = clock() - started
    assert buffer == MESSAGE
    return COUNT / elapsed / 1e6


def writer(address):
    import burstwire as bw

    with bw.connect(address, transport="shm") as connection:
        for _ in connection:
            write(connection)


def reader():
    """Answers each line of standard input with one round of results."""
    import burstwire as bw

    assert bw.__file__.startswith(os.environ["PYTHONPATH"])
    with (
        bw.listen("127.0.0.1:0") as listener,
        bw.connect(listener.address, transport="shm") as client,
        listener.accept() as near,
        subprocess.Popen([sys.executable, "-S", __file__, "--writer", listener.address]),
        listener.accept(timeout=60) as far,
    ):
        ways = {
            "one thread": (time.thread_time, lambda: write(client), near),
            "two processes": (time.perf_counter, lambda: far.send(b"go"), far),
        }
        for _ in sys.stdin:
            rates = {
                f"{name}, {call}": rate(*way, call)
                for name, way in ways.items()
                for call in ("recv", "recv_into")
            }
            print(json.dumps(rates), flush=True)


def compare(wheels, rounds):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        runs = {}
        for index, wheel in enumerate(wheels):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(f"{folder}/{index}")
            argv, env = [sys.executable, "-S", __file__, "--reader"], {"PYTHONPATH": f"{folder}/{index}"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            runs[stack.enter_context(subprocess.Popen(argv, env=os.environ | env, **pipes))] = []
        for _ in range(rounds):
            for process, results in runs.items():
                print(file=process.stdin, flush=True)
                results.append(json.loads(process.stdout.readline()))
    for wheel, results in zip(wheels, runs.values(), strict=True):
        print(wheel.name)
        for row in results[0]:
            low, median, high = statistics.quantiles(result[row] for result in results)
            print(f"  {row:<26}{median:6.2f} M messages/s (quartiles {low:.2f} and {high:.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="*", type=Path)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--reader", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--writer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.reader:
        reader()
    elif args.writer:
        writer(args.writer)
    elif args.wheels:
        compare(args.wheels, args.rounds)
    else:
        parser.error("name the wheels to compare")
