"""Exits, signals, fork and the use of the CPU."""

import gc
import os
import subprocess
import sys
import threading
import time

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support import traffic, usage
from tests.support.peer import ROOT, wait_until
from tests.support.traffic import GiB, KiB, MiB, exchange, numbered
from tests.support.world import heavy


def script(source, *args):
    argv = [sys.executable, "-X", "faulthandler", "-c", source, *map(str, args)]
    return subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("size", [1, 3 * MiB, 20 * MiB, heavy(GiB)])
@pytest.mark.parametrize("ending", ["conn.close()", "pass", "del conn"], ids=["close", "exit", "drop"])
def test_a_late_reader_gets_the_last_message(world, size, ending):
    listener = world.near.listen()
    source = f"""if True:
        import burstwire as bw
        from tests.support import traffic
        conn = bw.connect({listener.address!r}, **{world.options!r})
        traffic.send_sizes(conn, [{size}])
        {ending}
    """
    with script(source) as sender:
        try:
            if size < 4 * MiB:  # It fits the window, so the sender is gone before the reader starts.
                sender.wait(world.patience)
            near = world.near.own(listener.accept(timeout=world.patience))
            world.pause()
            traffic.expect_sizes(near, [size])
            with pytest.raises(bw.Closed):
                near.recv()
            assert sender.communicate(timeout=world.patience) == ("", "")
            assert sender.returncode == 0
        finally:
            sender.kill()


def test_an_exception_in_the_main_thread_ends_the_process_quietly(world):
    listener = world.near.listen()
    source = f"""if True:
        import threading, time
        import burstwire as bw
        conns = [bw.connect({listener.address!r}, **{world.options!r}) for _ in range(3)]
        own, selector = bw.listen("127.0.0.1:0"), bw.Selector()
        selector.register(conns[2])
        for call in (conns[0].recv, lambda: conns[1].recv_into(bytearray(9)), own.accept, selector.select):
            threading.Thread(target=call, daemon=True).start()
        time.sleep(0.2)
        print(time.monotonic())
        raise RuntimeError("the program's own fault")
    """
    with script(source) as process:
        try:
            raised_at, errors = process.communicate(timeout=world.patience)
        finally:
            process.kill()
    assert process.returncode == 1
    assert errors.count("Traceback") == 1, errors
    assert errors.startswith("Traceback")
    assert errors.endswith("RuntimeError: the program's own fault\n")
    # Well short of `peer_timeout`, which is what a wait at exit would take.
    assert time.monotonic() - float(raised_at) < 5


@pytest.mark.transports("udp", "tcp")
def test_an_exit_with_a_frozen_peer_has_a_deadline(world):
    sender = world.spawn()
    conn, _ = world.pair(client=sender, peer_timeout=1)
    world.far.process.stop()
    conn.send(bytes(MiB))
    started = time.monotonic()
    sender.process.begin_exit()
    assert sender.process.wait() == 0
    assert time.monotonic() - started < 5


def test_ctrl_c_from_outside_in_a_process_with_other_threads(world):
    side = world.spawn()
    (near, far), (other_near, other_far) = world.pair(server=side), world.pair(server=side)
    bystander = side.start(other_far.recv)
    for _ in range(3):
        waiting = side.process.start_in_main(lambda: (far.send(b"waiting"), far.recv()))
        assert near.recv() == b"waiting"
        world.pause()
        side.process.interrupt()
        with pytest.raises(KeyboardInterrupt):
            waiting.result(3)
    exchange(near, far)
    other_near.send(b"undisturbed")
    assert bystander.result() == b"undisturbed"


def test_children_forked_in_mid_traffic_leave_the_parent_unharmed(world):
    side = world.spawn()
    near, far = world.pair(server=side)
    listener = world.near.listen()
    address, options = listener.address, world.options

    def fork():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        status = 1
        try:
            with pytest.raises(InvalidState):
                far.send(b"from the child")
            bw.connect(address, **options).send(b"new")
            gc.collect()
            status = 0
        finally:
            # A normal exit, which runs the inherited exit handlers and destructors.
            sys.exit(status)

    def talk():
        while not stop.is_set():
            traffic.round_trips(near, 20)
            traffic.round_trips(near, 1, 300 * KiB)
        near.shutdown()

    stop = threading.Event()
    echoing, talking = side.start(traffic.echo, far), world.near.start(talk)
    try:
        for _ in range(10):
            assert side.run(fork) == 0
            assert list(world.near.accept(listener)) == [b"new"]
    finally:
        stop.set()
    talking.result()
    assert echoing.result() > 0


def test_a_forked_child_does_not_keep_its_dead_parents_port(world):
    side = world.spawn()
    address = side.listen().address
    parent = side.process.pid

    def fork():
        ready, done = os.pipe()
        if os.fork() == 0:
            os.write(done, b"x")
            # Outlive the parent by a little.
            while os.getppid() == parent:
                time.sleep(0.01)
            time.sleep(2)
            os._exit(0)
        os.read(ready, 1)

    side.run(fork)
    side.process.kill()
    assert world.near.listen(address).address == address


def test_an_idle_process_and_a_trickle_cost_little(world):
    one, two = world.spawn(), world.spawn()
    client, server = world.pair(client=one, server=two)
    exchange(client, server)
    reading = two.start(traffic.expect_numbered, server, 300)

    def trickle():
        for number in range(300):
            client.send(numbered(number))
            time.sleep(0.005)

    world.pause()
    idle = [side.start(usage.cpu_share, time.sleep, 2) for side in (one, two)]
    assert max(job.result() for job in idle) < 0.01
    busy = [one.start(usage.cpu_share, trickle), two.start(usage.cpu_share, time.sleep, 1.5)]
    assert max(job.result() for job in busy) < 0.10
    reading.result()


@pytest.mark.parametrize("cores", [2, 1])
def test_busy_pairs_that_outnumber_the_cores_all_make_progress(world, cores):
    count, allowed = 4 * cores, sorted(os.sched_getaffinity(0))[:cores]
    sides = [(world.spawn(), world.spawn()) for _ in range(count)]
    for side in (side for both in sides for side in both):
        side.run(os.sched_setaffinity, 0, allowed)
    pairs = [world.pair(client=one, server=two) for one, two in sides]
    echoes = [two.start(traffic.echo, server) for (_, two), (_, server) in zip(sides, pairs, strict=True)]

    # A spin that lasted a whole time slice would need minutes for this.
    def talk(conn):
        traffic.round_trips(conn, 5000)
        conn.shutdown()

    for job in [one.start(talk, client) for (one, _), (client, _) in zip(sides, pairs, strict=True)]:
        job.result()
    assert [job.result() for job in echoes] == [5000] * count


@pytest.mark.parametrize("closed", ["close", "abort", "endpoint"])
def test_closing_under_threads_that_send_and_receive(world, closed):
    listener = world.far.listen(window=256 * KiB)

    def repeat(call, *args):
        while True:
            call(*args)

    for _ in range(5):
        endpoint = world.near.endpoint()
        near, far = endpoint.connect(listener.address), world.far.accept(listener)
        remote = [world.far.start(repeat, far.recv), world.far.start(repeat, far.send, bytes(100 * KiB))]
        calls = [(near.send, b"x"), (near.send, bytes(MiB)), (near.recv,), (near.recv_into, bytearray(MiB))]
        local = [world.near.start(repeat, *call) for call in calls]
        wait_until(lambda near=near: near.stats()["messages_received"] > 10)
        {"close": near.close, "abort": near.abort, "endpoint": endpoint.close}[closed]()
        for job in local:
            with pytest.raises(InvalidState):
                job.result(5)
        for job in remote:
            with pytest.raises((bw.Closed, bw.BrokenPipe, bw.PeerLost)):
                job.result()
