"""Long messages by RDMA, and the promises on that path."""

import time

import pytest

import burstwire as bw
from tests.rdma.device import support
from tests.rdma.device.support import WINDOW, transfer, until_by_rdma
from tests.support import traffic
from tests.support.peer import wait_until
from tests.support.traffic import KiB, MiB, exchange, fingerprint, payload


def ready_pair(world, **options):
    """A connection whose next long message, in either direction, goes by RDMA."""
    near, far = world.pair(**{"window": WINDOW} | options)
    until_by_rdma(world.near, near, world.far, far)
    until_by_rdma(world.far, far, world.near, near)
    return near, far


def gained(conn, before, name):
    return conn.stats()[name] - before[name]


def test_a_message_beyond_max_transfer_size_goes_by_rdma(world):
    near, far = ready_pair(world)
    before, size = far.stats(), 20 * MiB
    transfer(world.near, near, world.far, far, [size])
    # The last byte is the commit point, and travels in the stream.
    assert gained(far, before, "rdma_bytes_received") == size - 1
    assert gained(far, before, "rdma_reads") >= size / far.limits.max_transfer_size
    assert far.stats()["rc_mtu"] == far.limits.mtu


def test_no_read_is_longer_than_max_transfer_size(world):
    near, far = ready_pair(world, max_transfer_size=16 * KiB)
    before = far.stats()
    transfer(world.near, near, world.far, far, [512 * KiB])
    assert gained(far, before, "rdma_reads") == 32


def test_long_and_short_messages_keep_one_order_both_ways_at_once(world):
    near, far = world.pair(window=WINDOW)
    sizes = [1, 300 * KiB + 1, 0, WINDOW + 1, WINDOW, 2 * WINDOW + 1, 5000] * 4
    jobs = [
        side.start(call, conn, sizes)
        for side, conn in [(world.near, near), (world.far, far)]
        for call in (traffic.send_sizes, traffic.expect_sizes)
    ]
    for job in jobs:
        job.result()
    until_by_rdma(world.near, near, world.far, far)
    until_by_rdma(world.far, far, world.near, near)
    assert near.stats()["rdma_declined"] == far.stats()["rdma_declined"] == 0


def test_each_long_part_of_a_message_is_offered(world):
    near, far = ready_pair(world)
    parts = [b"", payload(MiB, 1), b"between", b"", payload(MiB + 3, 2), b"tail", b""]
    before, reading = near.stats(), world.far.start(lambda: fingerprint(far.recv()))
    near.send_parts(parts)
    assert reading.result() == fingerprint(b"".join(parts))
    assert gained(near, before, "rdma_bytes_sent") > 1.5 * MiB


def test_a_buffer_is_registered_only_while_its_send_waits(world):
    near, far = ready_pair(world, read_ahead=0)
    size = 777_777

    def open_to_the_peer():
        return [region["mrlen"] for region in support.resources("mr")].count(size - 1)

    writing = world.near.start(near.send, payload(size))
    wait_until(open_to_the_peer, world.patience)
    world.far.run(traffic.expect_sizes, far, [size])
    writing.result()
    assert not open_to_the_peer()
    with pytest.raises(bw.Timeout):
        near.send(payload(size), timeout=world.moment)
    assert not open_to_the_peer()
    exchange(near, far)
    until_by_rdma(world.near, near, world.far, far)
    assert far.stats()["rdma_failed_reads"] == 0


def test_a_receive_that_gives_up_keeps_the_message_and_frees_its_buffer(world):
    near, far = ready_pair(world, read_ahead=0)
    size, before = 9 * MiB, near.stats()
    writing = world.far.start(traffic.send_sizes, far, [size])
    assert near.next_size() == size
    world.pause()
    buffer = bytearray(size)
    with pytest.raises(bw.Timeout):
        near.recv_into(buffer, timeout=0)
    buffer[:] = bytes(size)
    assert gained(near, before, "rdma_reads") > 0
    assert fingerprint(near.recv()) == fingerprint(payload(size))
    writing.result()
    assert buffer.count(0) == size
    until_by_rdma(world.far, far, world.near, near)


def test_a_send_that_gives_up_half_read_delivers_nothing(world):
    near, far = ready_pair(world, max_transfer_size=4 * KiB)
    message, before = bytearray(payload(32 * MiB)), far.stats()
    reading = world.far.start(lambda: fingerprint(far.recv()))
    with pytest.raises(bw.Timeout):
        near.send(message, timeout=world.moment / 20)
    message.clear()
    near.send(b"after")
    assert reading.result() == fingerprint(b"after")
    assert gained(far, before, "messages_received") == 1
    until_by_rdma(world.near, near, world.far, far)


def test_a_selector_fetches_a_long_message_until_it_is_ready(world):
    near, far = ready_pair(world)
    selector, before = world.near.selector(), near.stats()
    selector.register(near)
    writing = world.far.start(traffic.send_sizes, far, [MiB])
    assert selector.select() == [near]
    assert fingerprint(near.recv(timeout=0)) == fingerprint(payload(MiB))
    writing.result()
    assert gained(near, before, "rdma_bytes_received") == MiB - 1


def test_a_sender_that_dies_with_an_offer_open_is_lost(world):
    victim = world.spawn()
    near, far = support.dial_in(world, victim, window=WINDOW, read_ahead=0, peer_timeout=world.peer_timeout)
    until_by_rdma(victim, far, world.near, near)
    victim.start(traffic.send_sizes, far, [MiB])
    assert near.next_size() == MiB
    time.sleep(world.moment)
    victim.process.kill()
    with pytest.raises(bw.PeerLost):
        near.recv()


@pytest.mark.parametrize("bounded", ["sender", "reader"])
def test_past_max_rc_pairs_a_connection_goes_on_over_datagrams(world, bounded):
    options = {"sender": {}, "reader": {}, bounded: {"max_rc_pairs": 1}}
    ours, theirs = (
        world.near.endpoint(window=WINDOW, **options["sender"]),
        world.far.endpoint(**options["reader"]),
    )
    listener = theirs.listen()
    first, second = (
        (world.near.own(ours.connect(listener.address)), world.far.accept(listener)) for _ in "12"
    )
    until_by_rdma(world.near, first[0], world.far, first[1])
    transfer(world.near, second[0], world.far, second[1], [4 * WINDOW] * 2)
    wait_until(lambda: second[0].stats()["rc_refused"], world.patience)
    assert second[0].stats()["rdma_bytes_sent"] == 0
    assert (ours if bounded == "sender" else theirs).stats()["rc_pairs"] == 1
    for end in first:
        end.close()
    until_by_rdma(world.near, second[0], world.far, second[1])


def test_without_memory_to_pin_long_messages_go_as_datagrams(world):
    user = world.spawn()
    user.run(support.limit_pinning, 8 * MiB)
    near, far = support.dial_in(world, user, window=WINDOW)
    until_by_rdma(world.near, near, user, far)
    until_by_rdma(user, far, world.near, near)
    pinned = user.run(support.pinned)
    user.run(support.limit_pinning, pinned + 300 * KiB)
    before = far.stats()
    transfer(user, far, world.near, near, [MiB])
    transfer(world.near, near, user, far, [MiB])
    assert min(gained(far, before, "rdma_bytes_sent"), gained(far, before, "rdma_bytes_received")) > 0.9 * MiB

    user.run(support.limit_pinning, pinned)
    before = far.stats()
    transfer(user, far, world.near, near, [MiB])
    transfer(world.near, near, user, far, [MiB])
    assert gained(far, before, "rdma_bytes_sent") == gained(far, before, "rdma_bytes_received") == 0
    assert gained(far, before, "failed_registrations") >= 2
