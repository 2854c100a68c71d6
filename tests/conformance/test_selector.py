"""Waiting on many connections and listeners."""

import time

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support import traffic
from tests.support.traffic import KiB, MiB, fingerprint, payload


@pytest.fixture
def selector(world):
    return world.near.selector()


def test_nothing_ready_gives_an_empty_list(world, selector, pair):
    assert selector.select(timeout=0) == []
    selector.register(pair[0])
    started = time.monotonic()
    assert selector.select(timeout=world.moment) == []
    assert time.monotonic() - started >= world.moment


def test_a_connection_is_ready_until_it_is_drained(selector, pair):
    near, far = pair
    far.send_many([b"one", b""])
    far.flush()
    selector.register(near)
    for message in (b"one", b""):
        assert selector.select(timeout=0) == selector.select() == [near]
        assert near.recv(timeout=0) == message
    assert selector.select(timeout=0) == []


def test_every_message_wakes_a_sleeping_select(world, selector, pair):
    near, far = pair
    selector.register(near)
    echoing = world.far.start(traffic.echo, far)
    for number in range(world.scaled(300)):
        near.send(b"%d" % number)
        assert selector.select() == [near]
        assert near.recv(timeout=0) == b"%d" % number
    near.shutdown()
    echoing.result()


def test_a_message_larger_than_the_window_becomes_ready(world, selector):
    near, far = world.pair(window=64 * KiB)
    selector.register(near)
    writing = world.far.start(traffic.send_sizes, far, [MiB])
    assert selector.select() == [near]
    assert fingerprint(near.recv()) == fingerprint(payload(MiB))
    writing.result()


@pytest.mark.parametrize(
    ("ending", "error"), [("shutdown", bw.Closed), ("close", bw.Closed), ("abort", bw.PeerLost)]
)
def test_the_end_of_a_stream_is_ready(selector, pair, ending, error):
    near, far = pair
    selector.register(near)
    getattr(far, ending)()
    for _ in range(2):
        assert selector.select() == [near]
        with pytest.raises(error):
            near.recv(timeout=0)


def test_a_listener_is_ready_while_a_connection_waits(world, selector):
    listener = world.near.listen()
    selector.register(listener)
    assert selector.select(timeout=0) == []
    for _ in range(2):
        world.far.connect(listener.address)
    for _ in range(2):
        assert selector.select() == [listener]
        world.near.own(listener.accept(timeout=0))
    assert selector.select(timeout=0) == []


def test_only_the_ready_ones_are_returned(world, selector):
    listener = world.near.listen()
    ends = [(world.far.connect(listener.address), world.near.accept(listener)) for _ in range(20)]
    ends += [world.pair()[::-1] for _ in range(2)]
    for _, near in ends:
        selector.register(near)
    chosen = [ends[3], ends[17], ends[21]]
    for far, _ in chosen:
        far.send(b"x")
        far.flush()
    assert sorted(map(id, selector.select())) == sorted(id(near) for _, near in chosen)


def test_select_sleeps_on_several_endpoints(world, selector):
    pairs = [world.pair() for _ in range(3)]
    for near, _ in pairs:
        selector.register(near)
    for near, far in pairs:
        waiting = world.near.start(selector.select)
        assert not waiting.done(world.moment / 2)
        far.send(b"x")
        assert waiting.result() == [near]
        near.recv()


def test_unregister_and_register_again(selector, pair):
    near, far = pair
    selector.register(near)
    far.send(b"x")
    assert selector.select() == [near]
    selector.unregister(near)
    assert selector.select(timeout=0) == []
    selector.register(near)
    assert selector.select(timeout=0) == [near]


def test_registering_from_another_thread_wakes_select(world, selector, pair):
    near, far = pair
    far.send(b"x")
    waiting = world.near.start(selector.select)
    world.pause()
    selector.register(near)
    assert waiting.result() == [near]


def test_only_connections_and_listeners_can_be_registered(selector):
    with pytest.raises(TypeError):
        selector.register(0)


def test_closing_releases_select_and_leaves_connections_open(world, selector, pair):
    with selector:
        selector.register(pair[0])
        waiting = world.near.start(selector.select)
        world.pause()
    with pytest.raises(InvalidState):
        waiting.result()
    with pytest.raises(InvalidState):
        selector.select(timeout=0)
    traffic.exchange(*pair)
