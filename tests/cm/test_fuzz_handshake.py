"""Arbitrary and damaged handshake messages, into the parser and into whole connection managers."""

import contextlib
import errno
import random
from collections import Counter

from hypothesis import strategies as st

import burstwire as bw
from burstwire import _core, address
from burstwire._node.runtime import Options, Runtime
from burstwire.cm import messages
from burstwire.cm.messages import Field, Kind, Malformed, Message, Terms
from burstwire.cm.table import State
from tests.support.fuzzing import fuzz, mutate, mutations
from tests.support.traffic import payload

MAX_HANDSHAKES, MAX_CONNECTIONS = 3, 6
LIMITS = {"max_handshakes": MAX_HANDSHAKES, "max_connections": MAX_CONNECTIONS, "retries": 3, "qp_size": 16}
#: Longer than any retries, the time-wait and `peer_timeout` together.
AFTERMATH = 30


def unsigned(bits):
    return st.sampled_from([0, 1, 255, 256, 4095, 4096, 2**bits - 1]) | st.integers(0, 2**bits - 1)


terms = st.builds(Terms, *map(unsigned, (64, 32, 64, 64, 32, 16))).map(Terms.pack)
words = st.sampled_from([b"sim", b"shm", b"udp,sim", b"sim: \x1b[2J\xff", b"x" * 513, b"\xff" * 1500])
fields = st.one_of(
    st.tuples(st.just(Field.TERMS), terms),
    st.tuples(st.sampled_from(Field) | st.integers(0, 255), words | st.binary(max_size=40)),
)
kinds = st.sampled_from(Kind)
versions = st.just(messages.VERSIONS) | st.tuples(st.integers(0, 3), st.integers(0, 3))
any_message = st.builds(
    Message, kinds, unsigned(64), unsigned(64), st.lists(fields, max_size=5).map(dict), versions
)


def test_the_parser_refuses_bytes_or_reads_their_only_meaning():
    def check(data):
        try:
            message = messages.parse(data)
        except Malformed:
            return
        assert message.pack() == data
        assert messages.parse_header(data) == message._replace(fields={})
        assert all(message.text(tag).replace("\n", "").isprintable() for tag in message.fields)
        with contextlib.suppress(Malformed):
            found = message.terms()
            assert found.window >= messages.LEAST_WINDOW
            assert found.mtu >= messages.LEAST_MTU

    fuzz(check, st.binary(max_size=60) | st.builds(mutate, any_message.map(Message.pack), mutations), 300)


class Outcome:
    closed, lock = False, contextlib.nullcontext()

    def __init__(self):
        self.results = []
        self.established = self.failed = self.results.append


class World:
    """Three endpoints in virtual time. The test overhears the first two, and may speak for either."""

    def __init__(self, secret):
        self.network = _core.SimNetwork(0, virtual_time=True)
        self.secret, self.requests, self.outcomes, self.overheard = secret, [], [], []
        #: What the network has brought, and the managers have yet to see.
        self.pending = []
        self.runtimes = [
            Runtime(
                address.parse(f"127.0.0.1:{port}"),
                Options(secret, False, self.network, bw.params.Registry(**LIMITS)),
                random.Random(port).randbytes,
            )
            for port in (1, 2, 3)
        ]
        self.listeners = [bw.Listener(it, 0, self.requests.append, lambda: None) for it in self.runtimes]
        self.bystander = self.connect(2, 0)
        self.overheard.clear()

    @property
    def now(self):
        return self.network.now_ns / 1e9

    def dial(self, source, target):
        self.outcomes.append(outcome := Outcome())
        route, name = self.runtimes[target].route, b"%d" % len(self.outcomes)
        self.runtimes[source].manager.connect("peer", [route], 0, name, outcome, self.now)
        return outcome

    def connect(self, source, target):
        outcome = self.dial(source, target)
        self.run(0.1)
        (dialled,) = outcome.results
        assert isinstance(dialled, bw.Connection), dialled
        return dialled, self.listeners[target].accept(timeout=0)

    def poll(self):
        """Returns when the endpoints next need it, in nanoseconds."""
        timers = [it.manager.run_timers(self.now) for it in self.runtimes]
        due = [it.core.drive() for it in self.runtimes]
        for index, runtime in enumerate(self.runtimes):
            for event in runtime.core.next_events(0):
                self.pending.append((index, event))
                if event[0] == "control" and index < 2 and event[1] != self.runtimes[2].route:
                    self.overheard.append((index, event[2]))
        due += [self.network.next_arrival_ns(port) for port in (1, 2, 3)]
        return min(due + [int(timer * 1e9) + 1 for timer in timers if timer])

    def handle(self, index, event):
        manager = self.runtimes[index].manager
        manager.handle(event, self.now)
        assert manager.handshakes <= MAX_HANDSHAKES
        assert manager.connections + manager.handshakes <= MAX_CONNECTIONS

    def step(self):
        """Lets every message make one hop."""
        arrived, self.pending = self.pending, []
        for index, event in arrived:
            self.handle(index, event)
        return self.poll()

    def run(self, seconds):
        end = self.network.now_ns + int(seconds * 1e9)
        for _ in range(20_000):
            due = self.step()
            if not self.pending and due > self.network.now_ns:
                if self.network.now_ns == end:
                    return
                self.network.advance_to(min(due, end))
        raise AssertionError("the endpoints never come to rest")

    def hop(self, count):
        for _ in range(count):
            self.step()

    def lose(self):
        self.pending = [(index, event) for index, event in self.pending if event[0] != "control"]

    def inject(self, index, data, how="control"):
        route = self.runtimes[1 - index].route
        event = ("control", route, data) if how == "control" else ("undelivered", route, how, data)
        self.handle(index, event)

    def forge(self, age, reflect, change, edits, how):
        """Changes an overheard message, and lets it overtake the real one."""
        if self.overheard:
            index, data = self.overheard[-1 - age % len(self.overheard)]
            message, (kind, swap, added, removed) = messages.parse(data), change
            ids = (message.from_id, message.to_id) if swap else (message.to_id, message.from_id)
            kept = {tag: value for tag, value in message.fields.items() if tag not in removed}
            forged = Message(kind or message.kind, *ids, kept | dict(added))
            self.inject(index ^ reflect, mutate(forged.pack(), edits), how)

    def abort_connections(self, side):
        for outcome in self.outcomes[1:]:
            if side and outcome.results and isinstance(outcome.results[0], bw.Connection):
                outcome.results[0].abort()
        for listener in self.listeners:
            with contextlib.suppress(bw.Timeout):
                while True:
                    listener.accept(timeout=0).abort()

    def check_works(self, pair):
        for sender, receiver in (pair, pair[::-1]):
            sender.send(payload(3000), timeout=0)
            self.run(0.1)
            assert receiver.recv(timeout=0) == payload(3000)

    def check_aftermath(self):
        self.run(2)
        assert [len(outcome.results) for outcome in self.outcomes] == [1] * len(self.outcomes)
        assert all(isinstance(it.results[0], bw.Connection | bw.Error) for it in self.outcomes)
        if self.secret:
            # Each request that reached the program is one that a real client made, and none came twice.
            names = [request.private_data for request in self.requests]
            assert len(set(names)) == len(names)
            assert set(names) <= {b"%d" % number for number in range(1, len(self.outcomes) + 1)}
        self.abort_connections(True)
        self.run(AFTERMATH)
        for runtime, kept in zip(self.runtimes, (1, 0, 1), strict=True):
            population = +Counter(runtime.manager.population)
            assert population == ({State.ESTABLISHED: kept} if kept else {})
            assert runtime.manager.connections == runtime.stats()["connections"] == kept
        self.check_works(self.bystander)
        self.check_works(self.connect(1, 0))

    def close(self):
        for runtime in self.runtimes:
            runtime.abort()


sides = st.integers(0, 1)
changes = st.tuples(
    st.none() | kinds,
    st.booleans(),
    st.lists(fields, max_size=2),
    st.sets(st.sampled_from(Field), max_size=1),
)
ways = st.sampled_from(["control"] * 4 + [errno.ECONNREFUSED, errno.EMSGSIZE])
forgeries = st.tuples(st.just(World.forge), st.integers(0, 3), sides, changes, st.just([]) | mutations, ways)
others = st.one_of(
    st.tuples(st.just(World.inject), sides, any_message.map(Message.pack) | st.binary(max_size=40), ways),
    st.tuples(st.just(World.run), st.sampled_from([0.001, 0.03, 1, 7])),
    st.tuples(st.just(World.lose)),
    st.tuples(st.just(World.abort_connections), st.booleans()),
    st.tuples(st.just(World.hop), st.just(1)),
)
#: A real handshake, taken to some point, and what then happens to it.
episodes = st.tuples(sides, st.integers(1, 6), st.lists(forgeries, max_size=3), st.lists(others, max_size=3))


def test_managers_outlast_any_messages_and_keep_nothing_of_them():
    def check(case):
        secret, script = case
        with contextlib.closing(World(secret)) as world:
            for side, hops, *actions in script:
                world.dial(side, 1 - side)
                world.hop(hops)
                for action, *args in (action for group in actions for action in group):
                    action(world, *args)
            world.check_aftermath()

    fuzz(
        check, st.tuples(st.sampled_from([None, b"secret"]), st.lists(episodes, min_size=1, max_size=8)), 100
    )
