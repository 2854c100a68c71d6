"""The first message between two ranks, which makes their link. Of five ranks, 1 and 4 begin with none."""

import logging.handlers
import resource
import sys
import time

import pytest

import burstwire as bw
from burstwire.cm.table import State
from tests.group.conftest import over_udp
from tests.support.groups import failure
from tests.support.peer import wait_until


def on(ranks, rank, function, *args):
    return ranks.run(function, *args, ranks=[rank])[0]


def lacks_link(group, rank):
    return group._mesh.native.lacks_link(rank)


def lose_one_message(group):
    manager, lost = group._mesh.runtime.manager, []
    handle = manager.handle
    manager.handle = lambda event, now: handle(event, now) if lost else lost.append(event)


def delay_handshakes(group):
    """The handshakes that others begin stop short of their end. Returns a function that lets them go on."""
    runtime, delayed = group._mesh.runtime, []
    feed = runtime.manager._feed

    def delay(session, *args):
        return delayed.append((session, *args)) if session.state is State.REP_SENT else feed(session, *args)

    def go_on(now):
        del runtime.manager._feed
        for args in delayed:
            feed(*args)

    runtime.manager._feed = delay
    return lambda: runtime.driver.submit(go_on)


def has_dialled(group, rank):
    return rank in group._mesh._unlinked or not lacks_link(group, rank)


@pytest.fixture
def options():
    return {}


@pytest.fixture
def five(ranks, options):
    five = ranks(5, **options)
    for rank in range(5):
        wait_until(lambda rank=rank: not on(five, rank, lacks_link, (rank + 1) % 5))
    wait_until(lambda: not any(five.run(lambda group: group._mesh.runtime.manager.handshakes)))
    assert [on(five, rank, lacks_link, 4) for rank in range(4)] == [False, True, False, False]
    return five


@over_udp
def test_a_link_is_dialled_again_if_its_first_request_is_lost(five):
    # A timer that is left from the joining would wake the dialling rank too.
    wait_until(lambda: not on(five, 1, lambda group: group._mesh.runtime.manager._timers))
    on(five, 4, lose_one_message)
    [sending] = five.start(lambda group: group.send(b"hello", 4), ranks=[1])
    # Rank 4 would dial too, if it were receiving.
    wait_until(lambda: not on(five, 4, lacks_link, 1))
    assert on(five, 4, lambda group: group.recv_into(bytearray(5), 1)) == (5, 1)
    sending.result()


@over_udp
@pytest.mark.parametrize("own_link", ["is refused", "ends first"])
def test_the_message_of_a_rank_that_has_left_arrives_by_a_link_that_is_late(five, own_link):
    def start_gather(group):
        transfer = group.gather(out := bytearray(5), bytes([4]), 4, async_op=True)
        wait_until(lambda: has_dialled(group, 1))
        return transfer, lambda: out

    go_on = on(five, 4, delay_handshakes)
    five.run(lambda group: group.gather(None, bytes([group.rank]), 4), ranks=range(4))
    wait_until(lambda: not on(five, 1, lacks_link, 4))
    if own_link == "is refused":
        on(five, 1, bw.Group.close)
        gathering, gathered = on(five, 4, start_gather)
    else:
        gathering, gathered = on(five, 4, start_gather)
        wait_until(lambda: not on(five, 4, lacks_link, 1))
        on(five, 1, bw.Group.close)
        wait_until(lambda: gathering.done() or on(five, 4, lacks_link, 1))
    go_on()
    gathering.wait()
    assert gathered() == bytes(range(5))
    assert on(five, 4, failure, bw.Group.recv_into, bytearray(5), 1)[::2] == ("PeerLost", [1])


@over_udp
def test_two_ranks_give_each_other_up_if_the_link_that_one_writes_to_was_never_taken_up(five):
    def drop_first_link(group):
        backlog = group._mesh._listener._backlog

        def abort(connection):
            del backlog.established
            backlog.failed(None)
            connection.abort()

        backlog.established = abort

    go_on = on(five, 4, delay_handshakes)
    on(five, 1, drop_first_link)
    on(five, 1, lambda group: group.send(b"hello", 4))
    wait_until(lambda: not on(five, 1, lacks_link, 4))
    receiving = on(five, 4, lambda group: group.irecv_into(bytearray(5), 1))
    wait_until(lambda: on(five, 4, has_dialled, 1))
    go_on()
    assert receiving.wait() == (5, 1)
    for rank, other in (4, 1), (1, 4):
        assert on(five, rank, failure, bw.Group.recv_into, bytearray(5), other)[::2] == ("PeerLost", [other])


@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize("length", [5, 100_000], ids=["from close", "from send"])
def test_a_message_for_a_rank_that_cannot_be_dialled_is_an_error_that_says_why(five, length):
    def send_without_descriptors(group):
        # The first message for the log then has to open a file too.
        del sys.modules["logging"]
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        group.send(bytes(length), 4)
        group.close()

    kind, text, lost = on(five, 1, failure, send_without_descriptors)
    assert (kind, lost) == ("PeerLost", [4])
    assert "cannot be reached" in text
    assert "Too many open files" in text


@over_udp
def test_a_collectives_message_for_a_rank_that_was_never_reached_is_logged(five):
    def send_to_the_root(group):
        logging.getLogger("burstwire").addHandler(log := logging.handlers.BufferingHandler(10))
        group.gather(None, b"1", 4)
        group.close()
        wait_until(lambda: log.buffer)
        return log.buffer[0].getMessage()

    on(five, 4, bw.Group.close)
    assert "its messages for rank 4 were not delivered: cannot connect" in on(five, 1, send_to_the_root)


@over_udp
def test_a_cancelled_send_to_a_rank_that_has_left_is_no_loss(five):
    on(five, 4, bw.Group.close)
    assert on(five, 1, lambda group: (group.isend(bytes(100_000), 4).cancel(), group.close())) == (True, None)


@over_udp
def test_a_send_fails_as_soon_as_the_link_has_ended(five):
    on(five, 1, lambda group: setattr(group._mesh, "_give_up_unlinked", lambda now: None))
    wait_until(lambda: not on(five, 2, lacks_link, 1))
    on(five, 2, bw.Group.close)
    wait_until(lambda: on(five, 1, lacks_link, 2))
    assert on(five, 1, failure, bw.Group.send, b"hello", 2)[::2] == ("PeerLost", [2])


@over_udp
@pytest.mark.parametrize("options", [{"peer_timeout": 3}])
def test_a_handshake_that_never_ends_hides_a_rank_that_has_left_only_for_peer_timeout(five):
    on(five, 4, delay_handshakes)
    on(five, 1, lambda group: group.gather(None, b"1", 4))
    wait_until(lambda: not on(five, 1, lacks_link, 4))
    on(five, 1, bw.Group.close)
    assert on(five, 4, failure, bw.Group.recv_into, bytearray(5), 1)[::2] == ("PeerLost", [1])


@over_udp
def test_a_rank_that_has_given_the_sender_up_does_not_pass_for_reached(five):
    on(five, 4, lambda group: group._mesh.native.give_up(1, "as if its dial had timed out"))
    on(five, 1, lambda group: group.send(b"hello", 4))
    assert on(five, 1, failure, bw.Group.close)[::2] == ("PeerLost", [4])


@over_udp
def test_a_process_that_ends_by_an_exception_delivers_what_waits_for_a_link(five):
    five.processes[4].stop()
    on(five, 1, lambda group: group.send(b"hello", 4))
    five.processes[1].interrupt()
    # Time enough for an exit that does not wait.
    time.sleep(0.3)
    five.processes[4].resume()
    assert five.processes[1].wait() != 0
    assert on(five, 4, lambda group: group.recv_into(bytearray(5), 1)) == (5, 1)


@over_udp
@pytest.mark.parametrize("options", [{"peer_timeout": 600}])
def test_a_process_that_ends_by_an_exception_does_not_wait_for_a_rank_that_it_only_receives_from(five):
    five.processes[4].stop()
    on(five, 1, failure, lambda group: group.recv_into(bytearray(5), 4, timeout=0.3))
    five.processes[1].interrupt()
    assert five.processes[1].wait() != 0
