"""A listener whose process computes in Python all the time still takes connections in batches."""

import sys
import threading

import pytest

import burstwire as bw


@pytest.mark.parametrize("transport", ["shm", "udp"])
def test_a_handshake_never_lets_go_of_the_gil(spawn, transport):
    """A thread that wants the GIL gets it only when the manager sleeps, and not inside a handshake."""
    turns, spans, stop = [0], [], threading.Event()

    def count_turns():
        while not stop.wait(0.00001):
            turns[0] += 1

    with bw.Endpoint(secret="sesame", transport=transport) as endpoint, endpoint.listen() as listener:
        manager, address = endpoint._runtime.manager, listener.address
        handle = manager.handle

        def watched(event, now):
            before = turns[0]
            handle(event, now)
            spans.append(turns[0] - before)

        manager.handle = watched
        peer, counter, interval = spawn(), threading.Thread(target=count_turns), sys.getswitchinterval()
        sys.setswitchinterval(10)
        counter.start()
        try:
            peer.run(lambda: [bw.connect(address, secret="sesame") for _ in range(50)])
        finally:
            stop.set()
            counter.join()
            sys.setswitchinterval(interval)
    assert len(spans) >= 99
    assert turns[0] > 0
    assert not any(spans)
