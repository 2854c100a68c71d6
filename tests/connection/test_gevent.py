"""In a process that gevent has patched, a call that waits suspends only its greenlet.

The process is patched after it has connected, as a preloaded application's is.
"""

import contextlib
import itertools
import os

import pytest

import burstwire as bw
from tests.support import life, peer
from tests.support.traffic import KiB, MiB, fingerprint, payload

CASES = []


def case(function):
    CASES.append(function)
    return function


def waits(conn):
    """Calls that wait for the message b"hello", and give it."""

    def by_selector():
        with bw.Selector() as selector:
            selector.register(conn)
            assert selector.select() == [conn]
        return conn.recv(timeout=0)

    def into():
        buffer = bytearray(9)
        return buffer[: conn.recv_into(buffer)]

    def measured():
        return conn.next_size() and conn.recv(timeout=0)

    return conn.recv, into, lambda: conn.recv_many(5)[0], measured, lambda: next(conn), by_selector


@case
def receives_let_others_run(gevent, near, far):
    for wait in (*waits(near), lambda: near.irecv().wait()):
        gevent.spawn_later(0.005, far.send, b"hello")
        assert wait() == b"hello"


@case
def waits_need_no_descriptor(gevent, near, far):
    # The reactor that earlier calls have left idle goes to this one.
    holder = gevent.spawn(far.recv)
    gevent.sleep(0.005)
    with life.descriptors(0):
        receives_let_others_run(gevent, near, far)
    holder.kill()


@case
def interrupted_receives_lose_nothing(gevent, near, far):
    for wait in waits(near):
        with pytest.raises(gevent.Timeout), gevent.Timeout(0.005):
            wait()
        waiting = gevent.spawn(wait)
        gevent.sleep(0.005)
        far.send(b"hello")
        waiting.kill()
        assert isinstance(waiting.value, gevent.GreenletExit)
        assert near.recv(timeout=10) == b"hello"


@case
def an_interrupted_wait_leaves_its_transfer_running(gevent, near, far):
    transfer = near.irecv()
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.005):
        transfer.wait()
    far.send(b"hello")
    assert transfer.wait() == b"hello"


@case
def calls_keep_their_own_timeouts(gevent, near, far):
    transfer = far.irecv()
    for call in (near.recv, near.next_size, transfer.wait):
        with pytest.raises(bw.Timeout):
            call(timeout=0.005)
    assert transfer.cancel()
    with pytest.raises(bw.Timeout):
        near.send(bytes(MiB), timeout=0.005)
    with bw.Selector() as selector:
        selector.register(near)
        assert selector.select(timeout=0.005) == []


@case
def sends_let_others_run(gevent, near, far):
    message = payload(MiB)
    for send in (
        near.send,
        lambda message: near.send_parts([message[:5], message[5:]]),
        lambda message: near.send_many([message]),
        lambda message: near.send_many(iter([message])),
        lambda message: near.isend(message).wait(),
        lambda message: (near.isend(message), near.flush()),
        lambda message: (near.isend(message), near.close()),
    ):
        receiving = gevent.spawn_later(0.005, far.recv)
        send(message)
        assert fingerprint(receiving.get()) == fingerprint(message)


@case
def an_interrupted_send_delivers_nothing(gevent, near, far):
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.005):
        near.send(bytes(MiB))
    with pytest.raises(gevent.Timeout) as caught, gevent.Timeout(0.005):
        near.send_many([bytes(MiB), b"never"])
    assert caught.value.sent == 0
    gevent.spawn(near.send, b"last")
    assert far.recv() == b"last"


@case
def a_storm_of_timeouts_loses_nothing(gevent, near, far):
    messages = [payload(size, seed) for seed in range(30) for size in (10, 40 * KiB, 300 * KiB)]
    sending = gevent.spawn(far.send_many, messages)
    for message in messages:
        received = None
        while received is None:
            with gevent.Timeout(0.0002, False):
                received = near.recv()
        assert fingerprint(received) == fingerprint(message)
    sending.get()


@case
def greenlets_take_turns_in_order(gevent, near, far):
    messages = [bytes([number]) * 100 * KiB for number in range(20)]
    sends = [gevent.spawn(near.send, message) for message in messages]
    receives = [gevent.spawn(far.recv) for _ in messages]
    gevent.joinall(sends + receives, raise_error=True)
    assert [receive.value[0] for receive in receives] == list(range(20))


@case
def a_call_that_never_waits_lets_others_run(gevent, near, far):
    with pytest.raises(gevent.Timeout), gevent.Timeout(0.005):
        near.send_parts(itertools.repeat(b""))


@case
def closing_releases_a_greenlet(gevent, near, far):
    gevent.spawn_later(0.005, near.close)
    with pytest.raises(bw.Error, match="closed"):
        near.recv()


@case
def a_callback_of_the_hub_blocks(gevent, near, far):
    results = []
    gevent.get_hub().loop.run_callback(lambda: results.append((near.send(b"hello"), near.flush())))
    assert far.recv() == b"hello"
    assert results == [(None, None)]


@case
def a_waiting_greenlet_raises_in_a_forked_child(gevent, near, far):
    waiting = gevent.spawn(near.recv, timeout=0.2)
    gevent.idle()
    if not (pid := os.fork()):
        with contextlib.redirect_stderr(None):
            waiting.join()
        os._exit(0 if "fork" in str(waiting.exception) else 1)
    waiting.kill()
    assert os.waitpid(pid, 0)[1] == 0
    far.send(b"hello")
    assert near.recv() == b"hello"


def connect_and_patch():
    pairs = {}
    for transport in ("shm", "udp"):
        options = {"transport": transport, "window": 64 * KiB, "read_ahead": 0}
        with bw.listen("127.0.0.1:0", **options) as listener:
            for name in (function.__name__ for function in CASES):
                pairs[transport, name] = bw.connect(listener.address, **options), listener.accept()
    from gevent import monkey

    monkey.patch_all()
    return pairs


def run(function, near, far):
    import gevent

    with gevent.Timeout(20, AssertionError("the case did not end")):
        function(gevent, near, far)


@pytest.fixture(scope="module")
def patched():
    with peer.Process() as process:
        yield process, process.run(connect_and_patch)


@pytest.mark.parametrize("transport", ["shm", "udp"])
@pytest.mark.parametrize("function", CASES)
def test_under_gevent(patched, transport, function):
    process, pairs = patched
    process.run(run, function, *pairs[transport, function.__name__])
