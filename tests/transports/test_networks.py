"""UDP as a citizen of a real network: beside TCP, beside absent hosts, and behind NATs."""

import contextlib
import socket
import struct
import threading

import pytest

import burstwire as bw
from tests.scenarios.test_hosts import SO_NO_CHECK, udp_sockets
from tests.support.peer import PATIENCE, wait_until
from tests.support.traffic import MiB, exchange

OPTIONS = {"secret": "between namespaces", "transport": "udp"}


@pytest.fixture
def endpoint():
    """Opens endpoints of this process, each in a namespace."""
    with contextlib.ExitStack() as stack:

        def open_in(namespace, **options):
            with namespace.entered():
                opened = bw.Endpoint(f"{namespace.ipv4}:0", **OPTIONS | options)
            stack.enter_context(opened)
            return opened

        yield open_in


def pair(client, listener):
    return client.connect(listener.address, timeout=PATIENCE), listener.accept(timeout=PATIENCE)


def test_an_echo_on_each_of_many_connections_takes_few_packets(isolated, endpoint):
    near, far = (endpoint(isolated, socket_buffer=212992) for _ in range(2))
    listener = far.listen()
    pairs = [pair(near, listener) for _ in range(2000)]
    before = near.stats()["packets_sent"]
    for client, _ in pairs:
        client.send(bytes(100))
    for _, server in pairs:
        server.send(server.recv(timeout=PATIENCE))
    assert all(client.recv(timeout=PATIENCE) == bytes(100) for client, _ in pairs)
    assert near.stats()["packets_sent"] - before < 6 * len(pairs)


def test_a_sender_slows_down_to_the_rate_of_a_policer(veth, endpoint):
    a, b = veth(offloads=False)
    client, server = pair(endpoint(a), endpoint(b).listen())
    b.drop("limit rate over 4 mbytes/second burst 64 kbytes")

    def transfer(size):
        sending = client.isend(bytes(size))
        assert len(server.recv(timeout=PATIENCE)) == size
        sending.wait(timeout=PATIENCE)
        return b.counters()

    # The policer starts with a second of credit.
    before, after = transfer(7 * MiB), transfer(5 * MiB)
    assert after["dropped"] - before["dropped"] < 0.1 * (after["arrived"] - before["arrived"])


def test_dialling_absent_hosts_leaves_room_for_a_live_one(veth, endpoint):
    a, b = veth()
    near, listener = endpoint(a, socket_buffer=212992, reply_time="1ms"), endpoint(b).listen()
    client, server = pair(near, listener)

    def dial(number):
        with contextlib.suppress(bw.Error):
            near.connect(f"10.77.0.{10 + number}:7000")

    threads = [threading.Thread(target=dial, args=(number,)) for number in range(100)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: near.stats()["handshake_retries"] > 700)
        unsent = int(a.run("ss", "-Huan").split()[2])
        assert 0 < unsent < 0.7 * 2 * 212992
        assert near.stats()["withheld"] > 0
        exchange(client, server)
        exchange(*pair(near, listener))
    finally:
        near.close()
        for thread in threads:
            thread.join()


def test_icmp_errors_from_another_host_do_not_stop_trains(veth, endpoint):
    a, b = veth()
    b.add_address("10.77.0.3/24")
    chain = "type filter hook input priority 0; ip daddr 10.77.0.3 reject with icmp type prot-unreachable;"
    b.run("nft", "-f", "-", input=f"table ip firewall {{ chain input {{ {chain} }}; }}")
    b.run("sysctl", "-w", "net.ipv4.icmp_ratemask=0")
    near = endpoint(a, reply_time="1ms", backoff_cap="1ms")
    client, server = pair(near, endpoint(b).listen())
    for _ in range(30):
        sending, receiving = client.isend(bytes(8 * MiB)), server.irecv()
        with pytest.raises((bw.Unreachable, bw.Timeout)):
            near.connect("10.77.0.3:7000", timeout=0.005)
        assert len(receiving.wait(timeout=PATIENCE)) == 8 * MiB
        sending.wait(timeout=PATIENCE)
    assert near.stats()["undelivered"] >= 10
    stats = near.stats()
    assert (stats["udp_segment"], stats["hosts_without_gso"]) == (1, 0)


def test_a_route_that_refuses_trains_stops_them_for_its_host_alone(veth, endpoint):
    a, b = veth()
    near = endpoint(a)
    client, server = pair(near, endpoint(b).listen())
    for each in udp_sockets():
        if "{}:{}".format(*each.getsockname()) == near.address:
            # The kernel refuses to segment for a socket that sends no checksums.
            each.setsockopt(socket.SOL_SOCKET, SO_NO_CHECK, 1)
    client.send(bytes(MiB))
    assert server.recv(timeout=PATIENCE) == bytes(MiB)
    stats = near.stats()
    assert (stats["udp_segment"], stats["hosts_without_gso"]) == (1, 1)


def forget_mappings(namespace):
    """As `conntrack -F`."""
    with namespace.entered(), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12) as netlink:
        netlink.send(struct.pack("IHHII", 20, 0x102, 5, 1, 0) + bytes(4))
        assert netlink.recv(99)[16:20] == bytes(4)


def masquerade(namespace, outside):
    rule = f"type nat hook postrouting priority 100; meta l4proto udp snat to {outside};"
    namespace.run("nft", "-f", "-", input=f"flush ruleset\ntable ip nat {{ chain out {{ {rule} }}; }}")


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("speaker", ["client", "server"])
def test_connections_outlive_new_ports_and_addresses_from_a_nat(veth, endpoint, encrypt, speaker):
    a, b = veth()
    a.add_address("10.77.0.3/24")
    masquerade(a, f"{a.ipv4}:20000")
    near, far = (endpoint(end, encrypt=encrypt, peer_timeout=4) for end in (a, b))
    listener = far.listen()
    pairs = [pair(near, listener) for _ in range(2)]
    for outside in (f"{a.ipv4}:20001", "10.77.0.3:20002"):
        masquerade(a, outside)
        forget_mappings(a)
        for ends in pairs:
            exchange(*ends if speaker == "client" else ends[::-1])
    assert far.stats()["peers_moved"] == 2


def test_a_connect_that_waits_gets_through_a_port_mapping_that_comes_late(veth, endpoint):
    a, b = veth()
    listener = endpoint(b).listen()
    chain = "type nat hook prerouting priority -100; udp dport 9 dnat to 10.77.0.2:10;"
    b.run("nft", "-f", "-", input=f"table ip nat {{ chain pre {{ {chain} }}; }}")
    with a.entered():
        with pytest.raises(bw.Unreachable):
            bw.connect(f"{b.ipv4}:7000", **OPTIONS, backoff_cap="50ms")
        b.run("nft", f"add rule ip nat pre udp dport 7000 dnat to {listener.address}")
        client = bw.connect(f"{b.ipv4}:7000", wait=True, timeout=PATIENCE, **OPTIONS, backoff_cap="50ms")
    with client:
        exchange(client, listener.accept(timeout=PATIENCE))
