"""Faults that seeds have found, each cut down to a scenario that does not depend on the generator."""

import contextlib

import pytest

import burstwire as bw
from tests.simulation.cluster import MILLISECOND, SECOND, Cluster, Node


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster(0, delay=50e-6)) as cluster:
        yield cluster


def connect(client, listener, port):
    attempt = client.dial(port)
    client.cluster.run_for(MILLISECOND)
    return attempt.take(), listener.accept(timeout=0)


def test_a_refusal_that_is_lost_for_long_does_not_raise_the_request_again(cluster):
    requests = []

    def refuse(request):
        requests.append(request)
        cluster.network.set_cut(2, 1, len(requests) == 1)
        raise bw.Rejected

    Node(cluster, 2).listen(refuse)
    attempt = Node(cluster, 1).dial(2)
    cluster.run_for(12 * SECOND)
    cluster.network.set_cut(2, 1, False)
    cluster.run_for(5 * SECOND)
    assert isinstance(attempt.result, bw.Rejected)
    assert len(requests) == 1


def test_a_listener_that_has_given_up_tells_a_client_that_still_asks(cluster):
    requests = []

    def cut_the_way_back(request):
        requests.append(request)
        cluster.network.set_cut(2, 1, True)

    Node(cluster, 2, retries=2).listen(cut_the_way_back)
    attempt = Node(cluster, 1).dial(2)
    cluster.run_for(SECOND)
    cluster.network.set_cut(2, 1, False)
    cluster.run_for(2 * SECOND)
    assert isinstance(attempt.result, bw.Unreachable)
    assert "gave up" in str(attempt.result)
    assert len(requests) == 1


def test_a_stopped_peer_does_not_put_off_later_resends(cluster):
    near, far = Node(cluster, 1), Node(cluster, 2)
    client, server = connect(near, far.listen(), 2)
    far.stopped_until = cluster.now + 8 * SECOND
    client.send(b"first", timeout=0)
    near.wake()
    cluster.run_for(MILLISECOND)
    # The probes are lost, so only the packet that waited out the stop is acknowledged.
    cluster.network.set_cut(1, 2, True)
    cluster.run_for(8 * SECOND)
    client.send(b"second", timeout=0)
    near.wake()
    cluster.run_for(MILLISECOND)
    cluster.network.set_cut(1, 2, False)
    cluster.run_for(2 * SECOND)
    assert server.recv_many(2, timeout=0) == [b"first", b"second"]


def test_all_connections_that_a_live_peer_gave_up_fail_within_peer_timeout(cluster):
    near, far = Node(cluster, 1), Node(cluster, 2)
    listener = far.listen()
    pairs = [connect(near, listener, 2) for _ in range(200)]
    near.stopped_until = cluster.now + 11 * SECOND
    cluster.network.set_cut(2, 1, True)
    cluster.run_for(11 * SECOND)
    cluster.network.set_cut(2, 1, False)
    # Its traffic keeps the peer from ever looking silent.
    client, server = connect(near, listener, 2)
    for _ in range(100):
        server.send(b"alive", timeout=0)
        far.wake()
        cluster.run_for(100 * MILLISECOND)
        assert client.recv(timeout=0) == b"alive"
    for stale, _ in pairs:
        with pytest.raises(bw.PeerLost):
            stale.recv(timeout=0)
