"""The client chooses the transport, among any that fit the interface, and the listener obeys."""

import contextlib

import pytest

import burstwire as bw
from burstwire import _core
from burstwire.cm.choice import Choice
from burstwire.cm.transport import Carrier
from tests.simulation.cluster import SECOND, Cluster, Node
from tests.support import wire_v1 as wire

PATIENCE = 20


@pytest.fixture
def endpoint():
    with bw.Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def client(endpoint):
    client = wire.Client(endpoint.address)
    with client.socket:
        yield client


@pytest.mark.parametrize("name", [b"shm", b"warp", b"udp,shm", b"\xff"])
def test_an_rtu_that_names_what_was_not_offered_opens_nothing(endpoint, client, name):
    listener = endpoint.listen()
    client.ask()
    client.say(wire.RTU, {wire.PATHS: name})
    client.sync()
    assert (endpoint.stats()["bad_handshakes"], endpoint.stats()["handshakes"]) == (1, 1)
    client.say(wire.RTU, {wire.PATHS: b"udp"})
    with listener.accept(timeout=PATIENCE) as connection:
        assert connection.transport == "udp"
        connection.abort()


def test_an_rtu_that_names_nothing_counts_as_data_does(endpoint, client):
    listener = endpoint.listen()
    client.ask()
    client.say(wire.RTU)
    with listener.accept(timeout=PATIENCE) as connection:
        assert connection.transport == "udp"
        connection.abort()


class DeadEnd(Carrier):
    """A transport that the manager has never heard of. Its probes go to a port where no listener is."""

    medium = silence_hint = "a dead end"

    def __init__(self, name, port):
        self.name, self._route = name, _core.Route.ip("127.0.0.1", port, 0)
        self.held, self.probes = set(), 0

    def carries(self, route):
        return route == self._route

    def mtu(self, route):
        return 1024

    def mtu_ladder(self, session):
        return (1024,)

    def answer(self, session, request):
        self.held.add(session.id)

    def join(self, session, reply, now):
        self.held.add(session.id)

    def prove(self, session):
        self.probes += 1
        return self._route, {}

    def discard(self, session):
        self.held.discard(session.id)


def add_dead_ends(node, fallback):
    local, added = node.runtime.local, {"first": DeadEnd("first", 8), "second": DeadEnd("second", 9)}
    local.transports, local.carriers = added | local.transports, added | local.carriers
    local.offered = Choice((*added, *fallback))
    return list(added.values())


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster(0, delay=0.001)) as cluster:
        for port in 8, 9:
            Node(cluster, port)
        yield cluster


def test_each_transport_is_probed_in_turn_and_then_discarded(cluster):
    client, server = Node(cluster, 1), Node(cluster, 2)
    ours, theirs = add_dead_ends(client, ["sim"]), add_dead_ends(server, ["sim"])
    listener, attempt = server.listen(), client.dial(2)
    cluster.run_for(SECOND // 10)
    assert [len(each.held) for each in ours + theirs] == [1, 1, 1, 1]
    cluster.run_for(10 * SECOND)
    dialled, accepted = attempt.take(), listener.accept(timeout=0)
    assert dialled.transport == accepted.transport == "sim"
    assert dialled.stats()["passed_over"] == {
        "first": "127.0.0.1:8 answered no probe over a dead end",
        "second": "127.0.0.1:9 answered no probe over a dead end",
    }
    assert list(accepted.stats()["passed_over"]) == ["first", "second"]
    assert ours[0].probes == ours[1].probes > 1
    assert not any(each.held for each in ours + theirs)


def test_with_no_transport_left_both_ends_let_go(cluster):
    client, server = Node(cluster, 1, retries=8), Node(cluster, 2)
    added = add_dead_ends(client, []) + add_dead_ends(server, [])
    server.listen()
    attempt = client.dial(2)
    cluster.run_for(15 * SECOND)
    with pytest.raises(bw.Unreachable, match=r"no transport works \(first: .*; second: .*no probe"):
        attempt.take()
    assert not any(each.held for each in added)
    assert client.runtime.stats()["handshakes"] == server.runtime.stats()["handshakes"] == 0
