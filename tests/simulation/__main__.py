"""Runs seeds: `python -m tests.simulation 17` replays one with its trace, and `0 1000` runs a range."""

import argparse
import logging
import sys
import time
from collections import Counter

from tests.simulation.world import World


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?", help="one past the last seed")
    parser.add_argument("--max-failures", type=int, default=20, metavar="N")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    if args.end is None:
        world = World(args.first, echo=True)
        world.run()
        print("digest", world.digest())
        return 0

    totals, started = Counter(), time.process_time()
    for seed in range(args.first, args.end):
        world = World(seed)
        try:
            world.run()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in Rust is no `Exception`.
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            totals["failures"] += 1
        totals.update(seeds=1, steps=world.cluster.steps, packets=world.network.stats()["sent"])
        totals.update(connects=len(world.calls), messages=sum(line[2] == "received" for line in world.trace))
        done = seed + 1 == args.end or totals["failures"] >= args.max_failures
        if done or totals["seeds"] % 5000 == 0:
            cost = (time.process_time() - started) / totals["seeds"]
            names = ("seeds", "failures", "connects", "messages", "packets", "steps")
            counts = ", ".join(f"{totals[name]} {name}" for name in names)
            print(f"{counts}; {cost * 1000:.1f} ms of CPU a seed", flush=True)
        if done:
            break
    return 1 if totals["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
