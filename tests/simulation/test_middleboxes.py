"""A connection outlives what NATs and stateful firewalls do."""

import pytest

import burstwire as bw
from burstwire.cm.messages import Feature
from tests.simulation.cluster import MILLISECOND, SECOND

OUTSIDE = 1000


def echo(near, far, client, server):
    server.send(b"there", timeout=0)
    client.send(b"back", timeout=0)
    far.wake()
    near.run_for(SECOND)
    assert (client.recv(timeout=0), server.recv(timeout=0)) == (b"there", b"back")


@pytest.mark.parametrize("secret", [None, b"secret"])
@pytest.mark.parametrize("delay", [50e-6, 0.15])
def test_idle_connections_follow_their_peer_together(two_nodes, secret, delay):
    near, far, pairs = two_nodes(5, secret=secret)
    near.cluster.network.configure(delay=delay)
    near.cluster.network.rebind(1, 2, OUTSIDE)
    near.run_for(30 * SECOND)
    assert far.runtime.stats()["peers_moved"] == 1
    for pair in pairs:
        echo(near, far, *pair)


def test_old_connections_follow_while_only_a_new_one_talks(two_nodes):
    near, far, [old] = two_nodes(1)
    near.cluster.network.rebind(1, 2, OUTSIDE)
    attempts = [near.dial(2) for _ in range(100)]
    near.run_for(50 * MILLISECOND)
    clients = [attempt.take() for attempt in attempts]
    for _ in range(150):
        clients[0].send(b"", timeout=0)
        near.run_for(100 * MILLISECOND)
    echo(near, far, *old)


def test_a_round_trip_that_a_stop_has_stretched_does_not_hold_up_the_move(two_nodes):
    near, far, [(client, server)] = two_nodes(1, peer_timeout=4)
    near.stopped_until = near.cluster.now + SECOND // 2
    server.send(b"the first sample", timeout=0)
    far.run_for(SECOND)
    assert server.stats()["round_trip_ns"] > 300 * MILLISECOND
    near.cluster.network.rebind(1, 2, OUTSIDE)
    client.send(b"moved", timeout=0)
    near.run_for(2 * SECOND)
    assert far.runtime.stats()["peers_moved"] == 1


def test_a_listener_that_holds_its_gil_in_the_handshake_confirms_to_the_new_address(two_nodes):
    near, far, _ = two_nodes(0)

    def hold_gil(_request):
        far.busy_until = near.cluster.now + 30 * SECOND

    listener = far.listen(hold_gil)
    attempt = near.dial(2)
    near.run_for(MILLISECOND)
    client = attempt.take()
    near.cluster.network.rebind(1, 2, OUTSIDE)
    client.send(b"early", timeout=0)
    near.run_for(35 * SECOND)
    server = listener.accept(timeout=0)
    assert server.recv(timeout=0) == b"early"
    echo(near, far, client, server)


def test_the_end_of_a_connection_goes_to_the_new_address(two_nodes):
    near, far, [(client, server)] = two_nodes(1)
    near.cluster.network.rebind(1, 2, OUTSIDE)
    near.run_for(3 * SECOND)
    server.abort()
    far.run_for(SECOND)
    with pytest.raises(bw.PeerLost, match="aborted"):
        client.recv(timeout=0)
    assert far.runtime.stats()["handshake_retries"] == 0


def test_a_peer_that_cannot_prove_its_address_fails_with_that_cause(two_nodes, monkeypatch):
    monkeypatch.setattr(Feature, "PATHS", 0)
    near, far, [(_, server)] = two_nodes(1)
    near.cluster.network.rebind(1, 2, OUTSIDE)
    server.send(b"x", timeout=0)
    far.run_for(11 * SECOND)
    with pytest.raises(bw.PeerLost, match=f"address has changed to 127.0.0.1:{OUTSIDE}"):
        server.flush(timeout=0)


def test_keepalives_come_every_15_seconds_and_the_timeout_still_holds(two_nodes):
    near, far, [(client, _server)] = two_nodes(1, peer_timeout=3600)
    for _ in range(10):
        before = [node.runtime.stats()["packets_sent"] for node in (near, far)]
        near.run_for(15 * SECOND)
        assert all(
            node.runtime.stats()["packets_sent"] > sent
            for node, sent in zip((near, far), before, strict=True)
        )
    far.stopped_until = near.cluster.now + 7200 * SECOND
    near.run_for(3580 * SECOND)
    with pytest.raises(bw.Timeout):
        client.recv(timeout=0)
    near.run_for(20 * SECOND)
    with pytest.raises(bw.PeerLost, match="silent for 3600 s"):
        client.recv(timeout=0)
