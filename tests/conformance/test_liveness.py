"""Promise 6: which peers count as dead."""

import time

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import KiB, MiB, exchange
from tests.support.world import REAL


@pytest.mark.transports(*REAL)
def test_a_killed_peer_ends_every_wait_but_what_arrived_stays(world):
    victim, options = world.spawn(), {"peer_timeout": world.peer_timeout, "window": 64 * KiB}
    (reader, _), (writer, _), (late, far) = (world.pair(server=victim, **options) for _ in range(3))
    far.send(b"last words")
    far.flush()
    waits = {
        reader.peer: world.near.start(reader.recv),
        writer.peer: world.near.start(traffic.send_sizes, writer, [MiB] * 3),
    }
    selector = world.near.selector()
    selector.register(reader)
    world.pause()
    victim.process.kill()
    for peer, wait in waits.items():
        with pytest.raises(bw.PeerLost) as caught:
            wait.result(4 * world.peer_timeout)
        assert peer in str(caught.value)
    assert selector.select(timeout=0) == [reader]
    assert late.recv() == b"last words"
    with pytest.raises(bw.PeerLost):
        late.recv()


@pytest.mark.transports(*REAL)
def test_a_peer_stopped_for_too_long_is_lost(world):
    near, far = world.pair(peer_timeout=world.peer_timeout)
    exchange(near, far)
    world.far.process.stop()
    with pytest.raises(bw.PeerLost) as caught:
        near.recv(timeout=4 * world.peer_timeout)
    assert near.peer in str(caught.value)
    world.far.process.resume()
    with pytest.raises(bw.PeerLost):
        far.recv()


@pytest.mark.transports(*REAL)
def test_a_peer_stopped_briefly_is_alive(world, pair):
    near, far = pair
    world.far.process.stop()
    traffic.send_numbered(near, 100)
    with pytest.raises(bw.Timeout):
        near.recv(timeout=5 * world.moment)
    world.far.process.resume()
    world.far.run(traffic.expect_numbered, far, 100)
    exchange(near, far)


def test_a_peer_that_holds_the_gil_is_alive(world):
    idle = world.pair(peer_timeout=world.peer_timeout)
    near, far = world.pair(peer_timeout=world.peer_timeout, window=64 * KiB)
    writing = world.near.start(traffic.send_sizes, near, [MiB] * 2)
    world.far.run(traffic.hold_gil, 3 * world.peer_timeout)
    world.far.run(traffic.expect_sizes, far, [MiB] * 2)
    writing.result()
    exchange(*idle)


@pytest.mark.transports(*REAL)
def test_connect_outlasts_a_listener_that_holds_the_gil(world):
    listener = world.far.listen()
    address = listener.address
    holding = world.far.start(traffic.hold_gil, 1)
    world.pause()
    exchange(world.near.connect(address), world.far.accept(listener))
    holding.result()


@pytest.mark.transports(*REAL)
def test_the_end_with_the_longer_timeout_keeps_the_other_content(world):
    listener = world.far.listen(peer_timeout=100)
    near = world.near.connect(listener.address, peer_timeout=world.peer_timeout)
    far = world.far.accept(listener)
    with pytest.raises(bw.Timeout):
        near.recv(timeout=2 * world.peer_timeout)
    exchange(near, far)


@pytest.mark.transports(*REAL)
def test_silence_counts_only_while_we_run(world):
    other = world.spawn()
    one, two = world.pair(client=other, peer_timeout=world.peer_timeout)
    waiting = other.start(one.recv)
    world.far.process.stop()
    other.process.stop()
    time.sleep(2 * world.peer_timeout)
    other.process.resume()
    world.pause()
    world.far.process.resume()
    two.send(b"awake")
    assert waiting.result() == b"awake"
    exchange(one, two)


@pytest.mark.transports(*REAL)
def test_a_frozen_peer_does_not_hold_up_another(world):
    endpoint = world.near.endpoint(peer_timeout=10 * world.patience)
    frozen, healthy = world.far.listen(peer_timeout=10 * world.patience), world.near.listen()
    stuck = [world.near.own(endpoint.connect(frozen.address)) for _ in range(4)]
    client, server = world.near.own(endpoint.connect(healthy.address)), world.near.accept(healthy)
    world.far.process.stop()
    for conn in stuck:
        traffic.fill(conn, 100 * KiB, world.moment)
    echoing = world.near.start(traffic.echo, server)
    traffic.round_trips(client, world.scaled(200))
    traffic.round_trips(client, world.scaled(8), MiB)
    client.shutdown()
    assert echoing.result() == world.scaled(200) + world.scaled(8)
