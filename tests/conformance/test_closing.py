"""Promise 5: messages leave by themselves, and every way of ending says what happened."""

import multiprocessing
import os
import time

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support import traffic
from tests.support.traffic import KiB, MiB, exchange
from tests.support.world import REAL

SIZES = [1, 0, 5000, MiB, 64]


def expect_end(conn):
    for call in (conn.recv, conn.next_size, lambda: conn.recv_many(5), lambda: conn.recv_into(bytearray(5))):
        with pytest.raises(bw.Closed):
            call()


def send_until_refused(conn, patience):
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        conn.send(b"anyone there?")
        time.sleep(0.005)


def test_a_burst_leaves_without_a_further_call(world, pair):
    near, far = pair
    for count in (1, 2, 1000):
        traffic.send_numbered(near, count)
        world.far.run(traffic.expect_numbered, far, count)


@pytest.mark.transports(*REAL)
def test_messages_leave_while_the_sender_holds_the_gil(world, pair, tmp_path):
    near, far = pair
    fifo, sizes = tmp_path / "release", [8] * 200 + [MiB, 8, 8]
    os.mkfifo(fifo)
    holding = world.far.start(lambda: (traffic.send_sizes(far, sizes), traffic.hold_gil_until_opened(fifo)))
    try:
        traffic.expect_sizes(near, sizes)
        # Acknowledgements need no GIL either, nor does the end of the stream.
        near.send(b"held")
        near.flush()
        near.close()
    finally:
        os.close(os.open(fifo, os.O_WRONLY))
    holding.result()
    assert world.far.run(list, far) == [b"held"]


def test_close_delivers_everything_and_then_the_end(world, pair):
    near, far = pair
    traffic.send_sizes(near, SIZES)
    near.close()
    world.far.run(traffic.expect_sizes, far, SIZES)
    with pytest.raises(bw.Closed):
        far.recv()


def test_messages_outlive_a_sender_that_closed_before_accept(world):
    listener, theirs = world.near.listen(), world.far.endpoint()
    far = theirs.connect(listener.address)
    world.far.run(traffic.send_sizes, far, SIZES)
    far.close()
    theirs.close()
    near = world.near.accept(listener)
    traffic.expect_sizes(near, SIZES)
    expect_end(near)


def test_closing_an_endpoint_closes_its_connections(world):
    endpoint, listener = world.near.endpoint(), world.far.listen()
    own_listener = endpoint.listen()
    near, far = endpoint.connect(listener.address), world.far.accept(listener)
    with endpoint:
        traffic.send_sizes(near, SIZES)
    endpoint.close()
    world.far.run(traffic.expect_sizes, far, SIZES)
    with pytest.raises(bw.Closed):
        far.recv()
    for call in (near.recv, own_listener.accept, endpoint.listen, lambda: endpoint.connect(listener.address)):
        with pytest.raises(InvalidState):
            call()


def test_shutdown_ends_sending_only(world, pair):
    near, far = pair
    near.send(b"question")
    near.shutdown()
    near.shutdown()
    with pytest.raises(bw.BrokenPipe):
        near.send(b"more")
    assert world.far.run(list, far) == [b"question"]
    world.far.run(traffic.send_sizes, far, SIZES)
    far.shutdown()
    traffic.expect_sizes(near, SIZES)
    expect_end(near)


def test_a_send_to_a_closed_peer_is_a_broken_pipe(world, pair):
    near, far = pair
    far.send(b"bye")
    far.close()
    with pytest.raises(bw.BrokenPipe) as caught:
        send_until_refused(near, world.patience)
    assert near.peer in str(caught.value)
    assert list(near) == [b"bye"]


def test_closing_releases_a_peer_that_waits_to_send(world):
    near, far = world.pair(window=64 * KiB)
    writing = world.near.start(traffic.send_sizes, near, [MiB] * 3)
    assert not writing.done(world.moment)
    far.close()
    with pytest.raises(bw.BrokenPipe):
        writing.result()


def test_both_ends_may_close_at_once(world):
    ours, listener = world.near.endpoint(), world.far.listen()
    for _ in range(10):
        near, far = ours.connect(listener.address), world.far.accept(listener)
        exchange(near, far)
        near.flush()
        far.flush()
        closing = world.far.start(far.close)
        near.close()
        assert closing.result() is None


def test_a_close_at_both_ends_is_not_counted_as_a_loss(world):
    ours, theirs = world.near.endpoint(), world.far.endpoint()
    listener = theirs.listen()
    for _ in range(30):
        near, far = ours.connect(listener.address), world.far.accept(listener)
        closing = world.far.start(far.close)
        near.close()
        closing.result()
    world.pause()
    assert [endpoint.stats()["connections_lost"] for endpoint in (ours, theirs)] == [0, 0]


def test_abort_is_not_a_clean_end(pair):
    near, far = pair
    far.send(b"arrived")
    far.flush()
    far.abort()
    assert near.recv() == b"arrived"
    for call in (near.recv, near.recv, lambda: list(near), lambda: near.send(b"x")):
        with pytest.raises(bw.PeerLost) as caught:
            call()
        assert near.peer in str(caught.value)


def receive_and_abort(conn, count):
    for _ in range(count):
        conn.recv()
    conn.abort()


@pytest.mark.transports(*REAL)  # The simulated link may lose the ack.
def test_what_was_received_before_an_abort_counts_as_confirmed(world):
    """The last ack waits for a reply to ride on, and the abort comes first."""
    for size in [10, 5000, MiB] * 3:
        near, far = world.pair()
        aborting = world.far.start(receive_and_abort, far, 8)
        near.send_many([bytes(size)] * 8)
        aborting.result()
        with pytest.raises(bw.PeerLost):
            near.recv()
        near.flush()
        near.close()


def test_abort_in_mid_message_delivers_no_part_of_it(world):
    near, far = world.pair(window=64 * KiB, read_ahead=0)
    writing = world.far.start(traffic.send_sizes, far, [MiB])
    assert near.next_size() == MiB
    far.abort()
    with pytest.raises(InvalidState):
        writing.result()
    with pytest.raises(bw.PeerLost):
        near.recv()


def test_leaving_with_closes(world, pair):
    near, far = pair
    with near as entered:
        assert entered is near
        near.send(b"last")
    assert world.far.run(list, far) == [b"last"]


def test_leaving_with_by_an_exception_aborts(pair):
    near, far = pair
    with pytest.raises(ZeroDivisionError), near:
        raise ZeroDivisionError
    with pytest.raises(bw.PeerLost):
        far.recv()


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_a_closed_connection_refuses_every_call(pair, ending):
    near, far = pair
    far.send(b"unread")
    far.flush()
    getattr(near, ending)()
    calls = [
        lambda: near.send(b"x"),
        lambda: near.send_parts([b"x"]),
        lambda: near.send_many([b"x"]),
        lambda: near.recv_into(bytearray(10)),
        lambda: near.recv_many(1),
        near.recv,
        near.next_size,
        near.flush,
    ]
    for call in calls:
        with pytest.raises(InvalidState, match="closed"):
            call()
    near.close()
    near.abort()


@pytest.mark.transports("udp", "tcp", "verbs")
@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_frozen_peer_confirms_nothing(world, pair, call):
    near, far = pair
    exchange(near, far)
    near.flush()
    world.far.process.stop()
    near.send(bytes(1000))
    with pytest.raises(bw.Timeout) as caught:
        getattr(near, call)(timeout=world.moment)
    # The count may include the framing.
    assert 1000 <= caught.value.unconfirmed < 1100
    assert str(caught.value.unconfirmed) in str(caught.value)


@pytest.mark.transports("udp", "tcp", "verbs")
def test_close_gives_up_after_peer_timeout(world):
    near, _ = world.pair(peer_timeout=world.peer_timeout)
    world.far.process.stop()
    near.send(bytes(1000))
    with pytest.raises((bw.PeerLost, bw.Timeout)) as caught:
        world.near.start(near.close).result(5 * world.peer_timeout)
    assert caught.value.unconfirmed >= 1000


@pytest.mark.transports("shm")
def test_a_frozen_peer_already_holds_what_is_in_its_ring(world, pair):
    near, far = pair
    world.far.process.stop()
    near.send(b"held")
    near.close(timeout=world.patience)
    world.far.process.resume()
    assert world.far.run(list, far) == [b"held"]


@pytest.mark.transports(*REAL)
def test_a_normal_exit_delivers_everything(world):
    sender = world.spawn()
    near, far = world.pair(server=sender)
    sender.run(traffic.send_sizes, far, SIZES)
    sender.process.begin_exit()
    assert sender.process.wait() == 0
    traffic.expect_sizes(near, SIZES)
    expect_end(near)


@pytest.mark.transports(*REAL)
def test_the_exit_of_a_multiprocessing_child_delivers_everything(world):
    listener = world.near.listen()
    address, options = listener.address, world.options

    def parent():
        kept = []

        def child():
            kept.append(bw.connect(address, **options))
            traffic.send_sizes(kept[0], SIZES)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        return process.exitcode

    assert world.far.run(parent) == 0
    near = world.near.accept(listener)
    traffic.expect_sizes(near, SIZES)
    expect_end(near)
