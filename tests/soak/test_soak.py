"""Five processes on two hosts, of which two are killed again and again. `SOAK_SECONDS` sets the duration."""

import itertools
import os
import random
import statistics
import time

import pytest

from tests.soak.node import PATHS, Node
from tests.soak.styles import PATIENCE, STYLES
from tests.support.peer import Process, wait_until
from tests.support.traffic import MiB

SECONDS = float(os.environ.get("SOAK_SECONDS", 20 * 60))
LOSS = 0.02
#: The mean time from one kill to the next.
KILL_EVERY = 4.0
#: How far the median of a quarter of the samples may move without a leak.
NOISE = {"memory": 8 * MiB, "blocks": 2000, "descriptors": 1, "mappings": 4}

# Left to itself, malloc keeps ever larger freed buffers, which would hide a leak in its noise.
ENVIRONMENT = {"BURSTWIRE_SECRET": "soak", "MALLOC_MMAP_THRESHOLD_": "131072"}


class Member:
    """A `Node` in a process of its own, always at the same address."""

    def __init__(self, host, port, mortal):
        self.host, self.address, self.mortal = host, f"{host.ipv4}:{port}", mortal
        self.process, self.lives = None, 0

    def start(self):
        self.close()
        self.lives += 1
        self.process = Process(self.host.command(), env=ENVIRONMENT, patience=2 * PATIENCE)
        self.node = self.process.run(Node, self.address, f"{self.address} {self.lives}", self.mortal)

    def talk(self, other, lasting):
        for path in PATHS:
            if (path == "shm") == (other.host is self.host):
                self.node.talk(other.address, path, lasting=lasting, mortal=other.mortal)

    def close(self):
        if self.process:
            self.process.close()
            self.process = None


@pytest.fixture
def members(veth):
    """The hub, then a survivor and a victim on each host."""
    a, b = veth(offloads=False)
    for host in (a, b):
        host.drop_randomly(LOSS)
    places = [(a, False), (a, False), (b, False), (a, True), (b, True)]
    members = [Member(host, port, mortal) for port, (host, mortal) in enumerate(places, start=7000)]
    yield members
    for member in members:
        member.close()


def form_group(ranks, port):
    """Only the last rank may be mortal."""
    address, victim = f"{ranks[0].host.ipv4}:{port}", len(ranks) - 1 if ranks[-1].mortal else None
    joins = [
        it.process.start(it.node.join, address, rank, len(ranks), victim) for rank, it in enumerate(ranks)
    ]
    for join in joins:
        join.result()


def soak(members, seconds, kill_every):
    """Returns the samples of each survivor. Taking one raises whatever has gone wrong in its process."""
    survivors, victims = members[:3], members[3:]
    hub, draw = survivors[0], random.Random(0)
    for member in members:
        member.start()
    at_rest = {member: member.node.sample() for member in survivors}
    for other in members[1:]:
        hub.talk(other, lasting=True)
        other.talk(hub, lasting=other.mortal)
    for other in survivors[1:]:
        hub.talk(other, lasting=False)
    ports = itertools.count(8000)
    form_group(survivors, next(ports))
    wait_until(lambda: all(f"connections to {it.address}" in hub.node.sample()["counts"] for it in victims))

    samples, started = {member: [] for member in survivors}, time.monotonic()
    for victim in itertools.cycle(victims):
        form_group([*survivors, victim], next(ports))
        time.sleep(draw.uniform(0.5, 1.5) * kill_every)
        for member in survivors:
            wait_until(lambda node=member.node: node.count_endpoints() == 2, PATIENCE)
            samples[member].append(member.node.sample() | {"blocks": member.node.count_blocks()})
        victim.node.sample()
        victim.close()
        # The port stays dead for long enough to be noticed, or is taken over before anybody has asked.
        time.sleep(draw.choice([0, kill_every / 4]))
        victim.start()
        victim.talk(hub, lasting=True)
        if time.monotonic() > started + seconds and victim is victims[-1]:
            break

    for member in members:
        member.node.stop_talking()
    for victim in victims:
        victim.node.sample()
        victim.close()
    for member, before in at_rest.items():
        wait_until(lambda node=member.node: node.sample()["stats"]["connections"] == 0, PATIENCE)
        after = member.node.sample()
        share = (after["cpu"] - before["cpu"]) / (time.monotonic() - started)
        print(f"{member.address}: {after['counts']}, {share:.1%} of a core")
        # A closed group's endpoint goes a little later.
        for name in ("descriptors", "mappings"):
            wait_until(lambda node=member.node, name=name, held=before[name]: node.sample()[name] == held)

    last = hub.node.sample()
    print(f"{sum(victim.lives for victim in victims)} kills, {hub.host.counters()}, {last['stats']}")
    assert last["stats"]["resends"] > 0
    counts = last["counts"]
    for path in PATHS:
        assert counts[f"{path} messages"] > 0
        assert counts[f"{path} PeerLost"] > 0
    for style in STYLES:
        assert counts[f"{style.__name__} messages"] > 0
    assert counts["shrinks"] == sum(victim.lives - 1 for victim in victims)
    return samples


def test_survivors_lose_nothing_while_peers_are_killed(members):
    soak(members, seconds=4, kill_every=1)


@pytest.mark.soak
@pytest.mark.timeout(SECONDS + 300)
def test_memory_and_descriptors_stay_flat(members):
    growth = []
    for member, samples in soak(members, SECONDS, KILL_EVERY).items():
        # The two victims take turns, and a survivor holds more with the one on its own host.
        samples = samples[::2]
        size = len(samples) // 4
        assert size > 0, "SOAK_SECONDS is too short to show a trend"
        quarters = [samples[start : start + size] for start in range(0, 4 * size, size)]
        for name, noise in NOISE.items():
            medians = [statistics.median(sample[name] for sample in quarter) for quarter in quarters]
            print(f"{member.address}: {name} by quarter {medians}")
            # Pools and rings fill during the first quarter.
            if medians[3] > medians[1] + noise:
                growth.append((member.address, name, medians))
    assert not growth
