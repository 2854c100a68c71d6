"""Promises 5 and 6 around a peer's death: nothing that is sent after it counts as delivered."""

import functools
import itertools
import select

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.traffic import KiB, exchange
from tests.support.world import REAL

WINDOW = 64 * KiB

SENDS = {
    "send": lambda conn: conn.send(b"late"),
    "empty": lambda conn: conn.send(b""),
    "long": lambda conn: conn.send(bytes(3 * WINDOW)),
    "parts": lambda conn: conn.send_parts([b"la", b"te"]),
    "many": lambda conn: conn.send_many([b"la", b"te"]),
    "isend": lambda conn: conn.isend(b"late"),
}


def begin_long_message(near, far):
    far.isend(bytes(40 * WINDOW))
    assert near.next_size() == 40 * WINDOW


#: What has happened on a connection when its far end dies.
HISTORIES = {
    "nothing": lambda near, far: None,
    "exchange": exchange,
    "unread": lambda near, far: (near.send(b"unread"), near.flush()),
    "shutdown": lambda near, far: far.shutdown(),
    "closed": lambda near, far: far.close(),
    "half_a_message": begin_long_message,
}


@pytest.mark.transports(*REAL)
@pytest.mark.parametrize("ending", ["flush", "close"])
def test_what_is_sent_to_a_dead_peer_is_never_confirmed(world, ending):
    victim, options = world.spawn(), {"window": WINDOW, "read_ahead": 0}
    listener, client = victim.endpoint(**options).listen(), world.near.endpoint(**options)
    cases = {}
    for history, send in itertools.product(HISTORIES, SENDS):
        cases[history, send] = near = world.near.own(client.connect(listener.address))
        HISTORIES[history](near, victim.accept(listener))
    victim.process.kill()
    confirmed = []
    for (history, send), near in cases.items():
        try:
            SENDS[send](near)
            getattr(near, ending)()
            confirmed.append((history, send))
        except (bw.PeerLost, bw.BrokenPipe):
            pass
    assert confirmed == []


@pytest.mark.transports(*REAL)
def test_flush_and_close_keep_failing_once_the_loss_is_known(world):
    victim = world.spawn()
    (near, _), (other, _) = (world.pair(server=victim, peer_timeout=world.peer_timeout) for _ in range(2))
    victim.process.kill()
    for conn in near, other:
        with pytest.raises(bw.PeerLost):
            conn.recv()
        with pytest.raises(bw.PeerLost):
            conn.send(bytes(1000))
    for call in near.flush, near.flush, near.close:
        with pytest.raises(bw.PeerLost) as caught:
            call()
        assert caught.value.unconfirmed == 0
    # The send has said that it failed, so a handler's `close` has nothing to add.
    other.close()


@pytest.mark.transports(*REAL)
def test_what_the_peer_held_before_it_died_stays_confirmed(world):
    victim = world.spawn()
    near, far = world.pair(server=victim, peer_timeout=world.peer_timeout)
    near.send(b"request")
    assert far.recv() == b"request"
    far.send(b"reply")
    far.flush()
    victim.process.kill()
    assert near.recv() == b"reply"
    with pytest.raises(bw.PeerLost):
        near.recv()
    near.flush()
    near.close()


@pytest.mark.transports("shm")
def test_on_shared_memory_a_death_ends_every_wait_whatever_peer_timeout_is(world):
    victim, options = world.spawn(), {"peer_timeout": 3600, "window": WINDOW, "read_ahead": 0}
    ends = [world.pair(server=victim, **options)[0] for _ in range(5)]
    ends.append(world.pair(client=victim, server=world.near, **options)[1])
    reader, writer, transferring, selected, polled, accepted = ends
    selector = world.near.selector()
    selector.register(selected)
    long_messages = functools.partial(traffic.send_sizes, writer, [40 * WINDOW])
    failing = [world.near.start(call) for call in (reader.recv, accepted.recv, long_messages)]
    transfer = transferring.irecv()
    selecting = world.near.start(selector.select)
    polling = world.near.start(select.select, [polled.fileno()], [], [])
    world.pause()
    victim.process.kill()
    for wait in *(job.result for job in failing), functools.partial(transfer.wait, timeout=world.patience):
        with pytest.raises(bw.PeerLost, match="its process has ended"):
            wait()
    assert selecting.result() == [selected]
    assert polling.result()[0] == [polled.fileno()]
