"""Shared memory when its set-up goes wrong, and what counts as a sign of life on it."""

import errno
import os
import resource
import subprocess
import time
from pathlib import Path

import pytest

import burstwire as bw
from tests.support import seccomp, usage
from tests.support.peer import wait_until
from tests.support.traffic import exchange


def limit(name, soft):
    resource.setrlimit(name, (soft, resource.getrlimit(name)[1]))


def starve_before_establishing(name, soft):
    """The listener runs out of something after its reply has left."""
    from burstwire.cm import manager, table

    perform = manager._PERFORM[table.Action.ESTABLISH]
    manager._PERFORM[table.Action.ESTABLISH] = lambda *args: (limit(name, soft()), perform(*args))


def free_descriptors(count):
    """The limit that leaves so many."""
    taken = [os.dup(0) for _ in range(count + 1)]
    for descriptor in taken:
        os.close(descriptor)
    return taken[-1]


@pytest.mark.parametrize("free", range(4))
def test_a_listener_out_of_descriptors_still_gets_what_was_flushed(spawn, free):
    server = spawn()
    listener = server.run(bw.listen, "127.0.0.1:0")
    server.run(starve_before_establishing, resource.RLIMIT_NOFILE, lambda: free_descriptors(free))
    with bw.connect(listener.address) as near, bw.Selector() as selector:
        near.send(b"precious")
        near.flush()
        far = listener.accept(timeout=server.patience)
        assert (far.transport, far.recv()) == ("shm", b"precious")
        # It cannot tell yet whether the client is alive.
        with pytest.raises(bw.Timeout):
            far.send(b"too early", timeout=0.05)
        selector.register(near)
        reply = server.start(far.send, b"reply")
        server.run(limit, resource.RLIMIT_NOFILE, 1000)
        reply.result()
        assert selector.select(timeout=server.patience) == [near]
        assert near.recv() == b"reply"


@pytest.mark.parametrize("free", range(6))
@pytest.mark.parametrize("starved", ["listener", "client"])
def test_with_few_descriptors_a_connection_works_on_some_transport(spawn, starved, free):
    side = spawn()
    with bw.Endpoint("127.0.0.1:0") as ours:
        theirs = side.run(bw.Endpoint, "127.0.0.1:0")
        server, client = (theirs, ours) if starved == "listener" else (ours, theirs)
        listener = server.listen()
        side.run(lambda: limit(resource.RLIMIT_NOFILE, free_descriptors(free)))
        one, other = client.connect(listener.address), listener.accept(timeout=side.patience)
        assert one.transport == other.transport == ("shm" if free >= 5 else one.transport)
        exchange(one, other)


@pytest.mark.skipif(not seccomp.SUPPORTED, reason="the system call numbers are not known here")
def test_a_client_that_cannot_post_its_parcel_falls_back_even_if_its_rtu_is_lost(spawn):
    def lose_rtu():
        from burstwire.cm import manager, table

        manager._PERFORM[table.Action.SEND_RTU] = lambda *args: None

    client = spawn()
    client.run(seccomp.refuse, "sendmsg", errno.EPERM)
    client.run(lose_rtu)
    with bw.listen("127.0.0.1:0") as listener:
        far = client.run(bw.connect, listener.address)
        far.send(b"first")
        with listener.accept(timeout=client.patience) as near:
            assert (near.transport, far.transport, near.recv()) == ("udp", "udp", b"first")
            exchange(near, far)


def test_peers_cost_no_descriptors_and_cannot_write_the_life_word(spawn):
    with bw.listen("127.0.0.1:0") as listener:
        peers = [spawn() for _ in range(3)]
        before = usage.descriptors()
        ends = [(peer.run(bw.connect, listener.address), listener.accept()) for peer in peers]
        assert usage.descriptors() <= before
        mappings = [line.split() for line in Path(f"/proc/{peers[0].pid}/maps").read_text().splitlines()]
        # Its own life word, both ready sets and the segment; and our life word.
        assert sorted(line[1] for line in mappings if "/memfd:burstwire" in line) == ["r--s"] + ["rw-s"] * 4
        for far, near in ends:
            exchange(far, near)
            near.close()


@pytest.mark.parametrize("busy", ["sends", "reads"])
def test_any_traffic_counts_as_life(spawn, isolated, busy):
    """No keepalive gets through here, as with a peer that is throttled."""
    watcher, peer = (spawn(isolated.command()) for _ in range(2))
    listener = watcher.run(bw.listen, "127.0.0.1:0", peer_timeout=1.5)
    theirs = peer.run(bw.connect, listener.address, peer_timeout=3600)
    ours = listener.accept()
    ours.send_many([b"x"] * 1000)
    subprocess.run([*isolated.command(), "ip", "link", "set", "lo", "down"], check=True)
    end = time.monotonic() + 2
    while time.monotonic() < end:
        theirs.send(b"x") if busy == "sends" else theirs.recv()
        time.sleep(0.02)
    ours.send(b"still there")

    def is_lost():
        try:
            ours.send(b"")
        except bw.PeerLost as error:
            return "silent" in str(error)

    wait_until(is_lost)


def test_with_no_spin_time_a_receive_gives_its_core_up(spawn):
    """A reply comes within a microsecond, so even the briefest spin would catch nearly every one."""

    def switches():
        used = resource.getrusage(resource.RUSAGE_THREAD)
        return used.ru_nvcsw + used.ru_nivcsw

    def echo(conn):
        for message in conn:
            conn.send(message)

    server, count = spawn(), 20_000
    listener = server.run(bw.listen, "127.0.0.1:0", spin_time=0)
    with bw.connect(listener.address, spin_time=0) as conn:
        server.start(echo, listener.accept(timeout=server.patience))
        before = switches()
        for _ in range(count):
            conn.send(b"ping")
            conn.recv()
        assert switches() - before > count / 100
