"""A close succeeds only if the other ranks hold what was sent. A loss with no caller to tell is logged."""

import os
import select
import threading

import pytest

import burstwire as bw
from tests.group.conftest import over_udp
from tests.support import groups
from tests.support.groups import failure
from tests.support.peer import Process, wait_until

between_hosts = pytest.mark.parametrize("transport", ["udp", "tcp"])
each_call = pytest.mark.parametrize(
    "call",
    [lambda group: group.send(bytes(60_000), 1), lambda group: group.broadcast(bytearray(60_000), 0)],
    ids=["send", "broadcast"],
)


def split(group):
    groups.subgroup = group.split(0)


def send_and_close(group, timeout=None):
    for _ in range(12):
        group.send(bytes(60_000), 1)
    group.close(timeout=timeout)


@between_hosts
@pytest.mark.parametrize("which", ["the last group", "a subgroup"])
def test_close_times_out_while_a_receiver_is_stopped(ranks, which):
    def close_twice(group):
        group = groups.subgroup if which == "a subgroup" else group
        return failure(group, send_and_close, 0.1)[0], group.close()

    pair = ranks(2)
    if which == "a subgroup":
        pair.run(split)
    pair.processes[1].stop()
    assert pair.run(close_twice, ranks=[0]) == [("Timeout", None)]


@between_hosts
@pytest.mark.parametrize("fate", ["is killed", "goes on"])
def test_close_waits_to_learn_what_becomes_of_a_stopped_receiver(ranks, fate):
    def receive(group):
        return [group.recv_into(bytearray(60_000), 0) for _ in range(12)]

    pair = ranks(2)
    pair.processes[1].stop()
    closing = pair.processes[0].start(groups.on_group, send_and_close)
    pair.run(lambda group: wait_until(lambda: group.closed), ranks=[0])
    if fate == "is killed":
        pair.processes[1].kill()
        with pytest.raises(bw.PeerLost, match="lost rank 1: it may have died"):
            closing.result()
    else:
        pair.processes[1].resume()
        closing.result()
        assert pair.run(receive, ranks=[1]) == [[(60_000, 0)] * 12]


@over_udp
def test_the_last_close_waits_for_a_subgroup_that_was_dropped_and_frees_the_port(ranks):
    def send_and_drop(group):
        groups.subgroup.send(b"hello", 1)
        del groups.subgroup
        address = group._mesh.runtime.address
        assert failure(group, lambda group: group.close(timeout=0.1))[0] == "Timeout"
        bw.listen(address).close()

    pair = ranks(2)
    pair.run(split)
    pair.processes[1].stop()
    pair.run(send_and_drop, ranks=[0])


@over_udp
@pytest.mark.parametrize("end", [bw.Group.close, bw.Group.abort])
def test_the_transfer_of_a_dropped_subgroup_outlives_the_last_group(ranks, end):
    def start_and_drop(group):
        groups.subgroup.isend(bytes(100_000), 1)
        del groups.subgroup
        end(group)

    pair = ranks(2)
    pair.run(split)
    pair.run(start_and_drop, ranks=[0])
    assert pair.run(lambda _: groups.subgroup.recv_into(bytearray(100_000), 0), ranks=[1]) == [(100_000, 0)]


@over_udp
@each_call
def test_an_abort_fails_the_close_that_another_thread_waits_in(ranks, call):
    pair = ranks(2)
    pair.processes[1].stop()
    closing = pair.processes[0].start(groups.on_group, lambda group: (call(group), group.close()))
    pair.run(lambda group: wait_until(lambda: group.closed), ranks=[0])
    assert pair.run(failure, lambda group: group.close(timeout=0.5), ranks=[0])[0][0] == "Timeout"
    with pytest.raises(ValueError, match="aborted before its close had finished"):
        closing.result()


@pytest.mark.parametrize("transport", ["auto"])
def test_a_rank_that_dies_after_it_has_answered_has_lost_nothing(ranks):
    def ask_and_answer(group):
        if group.rank == 0:
            group.send(b"?", 1)
        group.recv_into(bytearray(1))
        if group.rank == 1:
            group.send(b"!", 0)

    pair = ranks(2)
    pair.run(ask_and_answer)
    pair.processes[1].kill()
    pair.run(lambda group: (wait_until(lambda: not group.stats()["links"]), group.close()), ranks=[0])


@pytest.mark.parametrize("transport", ["auto"])
def test_a_send_to_a_rank_that_is_dead_but_not_yet_missed_is_a_loss(ranks):
    def kill_and_send(group, pid):
        process = os.pidfd_open(pid)
        os.kill(pid, 9)
        select.select([process], [], [])
        send_and_close(group)

    pair = ranks(2)
    assert pair.run(failure, kill_and_send, pair.processes[1].pid, ranks=[0])[0][::2] == ("PeerLost", [1])


@over_udp
@each_call
def test_ctrl_c_ends_the_wait_for_a_stopped_rank(ranks, call):
    def interrupted(group):
        call(group)
        threading.Thread(target=lambda: (wait_until(lambda: group.closed), os.kill(os.getpid(), 2))).start()
        with pytest.raises(KeyboardInterrupt):
            group.close()

    pair = ranks(2, peer_timeout=600)
    pair.processes[1].stop()
    pair.run(interrupted, ranks=[0])
    pair.processes[0].begin_exit()
    assert pair.processes[0].wait() == 0


@over_udp
def test_close_raises_for_a_failed_send_that_nobody_has_waited_for(ranks):
    pair = ranks(2)
    pair.run(lambda group: group.isend(bytes(100_000), 1).done(), ranks=[0])
    pair.run(bw.Group.close, ranks=[1])
    assert pair.run(failure, bw.Group.close, ranks=[0])[0][::2] == ("PeerLost", [1])


@over_udp
def test_what_is_cancelled_neither_counts_as_a_loss_nor_hides_one(ranks):
    def start(group):
        assert group.isend(bytes(100_000), 1).cancel()
        groups.subgroup.send(b"hello", 1)

    def finish(group):
        wait_until(lambda: not group.stats()["links"])
        assert group.isend(b"late", 1).cancel()
        assert groups.subgroup.irecv_into(bytearray(5), 1).cancel()
        return group.close(), failure(groups.subgroup, bw.Group.close)[::2]

    pair = ranks(2)
    pair.run(split)
    pair.processes[1].stop()
    pair.run(start, ranks=[0])
    pair.processes[1].kill()
    assert pair.run(finish, ranks=[0]) == [(None, ("PeerLost", [1]))]


@over_udp
@pytest.mark.parametrize("end", [Process.begin_exit, Process.interrupt])
def test_a_loss_is_logged_if_the_exit_closes_the_group(capfd, ranks, end):
    pair = ranks(2)
    pair.processes[1].stop()
    pair.run(lambda group: group.send(b"hello", 1), ranks=[0])
    end(pair.processes[0])
    pair.processes[1].kill()
    pair.processes[0].wait()
    assert "which would have raised: rank 0 of 2: lost rank 1: it may have died" in capfd.readouterr().err
