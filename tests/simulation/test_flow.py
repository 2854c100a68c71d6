"""The connections between two endpoints are one flow."""

import pytest

import burstwire as bw
from tests.simulation.cluster import MILLISECOND, SECOND
from tests.support.traffic import MiB


def test_a_peer_that_falls_behind_is_probed_once_for_all_connections(two_nodes):
    near, far, pairs = two_nodes(1000)
    before = near.runtime.stats()
    far.stopped_until = near.cluster.now + SECOND
    for client, _ in pairs:
        client.send(bytes(100), timeout=0)
    near.run_for(SECOND - MILLISECOND)
    assert near.runtime.stats()["packets_sent"] - before["packets_sent"] < 200
    near.run_for(100 * MILLISECOND)
    for _, server in pairs:
        server.send(server.recv(timeout=0), timeout=0)
    far.run_for(100 * MILLISECOND)
    assert all(client.recv(timeout=0) == bytes(100) for client, _ in pairs)
    assert near.runtime.stats()["packets_sent"] - before["packets_sent"] < 3 * len(pairs)


def test_an_idle_connection_knows_the_round_trip_that_another_has_measured(two_nodes):
    near, _, [(used, _), (idle, _)] = two_nodes(2, delay=0.005)
    used.send(b"x", timeout=0)
    near.run_for(20 * MILLISECOND)
    assert idle.stats()["round_trip_ns"] == 10 * MILLISECOND


def test_a_small_message_passes_the_bulk_of_other_connections(two_nodes):
    near, _, [(client, server), *bulk] = two_nodes(9, delay=0.005)
    for sender, _ in bulk:
        sender.send(bytes(MiB), timeout=0)
    near.run_for(MILLISECOND)
    client.send(b"urgent", timeout=0)
    near.run_for(5 * MILLISECOND)
    assert server.recv(timeout=0) == b"urgent"


def test_a_later_connection_gets_its_turns_beside_bulk(two_nodes):
    near, _, [(first, _), (second, server)] = two_nodes(2, delay=0.005)
    first.send(bytes(3 * MiB), timeout=0)
    near.run_for(MILLISECOND)
    second.send(bytes(100_000), timeout=0)
    near.run_for(50 * MILLISECOND)
    assert len(server.recv(timeout=0)) == 100_000
    assert first.stats()["unconfirmed_bytes"]


def test_an_abort_gives_its_part_of_the_window_to_those_in_line(two_nodes):
    near, _, [(first, _), (second, server)] = two_nodes(2)
    near.cluster.network.set_cut(1, 2, True)
    for client in (first, second):
        client.send(bytes(MiB), timeout=0)
    near.run_for(MILLISECOND)
    near.cluster.network.set_cut(1, 2, False)
    first.abort()
    near.run_for(100 * MILLISECOND)
    assert len(server.recv(timeout=0)) == MiB


def test_all_in_line_fail_together_on_a_path_that_carries_only_pings(two_nodes):
    near, _, pairs = two_nodes(5)
    near.cluster.network.configure(mtu=100)
    for client, _ in pairs:
        client.send(bytes(MiB), timeout=0)
    near.run_for(11 * SECOND)
    for client, _ in pairs:
        with pytest.raises(bw.PeerLost, match="confirmed nothing"):
            client.flush(timeout=0)
