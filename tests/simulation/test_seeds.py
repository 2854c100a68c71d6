"""The quick set of seeds, and the checks that it is worth running."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benches import storm
from tests.simulation import plant
from tests.simulation.world import World
from tests.support.world import heavy

ROOT = Path(__file__).parents[2]

#: What a set of seeds must have reached: events in the trace, and counters of the library.
_EVENTS = (
    "received end_of_stream PeerLost BrokenPipe Rejected Unreachable withdraw send_cancelled_half_way "
    "isend_cancelled irecv_cancelled cancel_too_late watch "
    "crossed_closes killed exits stopped holds_gil cut detour rebind"
)
_COUNTERS = (
    "resends tail_probes duplicates bad_checksum mtu_lowered peers_moved "
    "handshake_retries handshakes_abandoned"
)


@pytest.mark.parametrize("seeds", [range(1500), heavy(range(1500, 20_000))], ids=["quick", "long"])
def test_every_promise_holds(seeds):
    seen = Counter()
    for seed in seeds:
        world = World(seed)
        try:
            world.run()
        except BaseException as error:
            error.add_note(f"replay it with: python -m tests.simulation {seed}")
            raise
        seen.update(line[2] for line in world.trace)
        seen.update(world.totals)
    assert [name for name in f"{_EVENTS} {_COUNTERS}".split() if seen[name] < 5] == []


def digests(seeds):
    worlds = [World(seed) for seed in seeds]
    for world in worlds:
        world.run()
    return [world.digest() for world in worlds]


def test_a_seed_replays_exactly_in_another_process():
    code = f"from {__name__} import digests; print(*reversed(digests(reversed(range(40)))))"
    environment = os.environ | {"PYTHONHASHSEED": "12345", "BURSTWIRE_WINDOW": "5000"}
    there = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    )
    here = digests(range(40))
    assert there.stdout.split() == here
    assert len(set(here)) == 40


@pytest.mark.parametrize("name", plant.BUGS)
def test_each_planted_bug_still_fits_the_source(name):
    bug = plant.BUGS[name]
    assert (ROOT / bug.path).read_text().count(bug.right) == 1


def test_packets_grow_with_the_connections_and_no_faster():
    small, large = (storm.measure(count, "all", "backoff+jitter", loss=0) for count in (10, 50))
    assert small["failed"] == large["failed"] == 0
    assert large["packets_each"] <= 1.1 * small["packets_each"]


def test_backoff_calms_a_storm():
    calm, wild = (storm.measure(1000, "one", variant, loss=0.05) for variant in ("backoff+jitter", "neither"))
    assert calm["failed"] == 0
    assert calm["packets_each"] < wild["packets_each"]
