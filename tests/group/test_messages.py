"""Tagged messages between two ranks."""

import numpy as np
import pytest

import burstwire as bw
from tests.support.groups import failure


def test_a_message_never_waits_behind_one_with_another_tag(ranks):
    def calls(group):
        lengths = [0, 5, 60_000, 70_000, 20_000_000, 1]
        if group.rank == 0:
            for transfer in [
                group.isend(bytes([tag]) * length, 1, tag) for tag, length in enumerate(lengths)
            ]:
                transfer.wait()
            return
        for tag, length in reversed([*enumerate(lengths)]):
            assert group.recv_into(room := bytearray(length + 3), 0, tag) == (length, 0)
            assert room == bytes([tag]) * length + bytes(3)

    ranks(2).run(calls)


def test_each_sender_keeps_its_order_for_a_receive_from_anybody(ranks):
    def calls(group):
        if group.rank:
            # More than a receiver holds unasked, and of both short and long messages.
            for number in range(300):
                group.send(np.full(20_000 if number % 7 == 0 else 5000, number), 0)
            return None
        seen, room = {1: [], 2: []}, np.zeros(20_000, int)
        for _ in range(600):
            _, src = group.recv_into(room)
            seen[src].append(int(room[0]))
        return seen

    assert ranks(3).run(calls)[0] == {1: [*range(300)], 2: [*range(300)]}


def test_a_timeout_a_cancel_and_a_short_buffer_lose_nothing(ranks):
    def first(group):
        with pytest.raises(bw.Timeout, match="waiting for rank 0 to send a message with tag 0"):
            group.recv_into(bytearray(5), 0, timeout=0.01)
        with pytest.raises(bw.Timeout, match="waiting for any rank to send a message with tag 7"):
            (receive := group.irecv_into(bytearray(5), tag=7)).wait(timeout=0.01)
        assert receive.cancel()
        assert group.irecv_into(bytearray(5), 0).cancel()

    def second(group):
        if group.rank == 0:
            group.send(b"hello", 1)
            return group.send(b"x" * 100_000, 1)
        for message in (b"hello", b"x" * 100_000):
            with pytest.raises(bw.BufferTooSmall):
                group.recv_into(bytearray(4), 0)
            group.recv_into(room := bytearray(len(message)), 0)
            assert room == message

    pair = ranks(2)
    pair.run(first, ranks=[1])
    pair.run(second)


def test_a_subgroup_has_messages_of_its_own(ranks):
    def calls(group):
        with group.split(0, -group.rank) as turned:
            group.send(b"a", 1 - group.rank)
            turned.send(b"b", group.rank)
            turned.recv_into(one := bytearray(1))
            group.recv_into(other := bytearray(1))
            return bytes(one + other)

    assert ranks(2).run(calls) == [b"ba"] * 2


def test_what_was_sent_before_a_close_arrives_and_then_the_sender_is_lost(ranks):
    def send(group):
        group.send(b"last", 1)
        group.close()

    def receive(group):
        group.recv_into(room := bytearray(4), 0)
        return bytes(room), failure(group, lambda group: group.recv_into(room, 0))

    pair = ranks(2)
    pair.run(send, ranks=[0])
    [(message, (kind, _, lost))] = pair.run(receive, ranks=[1])
    assert (message, kind, lost) == (b"last", "PeerLost", [0])


def test_close_ends_after_a_collective_that_was_started_and_frees_its_buffer(ranks):
    def calls(group):
        for last in [False] * 100 + [True]:
            closing = group if last else group.split(0)
            transfer = closing.all_reduce(buffer := bytearray(8), async_op=True)
            closing.close()
            buffer.clear()
            assert transfer.done()

    ranks(2).run(calls)
