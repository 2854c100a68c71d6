"""`isend`, `irecv` and `irecv_into`: their order, their buffers, `cancel`, and every way to fail or end."""

import asyncio
import contextlib
import gc
import logging
import random

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.conformance.blocking_aio import Proxy
from tests.conformance.test_process import interrupted
from tests.support import traffic
from tests.support.peer import wait_until
from tests.support.traffic import PART, KiB, exchange, fingerprint, payload
from tests.support.world import REAL

WINDOW = 64 * KiB
LONG = 8 * WINDOW
#: With these, the send of a `LONG` message stays unfinished until the peer receives it.
OPTIONS = {"window": WINDOW, "read_ahead": 0}
SIZES = [LONG, 0, 1, 5000, PART + 1, LONG, 64]
#: How long a transfer runs before `cancel`, in the races. `None` lets it finish.
HEAD_STARTS = [0, 0, 0.00005, 0.0003, 0.002, None]


@pytest.fixture
def pair(world):
    return world.pair(**OPTIONS)


@pytest.fixture
def dial(world):
    """Like `pair`, but only the test refers to the near end. Also returns that end's endpoint."""

    def dial():
        endpoint, listener = world.near.endpoint(**OPTIONS), world.far.listen(**OPTIONS)
        return endpoint, endpoint.connect(listener.address), world.far.accept(listener)

    return dial


def on_loop(conn, function):
    """Run a coroutine function on the connection's event loop, or on a new one if it has none."""
    return conn._face.call(function) if isinstance(conn, Proxy) else asyncio.run(function())


def isend_sizes(conn, sizes):
    return [conn.isend(payload(size, seed)) for seed, size in enumerate(sizes)]


def is_exported(buffer):
    try:
        buffer.append(0)
    except BufferError:
        return True
    buffer.pop()
    return False


def assert_cancelled(transfer):
    assert transfer.done()
    with pytest.raises(bw.Error) as caught:
        transfer.wait()
    assert isinstance(caught.value, ValueError)
    assert transfer.cancel() is True


def cancel_after(transfer, seconds):
    with contextlib.suppress(bw.Timeout):
        transfer.wait(timeout=seconds)
    return transfer.cancel()


def warnings_about(address, caplog):
    records = (it for it in caplog.records if (it.name, it.levelno) == ("burstwire", logging.WARNING))
    return [it for it in records if address in it.getMessage()]


def test_wait_returns_what_the_blocking_call_would(pair):
    near, far = pair
    buffer = bytearray(b"........")
    transfers = [near.isend(b"out"), near.irecv(), near.irecv_into(buffer)]
    assert {type(transfer) for transfer in transfers} == {bw.Transfer}
    far.send_many([b"one", b"two"])
    for _ in range(2):
        assert [transfer.wait() for transfer in transfers] == [None, b"one", 3]
        assert [transfer.done() for transfer in transfers] == [True] * 3
    assert buffer == b"two....."
    assert far.recv() == b"out"


def test_a_buffer_that_is_not_contiguous_is_sent_as_its_bytes(pair):
    near, far = pair
    near.isend(memoryview(b"a-b-c-")[::2]).wait()
    assert far.recv() == b"abc"


def test_a_timeout_leaves_the_transfer_running(world, pair):
    near, far = pair
    sending, receiving = near.isend(payload(LONG)), near.irecv()
    for transfer in (sending, receiving):
        for timeout in (0, world.moment):
            with pytest.raises(bw.Timeout):
                transfer.wait(timeout=timeout)
        assert not transfer.done()
    world.far.run(traffic.expect_sizes, far, [LONG])
    far.send(b"reply")
    assert (sending.wait(), receiving.wait()) == (None, b"reply")


def test_ctrl_c_ends_a_wait(world, pair):
    near, far = pair
    transfer = near.irecv()
    with interrupted(world):
        transfer.wait()
    far.send(b"later")
    assert transfer.wait() == b"later"


def test_threads_may_wait_for_one_transfer(world, pair):
    near, far = pair
    transfer = near.irecv()
    waits = [world.near.start(transfer.wait) for _ in range(3)]
    assert not waits[0].done(world.moment)
    world.far.run(traffic.send_sizes, far, [LONG])
    assert [fingerprint(wait.result()) for wait in waits] == [fingerprint(payload(LONG))] * 3


def test_transfers_move_with_no_further_call(world, pair):
    near, far = pair
    sends, receives = isend_sizes(near, SIZES), [near.irecv() for _ in SIZES]
    world.far.run(traffic.send_sizes, far, SIZES)
    world.far.run(traffic.expect_sizes, far, SIZES)
    assert [send.wait() for send in sends] == [None] * len(SIZES)
    expected = [fingerprint(payload(size, seed)) for seed, size in enumerate(SIZES)]
    assert [fingerprint(receive.wait()) for receive in receives] == expected


def test_sends_take_effect_in_the_order_of_their_starts(world, pair):
    near, far = pair
    sizes = [LONG, 8, 8, LONG, 0, 8, 64, LONG, LONG] * 2
    ways = [near.isend, lambda data: world.near.start(near.isend, data).result(), near.send]
    reading = world.far.start(traffic.expect_sizes, far, sizes)
    for seed, size in enumerate(sizes):
        ways[seed % len(ways)](payload(size, seed))
    reading.result()


def test_receives_take_effect_in_the_order_of_their_starts(world, pair):
    near, far = pair
    buffer = bytearray(LONG)
    first, second, third = near.irecv(), near.irecv_into(buffer), world.near.start(near.irecv).result()
    writing = world.far.start(traffic.send_sizes, far, [8, LONG, 8, 8])
    assert near.recv() == payload(8, 3)
    assert (third.wait(), second.wait(), first.wait()) == (payload(8, 2), LONG, payload(8, 0))
    assert fingerprint(buffer) == fingerprint(payload(LONG, 1))
    writing.result()


def test_a_blocking_call_that_times_out_behind_a_transfer_does_not_disturb_it(world, pair):
    near, far = pair
    sending, receiving = near.isend(payload(LONG)), near.irecv()
    with pytest.raises(bw.Timeout):
        near.send(b"never", timeout=world.moment)
    with pytest.raises(bw.Timeout):
        near.recv(timeout=world.moment)
    world.far.run(traffic.expect_sizes, far, [LONG])
    far.send(b"reply")
    assert (sending.wait(), receiving.wait()) == (None, b"reply")
    exchange(near, far)


def test_awaiting_gives_the_result_or_the_error(world, pair):
    near, far = pair
    transfers = [near.isend(payload(LONG)), near.irecv(), near.irecv()]
    serving = world.far.start(lambda: (traffic.expect_sizes(far, [LONG]), far.send(b"reply"), far.shutdown()))

    async def gather():
        return await asyncio.gather(*transfers, return_exceptions=True)

    for _ in range(2):
        sent, received, end = on_loop(near, gather)
        assert (sent, received, type(end)) == (None, b"reply", bw.Closed)
    serving.result()


def test_cancelling_a_task_leaves_its_transfer_running(world, pair):
    near, far = pair
    transfer = near.irecv()

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(transfer, world.moment)

    on_loop(near, give_up)
    assert not transfer.done()
    far.send(b"later")
    assert transfer.wait() == b"later"


@pytest.mark.parametrize("shown_by", ["wait", "done", "cancel", "flush", "close"])
def test_a_send_holds_its_buffer_until_its_end_is_shown(world, pair, shown_by):
    near, far = pair
    buffer = bytearray(payload(LONG))
    transfer = near.isend(buffer)
    assert is_exported(buffer)
    reading = world.far.start(traffic.expect_sizes, far, [LONG])
    if shown_by == "done":
        wait_until(transfer.done, world.patience)
    elif shown_by == "cancel":
        reading.result()
        exchange(near, far)
        assert transfer.cancel() is False
    else:
        getattr(transfer if shown_by == "wait" else near, shown_by)()
    assert not is_exported(buffer)
    buffer[:] = bytes(LONG)
    reading.result()


@pytest.mark.parametrize("shown_by", ["wait", "done", "close"])
def test_a_receive_holds_its_buffer_until_its_end_is_shown(world, pair, shown_by):
    near, far = pair
    buffer = bytearray(LONG)
    transfer = near.irecv_into(buffer)
    assert is_exported(buffer)
    if shown_by == "close":
        near.close()
    else:
        world.far.run(traffic.send_sizes, far, [LONG])
        wait_until(getattr(transfer, shown_by), world.patience)
        assert fingerprint(buffer) == fingerprint(payload(LONG))
    assert not is_exported(buffer)


def test_a_dropped_transfer_finishes_and_then_releases_its_buffer(world, pair):
    near, far = pair
    outgoing, incoming = bytearray(payload(LONG)), bytearray(LONG)
    near.isend(outgoing)
    near.irecv_into(incoming)
    gc.collect()
    assert is_exported(outgoing)
    assert is_exported(incoming)
    world.far.run(traffic.expect_sizes, far, [LONG])
    world.far.run(traffic.send_sizes, far, [LONG])
    wait_until(lambda: not is_exported(outgoing) and not is_exported(incoming), world.patience)
    assert fingerprint(incoming) == fingerprint(payload(LONG))


@pytest.mark.parametrize("which", [0, 1], ids=["begun", "queued"])
def test_a_cancelled_send_delivers_nothing(world, pair, which):
    near, far = pair
    buffers = [bytearray(payload(LONG)), bytearray(b"queued"), bytearray(b"last")]
    transfers = [near.isend(buffer) for buffer in buffers]
    world.pause()
    assert transfers[which].cancel() is True
    assert not is_exported(buffers.pop(which))
    assert_cancelled(transfers[which])
    near.shutdown()
    assert world.far.run(lambda: [fingerprint(message) for message in far]) == [*map(fingerprint, buffers)]
    near.close()


@pytest.mark.parametrize("which", [0, 1], ids=["first", "queued"])
def test_a_cancelled_receive_loses_nothing(pair, which):
    near, far = pair
    buffers = [bytearray(3) for _ in range(3)]
    transfers = [near.irecv_into(buffer) for buffer in buffers]
    cancelled = transfers.pop(which)
    assert cancelled.cancel() is True
    assert not is_exported(buffers[which])
    assert_cancelled(cancelled)
    far.send_many([b"one", b"two"])
    assert [transfer.wait() for transfer in transfers] == [3, 3]
    assert buffers.pop(which) == bytes(3)
    assert buffers == [b"one", b"two"]


def test_cancel_releases_a_thread_that_waits(world, pair):
    transfer = pair[0].irecv()
    waiting = world.near.start(transfer.wait)
    assert not waiting.done(world.moment)
    assert transfer.cancel() is True
    with pytest.raises(bw.Error) as caught:
        waiting.result()
    assert isinstance(caught.value, ValueError)


def test_what_has_happened_cannot_be_cancelled(pair):
    near, far = pair
    sending, receiving = near.isend(b"out"), near.irecv()
    assert far.recv() == b"out"
    far.send_many([b"first", b"second"])
    assert near.recv() == b"second"
    for _ in range(2):
        assert [sending.cancel(), receiving.cancel()] == [False, False]
        assert [sending.wait(), receiving.wait()] == [None, b"first"]


@pytest.mark.parametrize("read_ahead", [0, LONG])
def test_racing_cancels_agree_with_the_reader_on_what_was_sent(world, read_ahead):
    near, far = world.pair(window=WINDOW, read_ahead=read_ahead)
    reading = world.far.start(lambda: [fingerprint(message) for message in far])
    draw, accepted, rounds, least = random.Random(1), [], 0, world.scaled(48)
    # A quick reader can win every race for a while, so this goes on until a cancel has won one.
    while rounds < least or (len(accepted) == 3 * rounds and rounds < 100 * least):
        messages = [payload(draw.choice(SIZES), 3 * rounds + index) for index in range(3)]
        rounds += 1
        transfers = [near.isend(message) for message in messages]
        cancelled = [it for it in draw.sample(transfers, 3) if cancel_after(it, draw.choice(HEAD_STARTS))]
        for transfer, message in zip(transfers, messages, strict=True):
            if transfer not in cancelled:
                transfer.wait()
                accepted.append(fingerprint(message))
    near.shutdown()
    assert reading.result() == accepted
    assert 0 < len(accepted) < 3 * rounds


@pytest.mark.parametrize("read_ahead", [0, LONG])
def test_racing_cancels_of_receives_lose_nothing(world, read_ahead):
    near, far = world.pair(window=WINDOW, read_ahead=read_ahead)
    sizes, draw = SIZES * world.scaled(16), random.Random(2)
    writing = world.far.start(traffic.send_sizes, far, sizes)
    for seed, size in enumerate(sizes):
        while True:
            buffer = draw.choice([None, bytearray(LONG)])
            transfer = near.irecv() if buffer is None else near.irecv_into(buffer)
            if not cancel_after(transfer, draw.choice(HEAD_STARTS)):
                break
            if buffer is not None:
                buffer[:] = bytes(LONG)
                buffer.clear()  # A BufferError if the library still holds a view.
        message = transfer.wait() if buffer is None else buffer[: transfer.wait()]
        assert fingerprint(message) == fingerprint(payload(size, seed)), f"message {seed}"
    writing.result()


def test_a_bad_argument_raises_from_the_call_that_starts(world):
    near, far = world.pair(max_message_size=1000)
    for start, buffer in [
        ("isend", "text"),
        ("isend", None),
        ("irecv_into", 5),
        ("irecv_into", b"read-only"),
    ]:
        with pytest.raises(TypeError):
            getattr(near, start)(buffer)
    with pytest.raises(bw.MessageTooLarge):
        near.isend(bytes(1001))
    exchange(near, far)


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_a_closed_connection_starts_nothing(pair, ending):
    near, _ = pair
    getattr(near, ending)()
    for start, *args in [(near.isend, b"x"), (near.irecv,), (near.irecv_into, bytearray(1))]:
        with pytest.raises(InvalidState, match="closed"):
            start(*args)


@pytest.mark.parametrize("size", [100, LONG])
def test_a_buffer_that_is_too_small_fails_the_wait_and_the_message_stays(world, pair, size):
    near, far = pair
    small, behind = near.irecv_into(bytearray(10)), near.irecv()
    world.far.run(traffic.send_sizes, far, [size])
    with pytest.raises(bw.BufferTooSmall) as caught:
        small.wait()
    assert caught.value.needed == size
    assert fingerprint(behind.wait()) == fingerprint(payload(size))


@pytest.mark.parametrize(
    ("ending", "of_sends", "of_receives"),
    [("close", bw.BrokenPipe, bw.Closed), ("abort", bw.PeerLost, bw.PeerLost)],
)
def test_the_end_of_the_peer_raises_from_wait(pair, ending, of_sends, of_receives):
    near, far = pair
    pending = [near.isend(payload(LONG)), near.isend(b"queued")], [near.irecv(), near.irecv()]
    getattr(far, ending)()
    for transfers, error in zip(pending, (of_sends, of_receives), strict=True):
        for transfer in transfers * 2:
            with pytest.raises(error) as caught:
                transfer.wait()
            assert near.peer in str(caught.value)
        assert [(transfer.done(), transfer.cancel()) for transfer in transfers] == [(True, True)] * 2
    for late, error in [(near.isend(b"late"), of_sends), (near.irecv(), of_receives)]:
        with pytest.raises(error):
            late.wait()


def test_a_send_after_shutdown_raises_from_wait(pair):
    near, _ = pair
    near.shutdown()
    transfer = near.isend(b"late")
    with pytest.raises(bw.BrokenPipe):
        transfer.wait()


@pytest.mark.parametrize("dropped", ["before", "after"])
@pytest.mark.parametrize(
    "start", [lambda conn: conn.irecv(), lambda conn: conn.isend(payload(LONG))], ids=["irecv", "isend"]
)
def test_a_failure_that_nobody_waited_for_is_logged(world, pair, caplog, start, dropped):
    near, far = pair
    kept = [start(near)]
    if dropped == "before":
        kept.clear()
    far.abort()
    with pytest.raises(bw.PeerLost):
        near.recv()
    kept.clear()
    wait_until(lambda: warnings_about(near.peer, caplog), world.patience)


def test_a_failure_that_was_seen_and_a_cancel_are_not_logged(world, pair, caplog):
    near, far = pair
    # On sim, a transfer that an earlier test left behind may have had the same address.
    gc.collect()
    world.pause()
    caplog.clear()
    cancelled, failed = near.irecv(), near.irecv()
    assert cancelled.cancel() is True
    far.abort()
    with pytest.raises(bw.PeerLost):
        failed.wait()
    del cancelled, failed
    gc.collect()
    world.pause()
    assert warnings_about(near.peer, caplog) == []


@pytest.mark.parametrize("call", ["flush", "close"])
def test_an_unfinished_send_is_unconfirmed(world, pair, call):
    near, _ = pair
    isend_sizes(near, [LONG, LONG])
    with pytest.raises(bw.Timeout) as caught:
        getattr(near, call)(timeout=world.moment)
    assert caught.value.unconfirmed >= 2 * LONG


@pytest.mark.parametrize("call", ["flush", "close"])
@pytest.mark.parametrize(("ending", "error"), [("close", bw.BrokenPipe), ("abort", bw.PeerLost)])
def test_a_send_that_failed_unseen_is_unconfirmed(pair, call, ending, error):
    near, far = pair
    near.isend(payload(LONG))
    getattr(far, ending)()
    with pytest.raises((bw.Closed, bw.PeerLost)):
        near.recv()
    with pytest.raises(error) as caught:
        getattr(near, call)()
    assert caught.value.unconfirmed >= LONG


@pytest.mark.parametrize("call", ["flush", "close", "Endpoint.close"])
def test_flush_and_close_wait_for_started_sends(world, dial, call):
    endpoint, near, far = dial()
    transfers = isend_sizes(near, SIZES)
    waiting = world.near.start(endpoint.close if call == "Endpoint.close" else getattr(near, call))
    assert not waiting.done(world.moment)
    world.far.run(traffic.expect_sizes, far, SIZES)
    waiting.result()
    assert [transfer.wait(timeout=0) for transfer in transfers] == [None] * len(SIZES)


@pytest.mark.parametrize("ending", ["abort", "close", "Endpoint.close"])
def test_a_waiting_close_fails_when_another_thread_discards_its_send(world, dial, ending):
    endpoint, near, _ = dial()
    transfer = near.isend(payload(LONG))
    waiting = world.near.start(near.close)
    wait_until(lambda: near.closed, world.patience)
    if ending == "abort":
        near.abort()
    else:
        with pytest.raises(bw.Timeout):
            (near if ending == "close" else endpoint).close(timeout=0)
    with pytest.raises(bw.Error) as caught:
        waiting.result()
    assert caught.value.unconfirmed >= LONG
    assert transfer.cancel()
    near.close()


def test_a_second_close_waits_with_the_first(world, pair):
    near, far = pair
    near.isend(payload(LONG))
    closes = [world.near.start(near.close) for _ in range(2)]
    assert not any(close.done(world.moment) for close in closes)
    assert far.recv() == payload(LONG)
    assert [close.result() for close in closes] == [None, None]


@pytest.mark.parametrize("ending", ["shutdown", "drop"])
def test_the_end_of_the_stream_follows_started_sends(world, dial, ending):
    _, near, far = dial()
    isend_sizes(near, SIZES)
    if ending == "shutdown":
        near.shutdown()
    else:
        del near
        gc.collect()
    world.far.run(traffic.expect_sizes, far, SIZES)
    with pytest.raises(bw.Closed):
        far.recv(timeout=world.patience)


@pytest.mark.transports(*REAL)
def test_a_normal_exit_delivers_started_sends(world):
    sender = world.spawn()
    near, far = world.pair(server=sender, **OPTIONS)
    sender.run(lambda: [far.isend(payload(size, seed)) for seed, size in enumerate(SIZES)])
    sender.process.begin_exit()
    world.pause()
    traffic.expect_sizes(near, SIZES)
    with pytest.raises(bw.Closed):
        near.recv()
    assert sender.process.wait() == 0


def test_close_fails_pending_receives(pair):
    near, _ = pair
    transfers = [near.irecv(), near.irecv_into(bytearray(1))]
    near.close()
    for transfer in transfers:
        with pytest.raises(InvalidState):
            transfer.wait()


def test_abort_fails_every_transfer(pair):
    near, far = pair
    transfers = [*isend_sizes(near, [LONG, 8]), near.irecv(), near.irecv_into(bytearray(1))]
    near.abort()
    for transfer in transfers:
        with pytest.raises(InvalidState):
            transfer.wait()
    with pytest.raises(bw.PeerLost):
        far.recv()


def test_a_transfer_keeps_its_connection_open(world, dial):
    _, near, far = dial()
    transfer = near.irecv()
    del near
    gc.collect()
    with pytest.raises(bw.Timeout):
        far.recv(timeout=world.moment)
    far.send(b"still open")
    assert transfer.wait() == b"still open"
    del transfer
    with pytest.raises(bw.Closed):
        far.recv(timeout=world.patience)
