"""A process that is killed before or after each step of its connection manager."""

import contextlib
import itertools
import os
import signal

import pytest

import burstwire as bw
from tests.support.peer import PeerDied, wait_until


def die_at(moment):
    """Counts the starts and ends of the manager's actions, and kills this process at that one."""
    from burstwire.cm import manager

    moments = itertools.count()

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    for action, perform in list(manager._PERFORM.items()):
        manager._PERFORM[action] = lambda *args, perform=perform: (tick(), perform(*args), tick())


def expect_no_delivery(victim, conn):
    wait_until(lambda: not victim.process.alive())
    with pytest.raises((bw.PeerLost, bw.BrokenPipe)):  # noqa: PT012
        conn.send(b"late")
        conn.flush()


# The listener's actions are SEND_REP, OBEY and ESTABLISH.
@pytest.mark.parametrize("moment", range(6))
def test_the_listener_dies(world, moment):
    victim = world.spawn()
    address = victim.listen().address
    victim.run(die_at, moment)
    try:
        conn = world.near.connect(address)
    except bw.Unreachable:
        # Only a listener whose reply has left can be connected to, and its mailbox may be gone even then.
        assert moment <= 1
    else:
        assert moment >= 1
        expect_no_delivery(victim, conn)


# The client's are SEND_REQ twice, CHOOSE, SEND_RTU and ESTABLISH.
@pytest.mark.parametrize("moment", range(3, 10))
def test_the_client_dies(world, moment):
    victim, endpoint = world.spawn(), world.near.endpoint()
    listener = endpoint.listen()
    victim.run(die_at, moment)
    with contextlib.suppress(PeerDied):
        victim.connect(listener.address)
    wait_until(lambda: not victim.process.alive() and not endpoint.stats()["handshakes"])
    with contextlib.suppress(bw.Timeout):
        expect_no_delivery(victim, listener.accept(timeout=world.moment))
    assert world.far.connect(listener.address).transport == world.transport
