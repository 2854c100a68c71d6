"""The UD queue pair, and the ways in which a connection gets onto it."""

import contextlib
import errno
import os
import subprocess

import pytest

import burstwire as bw
from tests.rdma.device import support
from tests.support import traffic
from tests.support.peer import wait_until
from tests.support.traffic import KiB, MiB, exchange, payload

in_the_lab = pytest.mark.skipif(
    "LAB_LINK" not in os.environ, reason="it knows Soft-RoCE, or changes the link"
)


def test_a_stream_has_one_completion_for_each_burst(world):
    ours, listener = world.near.endpoint(tx_burst=20, ib_mtu=1024), world.far.listen()
    near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
    support.transfer(world.near, near, world.far, far, [100 * KiB] * 10)
    stats = ours.stats()
    assert stats["posts"] > 1000
    assert stats["posts"] / 22 < stats["completions"] < stats["posts"] / 18
    assert stats["failed_posts"] == stats["failed_completions"] == stats["ud_restarts"] == 0


@pytest.mark.parametrize("max_inline", [0, 128])
def test_short_sends_are_inline_as_far_as_allowed(world, max_inline):
    endpoint = world.near.endpoint("ib://", max_inline=max_inline)
    listener = endpoint.listen()
    exchange(world.far.connect(listener.address), world.near.accept(listener))
    assert (endpoint.stats()["inlined"] > 0) == (max_inline > 0)


def test_the_smallest_ring_still_carries_everything(world):
    near, far = world.pair(qp_size=2)
    support.transfer(world.near, near, world.far, far, [0, 1, 5000, 100 * KiB])
    exchange(near, far)


def test_200_connections_share_one_queue_pair(world):
    def is_ud(pair):
        return pair["type"] == "UD"

    before = sum(map(is_ud, support.resources("qp")))
    ours, listener = world.near.endpoint(), world.far.listen()
    address, pinned = listener.address, support.pinned()
    serving = world.far.start(traffic.serve_echo, listener, 200)
    clients = [world.near.own(ours.connect(address)) for _ in range(200)]
    for number, client in enumerate(clients):
        client.send(b"%d" % number)
    assert [client.recv() for client in clients] == [b"%d" % number for number in range(200)]
    serving.result()
    assert {client.transport for client in clients} == {"verbs"}
    # Endpoints of earlier tests may still be closing.
    assert 1 <= sum(map(is_ud, support.resources("qp"))) <= before + 1
    assert support.pinned() <= pinned
    stats = ours.stats()
    assert (stats["connections"], stats["address_handles"], stats["rc_pairs"]) == (200, 1, 0)


def test_both_ends_take_the_smaller_mtu(world):
    listener = world.far.listen(ib_mtu=512)
    near, far = world.near.connect(listener.address), world.far.accept(listener)
    support.transfer(world.near, near, world.far, far, [5000])
    assert near.mtu == far.mtu == near.limits.mtu == far.limits.mtu == 512


@in_the_lab
def test_the_device_caps_the_limits(world):
    limits = world.near.endpoint(max_inline=4096).limits
    assert (limits.ib_device, limits.ib_port, limits.gid_index, limits.pkey) == ("rxe0", 1, 1, 0xFFFF)
    assert (limits.max_transfer_size, limits.ib_mtu) == (8 * MiB, 4096)
    assert 0 < limits.max_inline < 4096


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("ib_device", "absent0", "absent0"),
        ("ib_port", 200, "no port 200"),
        ("gid_index", 250, "index 250"),
        ("pkey", 0x7ABC, "partition 0x7abc"),
    ],
)
def test_a_port_that_is_not_there_is_named(world, option, value, words):
    listener = world.far.listen(transport="auto")
    with pytest.raises(bw.Unreachable, match=words):
        world.near.connect(listener.address, **{option: value})
    with pytest.raises(OSError, match=words) as caught:
        world.near.listen("ib://", **{option: value})
    assert caught.value.errno == errno.ENODEV
    near = world.near.connect(listener.address, transport="auto", **{option: value})
    assert words in near.stats()["passed_over"]["verbs"]
    exchange(near, world.far.accept(listener))


def test_an_ib_address_needs_no_udp(world):
    question, answer = payload(512, 1), payload(512, 2)
    ours = world.near.endpoint("ib://")
    listener = world.far.listen("ib://*:0/7", on_request=lambda request: answer)
    assert listener.address.startswith("ib://")
    assert listener.address.endswith("/7")
    near = world.near.own(ours.connect(listener.address, private_data=question))
    far = world.far.accept(listener)
    assert (near.transport, near.private_data) == ("verbs", answer)
    assert (far.peer, far.private_data) == (ours.address, question)
    assert "socket_buffer" not in ours.stats()
    exchange(near, far)
    with pytest.raises(bw.Unreachable, match="no listener"):
        ours.connect(listener.address.removesuffix("/7"))
    with pytest.raises(bw.AuthError):
        world.near.connect(listener.address, secret="another")


def test_listening_on_the_fabric_takes_a_secret_or_consent(world):
    with pytest.raises(bw.ConfigError, match="allow_anonymous"):
        world.near.listen("ib://", secret=None)
    listener = world.near.listen("ib://", secret=None, allow_anonymous=True)
    exchange(world.far.connect(listener.address, secret=None), world.near.accept(listener))


def test_an_endpoint_on_loopback_takes_no_handshake_from_the_fabric(world):
    endpoint = world.near.endpoint("127.0.0.1:0", secret=None)
    listener = endpoint.listen()
    with pytest.raises(bw.Unreachable, match="loopback"):
        world.far.connect(str(support.fabric_of(endpoint).address.route), secret=None)
    exchange(world.far.connect(listener.address, secret=None), world.near.accept(listener))


def test_auto_probes_the_fabric_and_falls_back_with_a_reason(world):
    ours, theirs = world.near.endpoint(transport="auto"), world.far.endpoint(transport="auto")
    support.as_if_on_another_host(ours)
    listener = ours.listen()
    far, near = world.far.own(theirs.connect(listener.address)), world.near.accept(listener)
    assert far.transport == near.transport == "verbs"

    # From here on the listener gives the address of a queue pair that is gone.
    with world.near.endpoint("ib://") as gone:
        fabric = support.fabric_of(ours)
        fabric.address = fabric.address._replace(route=gone._runtime.route)
    for _ in range(2):
        far, near = world.far.own(theirs.connect(listener.address)), world.near.accept(listener)
        assert far.transport == near.transport == "udp"
        assert "answered no probe" in far.stats()["passed_over"]["verbs"]
        assert "fabric" in near.stats()["passed_over"]["verbs"]
        exchange(near, far)
    assert theirs.stats()["probes_failed"] == 1
    with pytest.raises(bw.Unreachable, match="answered no probe"):
        world.far.connect(listener.address, retries=4, reply_time=world.moment / 2)
    wait_until(lambda: ours.stats()["handshakes"] == 0, world.patience)
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=0)


def test_a_memlock_limit_of_64_kib_gives_a_fallback_or_an_error_that_names_it(world):
    user, endpoint = world.spawn(), world.near.endpoint(transport="auto")
    support.as_if_on_another_host(endpoint)
    listener = endpoint.listen()
    user.run(support.limit_pinning, 64 * KiB)
    far = user.run(bw.connect, listener.address, **world.options | {"transport": "auto"})
    assert far.transport == "udp"
    assert "RLIMIT_MEMLOCK" in far.stats()["passed_over"]["verbs"]
    exchange(world.near.accept(listener), far)
    with pytest.raises(bw.Unreachable, match=r"RLIMIT_MEMLOCK.* 64 KiB.*ulimit -l"):
        user.run(bw.connect, listener.address, **world.options)


def test_a_forked_child_and_a_closed_endpoint_hold_no_descriptor_of_the_device(world):
    def held():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return sum("infiniband" in link for link in links)

    def held_by_a_child():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os._exit(held())

    fresh, listener = world.spawn(), world.near.listen(window=support.WINDOW)
    endpoint = fresh.run(bw.Endpoint, world.address, **world.options)
    far, near = endpoint.connect(listener.address), world.near.accept(listener)
    support.until_by_rdma(fresh, far, world.near, near)
    assert fresh.run(held) == 3
    assert fresh.run(held_by_a_child) == 0
    support.until_by_rdma(fresh, far, world.near, near)
    endpoint.close()
    assert fresh.run(held) == 0


@in_the_lab
def test_a_port_that_goes_down_ends_in_a_clear_error_and_can_come_back(world):
    ours, theirs = world.near.endpoint(), world.far.endpoint()
    listener = theirs.listen()
    near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
    exchange(near, far)
    waiting = world.near.start(near.recv)
    subprocess.check_call(["ip", "link", "set", os.environ["LAB_LINK"], "down"])
    try:
        for call in (waiting.result, far.recv):
            with pytest.raises(bw.PeerLost, match=r"rxe0 port 1 .* down"):
                call()
        with pytest.raises(bw.Unreachable, match=r"rxe0 port 1 .* down"):
            ours.connect(listener.address)
        local = world.far.listen("127.0.0.1:0", transport="auto")
        exchange(world.near.connect(local.address, transport="auto"), world.far.accept(local))
    finally:
        subprocess.check_call(["ip", "link", "set", os.environ["LAB_LINK"], "up"])
    wait_until(lambda: support.is_up(ours) and world.far.run(support.is_up, theirs), world.patience)
    exchange(world.near.own(ours.connect(listener.address)), world.far.accept(listener))


@in_the_lab
def test_an_address_that_is_removed_and_added_is_found_at_its_new_index(world):
    def change(verb):
        subprocess.check_call(["ip", "address", verb, "10.78.0.1/24", "dev", os.environ["LAB_LINK"]])

    def index():
        with contextlib.suppress(OSError), bw.Endpoint("ib://10.78.0.1:0") as endpoint:
            return endpoint.limits.gid_index

    change("add")
    try:
        wait_until(index, world.patience)
        ours = world.near.endpoint("ib://10.78.0.1:0", window=support.WINDOW)
        listener = world.far.listen("ib://", window=support.WINDOW)
        near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
        exchange(near, far)
        change("delete")
        with pytest.raises(bw.PeerLost, match=r"no longer has the address 10\.78\.0\.1"):
            near.recv()
        change("add")
        wait_until(lambda: support.is_up(ours), world.patience)
        assert index() != ours.limits.gid_index
        near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
        support.until_by_rdma(world.far, far, world.near, near)
    finally:
        change("delete")
