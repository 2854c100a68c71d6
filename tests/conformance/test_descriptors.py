"""`fileno()` is readable for as long as `recv`, `accept` or `select` would return or raise at once."""

import gc
import os
import select

import pytest

import burstwire as bw
from tests.support import traffic
from tests.support.peer import wait_until
from tests.support.traffic import GiB, KiB, exchange, fingerprint, payload
from tests.support.world import REAL

WINDOW = 64 * KiB
LONG = 8 * WINDOW


def readable(fd, within=0):
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    events = dict(poller.poll(within * 1000)).get(fd, 0)
    assert not events & select.POLLNVAL, "the descriptor is closed"
    return bool(events & select.POLLIN)


def is_open(fd):
    return os.path.lexists(f"/proc/self/fd/{fd}")


@pytest.fixture(params=["connection", "listener", "selector"])
def idle(request, world):
    """Each kind of object that has a descriptor, with nothing to report."""
    makers = {"connection": lambda: world.pair()[0], "listener": world.near.listen}
    return makers.get(request.param, world.near.selector)()


def test_the_first_call_makes_the_descriptor(idle):
    gc.collect()
    # The listing includes a descriptor of its own, which is closed by the time it returns.
    before = [int(fd) for fd in os.listdir("/proc/self/fd") if is_open(fd)]
    fd = idle.fileno()
    assert fd not in before
    assert idle.fileno() == fd
    assert not os.get_inheritable(fd)
    assert not readable(fd)


def test_closing_wakes_whoever_waits_on_the_descriptor(world, idle):
    fd = idle.fileno()
    waiting = world.near.start(readable, fd, world.patience)
    assert not waiting.done(world.moment)
    idle.close()
    assert waiting.result()
    assert readable(fd)
    with pytest.raises(ValueError, match="closed"):
        idle.fileno()


def test_the_descriptor_of_a_closed_connection_lasts_until_it_is_dropped(world):
    near = world.near.endpoint().connect(world.far.listen().address)
    fd = near.fileno()
    near.close()
    world.pause()
    assert readable(fd)
    del near
    wait_until(lambda: not is_open(fd), world.patience)


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_closed_tells_of_this_end_only(pair, ending):
    near, far = pair
    near.shutdown()
    far.close()
    assert list(near) == []
    assert near.closed is False
    getattr(near, ending)()
    assert near.closed is True


def test_a_selector_says_whether_it_is_closed(world):
    with world.near.selector() as selector:
        assert selector.closed is False
    assert selector.closed is True


def test_a_connection_is_readable_until_it_is_drained(world, pair):
    near, far = pair
    far.send_many([b"one", b""])
    far.flush()
    fd = near.fileno()
    assert readable(fd, world.patience)
    for message in (b"one", b""):
        assert near.next_size(timeout=0) == len(message)
        assert readable(fd)
        assert near.recv(timeout=0) == message
    assert not readable(fd)
    assert not readable(fd, world.moment)


@pytest.mark.parametrize("call", ["recv", "recv_into", "recv_many", "irecv"])
def test_each_message_makes_it_readable_and_each_receive_clears_it(world, pair, call):
    near, far = pair
    receive = {
        "recv": lambda: len(near.recv(timeout=0)),
        "recv_into": lambda: near.recv_into(bytearray(10), timeout=0),
        "recv_many": lambda: len(near.recv_many(10, timeout=0)[0]),
        "irecv": lambda: len(near.irecv().wait()),
    }[call]
    fd, echoing = near.fileno(), world.far.start(traffic.echo, far)
    for _ in range(world.scaled(100)):
        near.send(b"ping")
        assert readable(fd, world.patience)
        assert receive() == 4
        assert not readable(fd)
    near.shutdown()
    echoing.result()


@pytest.mark.parametrize("read_ahead", [0, GiB])
def test_readable_means_that_a_whole_message_is_there(world, read_ahead):
    near, far = world.pair(window=WINDOW, read_ahead=read_ahead)
    sizes = [LONG, LONG, *traffic.mixed_sizes(world.scaled(100), LONG)]
    fd, writing = near.fileno(), world.far.start(traffic.send_sizes, far, sizes)
    for seed, size in enumerate(sizes):
        assert readable(fd, world.patience)
        assert fingerprint(near.recv(timeout=0)) == fingerprint(payload(size, seed)), f"message {seed}"
    assert not readable(fd)
    writing.result()


def test_sending_and_a_message_that_a_transfer_took_leave_it_unreadable(world, pair):
    near, far = pair
    fd, transfer = near.fileno(), near.irecv()
    near.send(b"question")
    near.flush()
    assert not readable(fd, world.moment)
    far.send(b"answer")
    assert transfer.wait() == b"answer"
    assert not readable(fd)


def test_a_blocking_receive_still_wakes(world, pair):
    near, far = pair
    fd, waiting = near.fileno(), world.near.start(near.recv)
    assert not waiting.done(world.moment)
    far.send(b"wake")
    assert waiting.result() == b"wake"
    assert not readable(fd)


@pytest.mark.parametrize(
    ("ending", "error"), [("shutdown", bw.Closed), ("close", bw.Closed), ("abort", bw.PeerLost)]
)
def test_the_end_of_a_stream_stays_readable(world, pair, ending, error):
    near, far = pair
    fd = near.fileno()
    getattr(far, ending)()
    assert readable(fd, world.patience)
    for _ in range(2):
        with pytest.raises(error):
            near.recv(timeout=0)
        assert readable(fd)


@pytest.mark.transports(*REAL)
def test_the_death_of_the_peer_makes_it_readable(world):
    victim = world.spawn()
    near, far = world.pair(server=victim, peer_timeout=world.peer_timeout)
    fd = near.fileno()
    exchange(near, far)
    victim.process.kill()
    assert readable(fd, world.patience)
    with pytest.raises(bw.PeerLost):
        near.recv(timeout=0)


def test_a_listener_is_readable_while_a_connection_waits(world):
    listener = world.near.listen()
    fd = listener.fileno()
    for _ in range(2):
        world.far.connect(listener.address)
    for _ in range(2):
        assert readable(fd, world.patience)
        world.near.own(listener.accept(timeout=0))
    assert not readable(fd)


def test_a_selector_is_readable_while_a_member_is_ready(world):
    selector, listener = world.near.selector(), world.near.listen()
    pairs = [world.pair(window=WINDOW, read_ahead=0) for _ in range(2)]
    fd = selector.fileno()
    for member in (listener, *(near for near, _ in pairs)):
        selector.register(member)
    for (near, far), size in zip(pairs, (8, LONG), strict=True):
        assert not readable(fd)
        writing = world.far.start(traffic.send_sizes, far, [size])
        assert readable(fd, world.patience)
        assert selector.select(timeout=0) == [near]
        assert readable(fd)
        assert fingerprint(near.recv(timeout=0)) == fingerprint(payload(size))
        writing.result()
    assert not readable(fd)
    world.far.connect(listener.address)
    assert readable(fd, world.patience)
    assert selector.select(timeout=0) == [listener]
    world.near.own(listener.accept(timeout=0))
    assert not readable(fd)


def test_a_selector_and_its_member_each_have_their_own_descriptor(world, pair):
    near, far = pair
    selector = world.near.selector()
    own, shared = near.fileno(), selector.fileno()
    far.send(b"x")
    assert readable(own, world.patience)
    assert not readable(shared)
    selector.register(near)
    assert readable(shared, world.patience)
    selector.unregister(near)
    assert not readable(shared)
    assert readable(own)
