"""Long messages over a TCP socket beside UDP. Whatever happens to that socket, they arrive."""

import contextlib
import itertools
import time

import pytest

import burstwire as bw
from tests.support import traffic, usage
from tests.support.peer import PATIENCE, wait_until
from tests.support.traffic import MiB, fingerprint, payload

MESSAGES = [payload(6 * MiB + 5, seed) for seed in range(3)]
EITHER_WAY = pytest.mark.parametrize("encrypt", [False, True], ids=["clear", "encrypted"])
RESET = """
    add table inet firewall
    add chain inet firewall input { type filter hook input priority 0; }
    add rule inet firewall input meta l4proto tcp reject with tcp reset
"""
FAULTS = {
    "dropped": lambda host: host.drop("meta l4proto tcp"),
    "reset": lambda host: host.run("nft", "-f", "-", input=RESET),
    "large packets dropped": lambda host: host.drop("meta l4proto tcp meta length > 200"),
}


class Hosts:
    def __init__(self, namespaces, stack, **options):
        (self.near, self.far), self.endpoints = namespaces, []
        for namespace in namespaces:
            with namespace.entered():
                self.endpoints.append(bw.Endpoint("*:7000", secret="correct horse battery staple", **options))
            stack.callback(self.endpoints[-1]._runtime.abort)
        self.listener = self.endpoints[1].listen()

    def pair(self):
        dialled = self.endpoints[0].connect(f"{self.far.ipv4}:7000")
        assert dialled.transport == "udp"
        return dialled, self.listener.accept(timeout=PATIENCE)

    def count(self, name):
        return [endpoint.stats()[name] for endpoint in self.endpoints]


@pytest.fixture
def hosts(veth):
    with contextlib.ExitStack() as stack:
        yield lambda **options: Hosts(veth(), stack, **options)


def carry(sender, receiver, messages=MESSAGES):
    for message in messages:
        transfer = sender.isend(message)
        assert fingerprint(receiver.recv(timeout=PATIENCE)) == fingerprint(message)
        transfer.wait(timeout=PATIENCE)


def carry_until_on_lane(sender, receiver):
    before = sender.stats()["lane_bytes_sent"]
    wait_until(lambda: carry(sender, receiver) or sender.stats()["lane_bytes_sent"] > before)


@EITHER_WAY
@pytest.mark.parametrize("first", ["client", "listener"])
def test_one_socket_serves_both_directions_and_goes_with_the_connection(hosts, encrypt, first):
    hosts = hosts(encrypt=encrypt)
    ends = hosts.pair()[:: 1 if first == "client" else -1]
    carry_until_on_lane(*ends)
    carry_until_on_lane(*ends[::-1])
    assert hosts.count("tcp_lanes") == [1, 1]
    assert ends[0].stats()["lane_bytes_sent"] == ends[1].stats()["lane_bytes_received"]
    descriptors = usage.descriptors()
    for end in ends:
        end.close()
    wait_until(lambda: usage.descriptors() == descriptors - 2)
    assert hosts.count("tcp_lanes") == hosts.count("tcp_forged") == [0, 0]


@EITHER_WAY
def test_a_message_of_many_parts_arrives_whole(hosts, encrypt):
    sender, receiver = hosts(encrypt=encrypt).pair()
    carry_until_on_lane(sender, receiver)
    parts = [payload(size, size) for size in traffic.mixed_sizes(3000, 100_000)]
    transfer = receiver.irecv()
    sender.send_parts(parts, timeout=PATIENCE)
    assert fingerprint(transfer.wait(timeout=PATIENCE)) == fingerprint(b"".join(parts))


def test_messages_within_the_window_open_no_socket(hosts):
    hosts = hosts()
    carry(*hosts.pair(), [payload(4 * MiB)] * 20)
    assert hosts.count("tcp_lanes") == hosts.count("tcp_sockets") == [0, 0]


def test_asking_for_udp_opens_no_socket(hosts):
    hosts = hosts(transport="udp")
    hosts.far.drop("meta l4proto tcp")
    carry(*hosts.pair())
    assert hosts.far.counters()["dropped"] == 0


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("has_lane", [False, True], ids=["from the start", "later"])
def test_messages_arrive_where_tcp_does_not_get_through(hosts, fault, has_lane):
    hosts = hosts()
    sender, receiver = hosts.pair()
    if has_lane:
        carry_until_on_lane(sender, receiver)
    FAULTS[fault](hosts.far)
    before = receiver.stats()["lane_bytes_received"]
    carry(sender, receiver)
    carry(receiver, sender)
    traffic.exchange(sender, receiver)
    assert receiver.stats()["lane_bytes_received"] == before
    assert hosts.count("connections_lost") == [0, 0]


def test_a_lane_that_was_reset_comes_back(hosts):
    hosts = hosts()
    sender, receiver = hosts.pair()
    carry_until_on_lane(sender, receiver)
    FAULTS["reset"](hosts.near)
    carry(sender, receiver)
    hosts.near.run("nft", "flush", "ruleset")
    carry_until_on_lane(sender, receiver)


@EITHER_WAY
def test_withdrawn_sends_and_receives_that_give_up_leave_the_rest_intact(hosts, encrypt):
    hosts = hosts(encrypt=encrypt)
    sender, receiver = hosts.pair()
    buffer = bytearray(len(MESSAGES[0]))
    for number, message in zip(range(60), itertools.cycle(MESSAGES)):
        if number % 10 == 0:
            carry_until_on_lane(sender, receiver)
        other = message[1:]
        receiving, doomed = receiver.irecv_into(buffer), sender.isend(other)
        time.sleep(number % 6 * 3e-4)
        expected = [message] if doomed.cancel() else [other, message]
        sending = sender.isend(message)
        time.sleep(number % 5 * 3e-4)
        received = [] if receiving.cancel() else [bytes(buffer[: receiving.wait()])]
        received += [traffic.recv_in_slices(receiver, 0.001) for _ in expected[len(received) :]]
        assert [*map(fingerprint, received)] == [*map(fingerprint, expected)]
        sending.wait(timeout=PATIENCE)
    assert hosts.count("tcp_forged") == [0, 0]


def test_an_endpoint_has_few_lanes_and_closes_idle_ones(hosts):
    hosts = hosts(window="256KiB")
    pairs = [hosts.pair() for _ in range(70)]
    for _ in range(3):
        for pair in pairs:
            carry(*pair, [MESSAGES[0][:MiB]])
    assert 0 < max(hosts.count("tcp_lanes")) <= 64
    wait_until(lambda: hosts.count("tcp_lanes") == [0, 0])
    carry_until_on_lane(*pairs[-1])


def test_a_send_that_times_out_on_a_stalled_lane_leaves_the_next_ones_to_datagrams(hosts):
    hosts = hosts()
    sender, receiver = hosts.pair()
    carry_until_on_lane(sender, receiver)
    FAULTS["large packets dropped"](hosts.far)
    with pytest.raises(bw.Timeout):
        sender.send(MESSAGES[0], timeout=0.4)
    dropped = hosts.far.counters()["dropped"]
    carry(sender, receiver)
    assert (sender.stats()["lane_declined"], hosts.far.counters()["dropped"]) == (1, dropped)


def test_a_payload_that_looks_like_the_end_of_an_offer_is_no_sign_of_deadlock(hosts, caplog):
    sender, receiver = hosts(window="64KiB").pair()
    receiver.send((7).to_bytes(8, "little"))
    traffic.fill(sender, 1024, timeout=3)
    assert "both ends" not in caplog.text
