"""What comes up for the manager's thread while it is busy is seen to before it sleeps."""

import contextlib
import threading

import pytest

import burstwire as bw
from tests.conformance.test_transfers import LONG, OPTIONS, is_exported
from tests.support.peer import PATIENCE, Local, wait_until


@pytest.fixture
def sender():
    """A connection's runtime, that connection, and its peer, which has an endpoint of its own."""
    with bw.Endpoint("127.0.0.1:0", **OPTIONS) as near, bw.Endpoint("127.0.0.1:0", **OPTIONS) as far:
        listener = far.listen()
        conn, peer = near.connect(far.address), listener.accept()
        yield near._runtime, conn, peer
        conn.abort()
        peer.abort()


@contextlib.contextmanager
def late_in_a_round(runtime):
    """Holds the manager's thread up after all its work. Only a wake-up then brings another round."""
    held_up, go_on, run_timers = threading.Event(), threading.Event(), runtime.manager.run_timers

    def hold_up(now):
        run_timers(now)
        held_up.set()
        go_on.wait(PATIENCE)

    runtime.manager.run_timers = hold_up
    runtime.core.wake()
    assert held_up.wait(PATIENCE)
    yield
    go_on.set()


def test_a_wake_up_brings_another_round(sender):
    runtime, _, _ = sender
    rounds = []

    def serve(now):
        rounds.append(now)
        if len(rounds) < 10:
            runtime.core.wake()

    with late_in_a_round(runtime):
        runtime.driver.service = serve
    wait_until(lambda: len(rounds) >= 10)


def test_the_buffer_of_a_dropped_transfer_is_released(sender):
    runtime, conn, peer = sender
    with late_in_a_round(runtime):
        ticket = runtime.core.ticket()
        conn.isend(buffer := bytearray(LONG))
        assert peer.recv() == buffer
        wait_until(lambda: runtime.core.ticket() != ticket)
    wait_until(lambda: not is_exported(buffer))


def test_a_warning_is_logged(sender, caplog):
    runtime, conn, peer = sender
    with late_in_a_round(runtime):
        ticket = runtime.core.ticket()
        for end in conn, peer:
            Local().start(end.send, bytes(LONG))
        wait_until(lambda: runtime.core.ticket() != ticket)
    wait_until(lambda: f"{conn.peer}: both ends seem to be blocked" in caplog.text)
