"""What real adapters do and Soft-RoCE does not, against a stand-in libibverbs. Each test has a process."""

import ctypes
import inspect
import mmap
import os
import types

import pytest

import burstwire as bw
from burstwire import sa
from burstwire._transports.verbs import fabric
from tests.rdma import stand_in
from tests.rdma.device import support
from tests.rdma.device.support import WINDOW
from tests.support import needs, peer
from tests.support.peer import wait_until
from tests.support.traffic import MiB, exchange, payload

STARTS = ["127.0.0.1:0", "ib://"]
HERE = peer.Local()


@pytest.fixture(scope="module")
def library_folder(tmp_path_factory):
    needs.require_tool("cc")
    needs.require(os.path.exists("/usr/include/infiniband/verbs.h"), "needs libibverbs-dev")
    stand_in.build(folder := tmp_path_factory.mktemp("stand_in"))
    return folder


@pytest.fixture
def run(library_folder, spawn):
    return spawn(env={"LD_LIBRARY_PATH": str(library_folder)}).run


def connect(client, listener):
    near, far = client.connect(listener.address, timeout=10), listener.accept(timeout=10)
    assert near.transport == far.transport == "verbs"
    exchange(near, far)
    return near, far


def read_both_ways(near, far):
    support.until_by_rdma(HERE, near, HERE, far)
    support.until_by_rdma(HERE, far, HERE, near)
    assert near.stats()["rdma_failed_reads"] == far.stats()["rdma_failed_reads"] == 0


def test_an_inline_size_that_is_refused_without_errno_is_halved(run):
    @run
    def _():
        a, b = stand_in.roce_pair(max_inline=96)
        client = a.endpoint()
        connect(client, b.endpoint().listen())
        assert client.limits.max_inline == 64


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("returning", ["client", "listener"])
def test_a_peer_that_returns_with_another_mac_address_is_reached(run, start, returning):
    @run
    def _():
        a, b = stand_in.roce_pair()
        stays = a.endpoint(start)
        own_listener = stays.listen()
        for b.mac in (2, 3):
            with b.endpoint(start) as pod:
                connect(*((pod, own_listener) if returning == "client" else (stays, pod.listen())))
        assert (stays.stats()["address_handles"], stays.stats()["probes_failed"]) == (1, 0)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("cannot_reset", [False, True])
def test_verbs_outlives_a_port_that_flaps(run, start, cannot_reset):
    @run
    def _():
        a, b = stand_in.roce_pair(cannot_reset=cannot_reset)
        ours, theirs = a.endpoint(start), b.endpoint(start)
        own_listener, their_listener = ours.listen(), theirs.listen()
        for _ in range(2):
            (near, _far), before = connect(ours, their_listener), own_listener.address
            a.down = True
            a.announce(stand_in.PORT_ERR)
            with pytest.raises(bw.PeerLost, match=r"a port 1 .* down"):
                near.recv(timeout=10)
            a.down = False
            a.announce(stand_in.PORT_ACTIVE)
            wait_until(lambda: support.is_up(ours))
            assert (own_listener.address != before) == (cannot_reset and start == "ib://")
            assert own_listener.address == ours.address
            connect(theirs, own_listener)
        connect(ours, their_listener)


@pytest.mark.parametrize("cannot_reset", [False, True])
def test_a_failed_send_ends_connections_only_if_the_queue_pair_is_replaced(run, cannot_reset):
    @run
    def _():
        a, b = stand_in.roce_pair(cannot_reset=cannot_reset)
        ours, listener = a.endpoint(), b.endpoint().listen()
        near, far = connect(ours, listener)
        a.fail_next_send = True
        if cannot_reset:
            with pytest.raises(bw.PeerLost, match="cannot reset a queue pair"):
                near.send(b"lost"), near.recv(timeout=10)
        else:
            exchange(near, far)
        connect(ours, listener)
        assert ours.stats()["ud_restarts"] == 1


@pytest.mark.parametrize(("asked", "chosen"), [(0, 0x8001), (0x8002, 0x8002), (2, 0x8002)])
def test_the_partition_is_the_first_of_full_membership_or_the_one_asked_for(run, asked, chosen):
    @run
    def _():
        a, b = stand_in.infiniband_pair(pkeys=(0x7FFF, 0, 0x8001, 0x8002))
        client = a.endpoint(pkey=asked, window=WINDOW)
        read_both_ways(*connect(client, b.endpoint(pkey=chosen, window=WINDOW).listen()))
        assert client.limits.pkey == chosen


def test_a_partition_is_followed_through_the_table_and_its_loss_is_named(run):
    @run
    def _():
        a, b = stand_in.infiniband_pair(pkeys=(0x7FFF, 0x8001))
        with pytest.raises(OSError, match=r"a port 1 is not in the partition 0x8005 .*0x7fff, 0x8001"):
            a.endpoint("ib://", pkey=0x8005)
        client = a.endpoint()
        near, far = connect(client, b.endpoint().listen())
        a.pkeys = (0x7FFF, 0x8002, 0x8001)
        a.announce(stand_in.PKEY_CHANGE)
        exchange(near, far)
        a.pkeys = (0x7FFF, 0x8002)
        a.announce(stand_in.PKEY_CHANGE)
        with pytest.raises(bw.PeerLost, match="not in the partition 0x8001"):
            near.recv(timeout=10)


def administer(**fields):
    """Makes every path query give a record with these fields. Returns the options of each resolver."""
    options = []

    def resolver(*args, **kwargs):
        options.append(inspect.signature(real).bind(*args, **kwargs).arguments)
        return types.SimpleNamespace(path=path, close=lambda: None)

    def path(gid, timeout):
        usual = {"dlid": int(gid[-1]), "service_level": 0, "mtu": 4096, "packet_lifetime": 1, "hop_limit": 0}
        return types.SimpleNamespace(**usual | fields)

    real, sa.Resolver = sa.Resolver, resolver
    return options


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("cause", ["client", "listener", "router"])
def test_a_routing_header_goes_where_either_port_or_the_path_needs_one(run, start, cause):
    @run
    def _():
        a, b = stand_in.infiniband_pair()
        a.sr_iov, b.sr_iov, b.behind_router = cause == "client", cause == "listener", cause == "router"
        administer(hop_limit=2 if cause == "router" else 0)
        read_both_ways(*connect(a.endpoint(start, window=WINDOW), b.endpoint(start, window=WINDOW).listen()))


def test_no_routing_header_goes_where_none_is_needed(run):
    @run
    def _():
        a, b = stand_in.infiniband_pair()
        administer(hop_limit=1)
        client, listener = a.endpoint(window=WINDOW), b.endpoint(window=WINDOW).listen()
        read_both_ways(*connect(client, listener))
        assert a.with_grh == b.with_grh == 0


def test_a_listener_that_sends_no_flags_gets_no_routing_header_after_its_reply(run):
    @run
    def _():
        a, b = stand_in.infiniband_pair()
        pack = fabric.UdAddress.pack
        fabric.UdAddress.pack = lambda address: pack(address)[:25]
        near, far = connect(a.endpoint("ib://"), b.endpoint("ib://").listen())
        a.with_grh = a.without_grh = 0
        exchange(near, far)
        assert (a.with_grh, a.without_grh > 0) == (0, True)


@pytest.mark.parametrize("extra", [{}, {"secret": "s"}, {"secret": "s", "encrypt": True}], ids=str)
def test_the_longest_handshake_on_infiniband_fits_1024_bytes(run, extra):
    @run
    def _():
        a, b = stand_in.infiniband_pair()
        listener = b.endpoint("ib://", ib_mtu=1024, **extra).listen(on_request=lambda request: payload(512))
        client = a.endpoint("ib://", ib_mtu=1024, **extra)
        near = client.connect(listener.address, private_data=bytes(512), timeout=10)
        assert (near.private_data, near.encrypted) == (payload(512), "encrypt" in extra)


def test_only_the_devices_that_could_be_chosen_are_opened(run):
    @run
    def _():
        foreign = stand_in.add("a", "fe80::1", node="absent", lid=1)
        first, second = stand_in.add("b", "fe80::2", lid=2), stand_in.add("c", "fe80::3", lid=3)
        assert first.endpoint("ib://", ib_device="").limits.ib_device == "b"
        assert (foreign.opened, second.opened) == (0, 0)
        first.opened = 0
        second.endpoint()
        assert (foreign.opened, first.opened) == (0, 0)


@pytest.mark.parametrize("fork_init_fails", [False, True])
def test_without_copy_on_fork_a_child_keeps_what_lies_beside_a_buffer(run, fork_init_fails):
    @run
    def _():
        stand_in.variable("copies_on_fork").value = False
        stand_in.variable("fork_init_fails").value = fork_init_fails
        a, b = stand_in.roce_pair()
        options = {"window": WINDOW, "read_ahead": 0}
        near, far = connect(a.endpoint(**options), b.endpoint(**options).listen())
        read_both_ways(near, far)
        size, margin = 3 * MiB, 100
        source, target = (mmap.mmap(-1, size + 2 * margin, mmap.MAP_PRIVATE) for _ in "12")
        source[:] = payload(len(source))
        known, before = len(stand_in.regions()), far.stats()["rdma_bytes_received"]
        sending = near.isend(memoryview(source)[margin:-margin])
        wait_until(lambda: len(stand_in.regions()) > known)
        if not (child := os.fork()):
            os._exit(source[0] != payload(len(source))[0])
        assert os.waitpid(child, 0)[1] == 0
        assert far.recv_into(memoryview(target)[margin:-margin], timeout=10) == size
        sending.wait(timeout=10)
        assert target[:] == bytes(margin) + source[margin:-margin] + bytes(margin)
        assert far.stats()["rdma_bytes_received"] - before > size - 2 * mmap.PAGESIZE

        for buffer in source, target:
            base = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            spans = [(start - base, length) for start, length, _ in stand_in.regions()[known:]]
            inside = [(start, start + length) for start, length in spans if 0 <= start < len(buffer)]
            # With no protection at all, the device is given copies only.
            assert bool(inside) != fork_init_fails
            assert all(start >= mmap.PAGESIZE and end <= size for start, end in inside)


@pytest.mark.parametrize(
    ("make_pair", "asked", "level"),
    [
        (stand_in.roce_pair, -1, 0),
        (stand_in.roce_pair, 3, 3),
        (stand_in.infiniband_pair, -1, 5),
        (stand_in.infiniband_pair, 3, 3),
    ],
)
def test_every_packet_has_the_service_level_asked_for_or_else_the_paths(run, make_pair, asked, level):
    @run
    def _():
        a, b = make_pair()
        resolvers, options = administer(service_level=5), {"service_level": asked, "window": WINDOW}
        read_both_ways(*connect(a.endpoint(**options), b.endpoint(**options).listen()))
        assert {a.send_levels, a.read_levels, b.send_levels, b.read_levels} == {1 << level}
        assert [resolver["pkey"] for resolver in resolvers] == ([0xFFFF] if a.lid else [])


def test_all_memory_is_registered_for_relaxed_ordering(run):
    @run
    def _():
        a, b = stand_in.roce_pair()
        read_both_ways(*connect(a.endpoint(window=WINDOW), b.endpoint(window=WINDOW).listen()))
        assert {access & stand_in.RELAXED_ORDERING for *_, access in stand_in.regions()} == {1 << 20}
