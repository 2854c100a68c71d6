"""UDP between two hosts: network namespaces joined by a veth pair, with faults made by nftables."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
import threading

import pytest

import burstwire as bw
from tests.support import needs, traffic
from tests.support.peer import wait_until
from tests.support.traffic import GiB, MiB, exchange, payload

SECRET = "between namespaces"

#: What IP and UDP add to a datagram.
HEADERS_V4, HEADERS_V6 = 28, 48


class Hosts:
    """A process in each of two namespaces. `a` dials and `b` listens."""

    def __init__(self, a, b, spawn):
        self.a, self.b = a, b
        self.client, self.server = (spawn(end.command(), env={"BURSTWIRE_SECRET": SECRET}) for end in (a, b))

    def connect(self, address=None, **options):
        listener = self.server.run(bw.listen, address or f"{self.b.ipv4}:0", **options)
        return self.client.run(bw.connect, listener.address), listener.accept()

    def transfer(self, client, server, sizes):
        """Send `sizes` each way at once."""
        ends = [(self.client, client), (self.server, server)]
        steps = (traffic.send_sizes, traffic.expect_sizes)
        for job in [process.start(step, conn, sizes) for process, conn in ends for step in steps]:
            job.result(90)


@pytest.fixture
def hosts(veth, spawn):
    return lambda **options: Hosts(*veth(**options), spawn)


@contextlib.contextmanager
def command(namespace, *args):
    argv = namespace.command(sys.executable, "-m", "burstwire", *args)
    with subprocess.Popen(argv, env=os.environ | {"BURSTWIRE_SECRET": SECRET}) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def roomy_folder(tmp_path):
    needs.require(shutil.disk_usage(tmp_path).free > 2.5 * GiB, f"needs 2.5 GiB free in {tmp_path}")
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.timeout(400)
def test_a_file_of_1_gib_crosses_at_5_percent_loss(veth, roomy_folder):
    original, copy, digest = roomy_folder / "original", roomy_folder / "copy", hashlib.sha256()
    block = bytearray(payload(MiB))
    with original.open("wb") as file:
        for number in range(1025):
            # An odd length, so that the file's blocks line up with nothing in the protocol.
            piece = b"%7d" % number + block
            file.write(piece)
            digest.update(piece)
    a, b = veth(offloads=False)
    for end in (a, b):
        end.drop_randomly(0.05)

    with command(b, "recv", f"{b.ipv4}:7000", "-o", copy) as receiver:
        wait_until(lambda: b.run("ss", "-Hlun", "sport = :7000") or receiver.poll() is not None)
        with command(a, "send", original, f"{b.ipv4}:7000") as sender:
            assert sender.wait() == 0
        assert receiver.wait(60) == 0

    with copy.open("rb") as file:
        assert hashlib.file_digest(file, "sha256").hexdigest() == digest.hexdigest()
    assert b.counters()["arrived"] > GiB // 1500, "the data crossed in trains, which the rule drops as one"
    for end in (a, b):
        counters = end.counters()
        assert counters["dropped"] / counters["arrived"] == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("offloads", [True, False], ids=["offloads", "plain"])
def test_auto_takes_udp_and_the_whole_mtu(hosts, offloads):
    net = hosts(offloads=offloads)
    client, server = net.connect()
    net.transfer(client, server, [*traffic.mixed_sizes(100, MiB), 10 * MiB])
    assert client.transport == server.transport == "udp"
    assert client.stats()["passed_over"]["shm"]
    assert client.mtu == server.mtu == 1500 - HEADERS_V4


@pytest.mark.parametrize("mtus", [(9000, 1400), (1400, 9000), (9000, 9000)], ids=str)
def test_both_ends_use_the_smaller_mtu(hosts, mtus):
    net = hosts(mtu=mtus, offloads=False)
    client, server = net.connect()
    net.transfer(client, server, [100, 5000, 4 * MiB])
    wait_until(lambda: client.mtu == server.mtu == min(mtus) - HEADERS_V4)


def test_one_end_may_cap_the_mtu(hosts):
    net = hosts(offloads=False)
    client, server = net.connect(mtu=1200)
    net.b.drop_larger_than(1200 + HEADERS_V4)
    net.transfer(client, server, [4 * MiB])
    assert client.mtu == server.mtu == 1200
    assert net.b.counters()["dropped"] == 0


def test_a_black_hole_for_large_packets_from_the_start(hosts):
    net = hosts(offloads=False)
    for end in (net.a, net.b):
        end.drop_larger_than(1280)
    client, server = net.connect()
    net.transfer(client, server, [1, 1300, 8 * MiB])
    assert max(client.mtu, server.mtu) <= 1280 - HEADERS_V4


def test_a_black_hole_for_large_packets_in_mid_stream(hosts):
    net = hosts(offloads=False)
    client, server = net.connect()
    # Packets are certainly in flight when the hole opens: the stream runs until it is told to stop.
    stop = net.client.run(threading.Event)

    def write():
        count = 0
        while not stop.is_set():
            client.send(traffic.numbered(count, MiB))
            count += 1
        client.shutdown()
        return count

    def read():
        return [message == traffic.numbered(number, MiB) for number, message in enumerate(server)]

    writing, reading = net.client.start(write), net.server.start(read)
    wait_until(lambda: client.mtu == 1500 - HEADERS_V4 and server.stats()["messages_received"] > 2)
    for end in (net.a, net.b):
        end.drop_larger_than(1280)
    before = client.stats()["messages_sent"]
    wait_until(lambda: server.stats()["messages_received"] > before + 8 or reading.done())
    stop.set()
    assert reading.result() == [True] * writing.result()
    assert net.b.counters()["dropped"] > 0
    assert client.mtu <= 1280 - HEADERS_V4


def test_random_loss_does_not_shrink_the_mtu(hosts):
    net = hosts(offloads=False)
    client, server = net.connect()
    net.transfer(client, server, [MiB])
    wait_until(lambda: client.mtu == server.mtu == 1500 - HEADERS_V4)
    for end in (net.a, net.b):
        end.drop_randomly(0.05)
    for _ in range(8):
        net.transfer(client, server, [1400] * 20 + [2 * MiB])
        assert client.mtu == server.mtu == 1500 - HEADERS_V4
    assert net.b.counters()["dropped"] > 100


@pytest.mark.parametrize(
    ("wildcard", "second"),
    [("0.0.0.0", "10.77.0.3"), ("[::]", "10.77.0.3"), ("[::]", "fd77::3")],
    ids=["v4", "v4-on-dual-stack", "v6"],
)
def test_a_wildcard_listener_answers_from_the_address_dialled(hosts, wildcard, second):
    net = hosts()
    v6 = ":" in second
    net.b.add_address(f"{second}/{64 if v6 else 24}")
    listener = net.server.run(bw.listen, f"{wildcard}:7000")
    for ip in (net.b.ipv6 if v6 else net.b.ipv4, second):
        # As a stateful firewall would.
        net.a.drop(f"{'ip6' if v6 else 'ip'} saddr != {ip}")
        address = f"[{ip}]:7000" if v6 else f"{ip}:7000"
        endpoint = net.client.run(bw.Endpoint, f"[{net.a.ipv6}]:0" if v6 else f"{net.a.ipv4}:0")
        client, server = endpoint.connect(address), listener.accept()
        net.transfer(client, server, [1, MiB])
        assert client.peer == address
        net.a.heal()


def test_one_endpoint_dials_both_addresses_of_a_wildcard_listener(hosts):
    net = hosts()
    net.b.add_address("10.77.0.3/24")
    listener = net.server.run(bw.listen, "0.0.0.0:7000")
    addresses = [f"{net.b.ipv4}:7000", "10.77.0.3:7000"]
    pairs = [(net.client.run(bw.connect, address), listener.accept()) for address in addresses]
    for address, (client, server) in zip(addresses, pairs, strict=True):
        exchange(client, server)
        assert client.peer == address


def test_ipv6(hosts):
    net = hosts(offloads=False)
    net.b.drop_randomly(0.01)
    client, server = net.connect(f"[{net.b.ipv6}]:0")
    net.transfer(client, server, [0, 1452, 8 * MiB])
    assert client.peer.startswith(f"[{net.b.ipv6}]:")
    assert server.peer.startswith(f"[{net.a.ipv6}]:")
    wait_until(lambda: client.mtu == server.mtu == 1500 - HEADERS_V6)
