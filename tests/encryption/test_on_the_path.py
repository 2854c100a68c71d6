"""What somebody between two encrypting ends can see and do."""

import contextlib
import select
import socket
import struct
import time

import pytest

import burstwire as bw
from tests.support import wire_v1 as wire
from tests.support.peer import PATIENCE, wait_until
from tests.support.relay import Relay
from tests.support.traffic import exchange

PATH_CHALLENGE = 7
OPTIONS = {"secret": "correct horse battery staple", "transport": "udp", "mtu": 1472}
WORDS = {
    name: f"the {name} is nobody's business".encode() for name in ("request", "reply", "refusal", "payload")
}


def on_request(request):
    if request.private_data != WORDS["request"]:
        raise bw.Rejected(WORDS["refusal"].decode())
    return WORDS["reply"]


class Path:
    def __init__(self, stack, **options):
        self.server, self.client = (stack.enter_context(bw.Endpoint(**OPTIONS | options)) for _ in range(2))
        self.listener = self.server.listen(on_request=on_request)
        self.relay = Relay(self.listener.address)

    def pair(self):
        near = self.client.connect(self.relay.address, private_data=WORDS["request"], timeout=PATIENCE)
        return near, self.listener.accept(timeout=PATIENCE)

    def ids(self):
        """The latest connection's, at the client and at the listener."""
        replies = [data for data, _ in self.relay.seen if data[5] == wire.CONTROL and data[16] == wire.REP]
        return struct.unpack_from("<QQ", replies[-1], 19)

    def count(self, name):
        return self.server.stats()[name] + self.client.stats()[name]


@contextlib.contextmanager
def open_path(**options):
    with contextlib.ExitStack() as relay, contextlib.ExitStack() as endpoints:
        path = Path(endpoints, **options)
        relay.enter_context(path.relay)
        yield path


@pytest.fixture
def path():
    with open_path() as path:
        yield path


def plain(kind, id, body):
    rest = struct.pack("<BBHQ", 1, kind, 0, id) + body
    return struct.pack("<I", wire.crc32c(rest)) + rest


def is_sealed(datagram):
    return datagram[4] == 2


@pytest.mark.parametrize(("encrypt", "seen"), [(None, []), (False, list(WORDS))])
def test_a_capture_holds_none_of_the_programs_words(encrypt, seen):
    with open_path(encrypt=encrypt) as path:
        near, far = path.pair()
        for sender, receiver in (near, far), (far, near):
            sender.send(WORDS["payload"] * 5000)
            assert receiver.recv() == WORDS["payload"] * 5000
        with pytest.raises(bw.Rejected, match=WORDS["refusal"].decode()):
            path.client.connect(path.relay.address)
    capture = b"".join(datagram for datagram, _ in path.relay.seen)
    assert [name for name, words in WORDS.items() if words in capture] == seen


def spoil(datagram):
    changed = [datagram[:at] + bytes([datagram[at] ^ 1]) + datagram[at + 1 :] for at in (0, 6, 17, -17, -1)]
    return [*changed, datagram[:-1], datagram[:30]]


def test_changed_cut_and_repeated_packets_are_dropped_and_counted(path):
    near, far = path.pair()
    path.relay.tamper = lambda data, _: [*spoil(data), data, data] if is_sealed(data) else [data]
    for number in range(20):
        near.send(b"%d" % number)
        assert far.recv(timeout=PATIENCE) == b"%d" % number
        far.send(b"")
        assert near.recv(timeout=PATIENCE) == b""
    wait_until(lambda: path.count("forged") >= 40 * 7 and path.count("replayed") >= 40)
    assert path.count("connections_lost") == 0
    assert path.count("malformed") == 0


def test_packets_in_clear_do_nothing(path):
    near, far = path.pair()
    exchange(near, far)
    for is_to_listener, (ours, theirs) in enumerate([path.ids(), path.ids()[::-1]]):
        data = [struct.pack("<QQ", 99, offset) + wire.record(wire.END) for offset in range(0, 200, 8)]
        packets = [plain(wire.DATA, ours, body) for body in data]
        packets += [plain(wire.RESET, ours, bytes(length)) for length in (8, 24)]
        for kind in wire.DREQ, wire.REJ:
            packets.append(plain(wire.CONTROL, 0, wire.message(kind, ours, theirs, {wire.PROOF: bytes(32)})))
        for packet in packets:
            path.relay.inject(packet, is_to_listener)
    wait_until(lambda: path.count("forged") == 2 * (27 + 2))
    exchange(near, far)


def test_no_forged_word_ends_a_handshake_that_the_client_has_finished(path):
    def forge(data, _):
        if data[5] != wire.CONTROL or data[16] != wire.RTU:
            return [data]
        ids = path.ids()[::-1]
        forged = [wire.message(wire.REJ, *ids, fields) for fields in ({}, {21: b""}, {21: bytes(16)})]
        return [*(plain(wire.CONTROL, 0, message) for message in forged), data]

    path.relay.tamper = forge
    exchange(*path.pair())


def test_a_forged_challenge_does_not_turn_encryption_off(path):
    def strip_once(data, _):
        if data[5] != wire.CONTROL or data[16] != wire.CHALLENGE or path.count("challenges") > 1:
            return [data]
        assert data[35:38] == bytes([20, 0, 0])
        return [plain(wire.CONTROL, 0, data[16:35] + data[38:])]

    path.relay.tamper = strip_once
    near, far = path.pair()
    assert (near.encrypted, far.encrypted, far.private_data) == (True, True, WORDS["request"])
    assert path.count("challenges") >= 2


def test_a_client_that_gives_up_frees_the_listener_at_once(path):
    path.relay.tamper = lambda data, _: [] if data[16] == wire.REP else [data]
    with pytest.raises(bw.Timeout):
        path.client.connect(path.relay.address, private_data=WORDS["request"], timeout=0.3)
    path.relay.tamper = lambda data, _: [data]
    wait_until(lambda: path.server.stats()["handshakes"] == 0, 10)
    assert path.count("auth_failures") == 0


def test_an_end_that_has_forgotten_the_connection_can_still_say_so():
    with open_path(peer_timeout=4) as path:
        near, far = path.pair()
        path.relay.tamper = lambda data, _: []
        far.abort()
        wait_until(lambda: any(data[5] == wire.RESET for data, _ in path.relay.seen))
        path.relay.tamper = lambda data, _: [] if data[5] == wire.CONTROL else [data]
        with pytest.raises(bw.PeerLost, match="aborted"):
            near.recv(timeout=PATIENCE)


def port_unreachable(source, destination, datagram):
    addresses = socket.inet_aton(source[0]) + socket.inet_aton(destination[0])
    quoted = struct.pack("!BBHIBBH", 0x45, 0, 28 + len(datagram), 0, 64, socket.IPPROTO_UDP, 0) + addresses
    quoted += struct.pack("!HHHH", source[1], destination[1], 8 + len(datagram), 0) + datagram[:40].ljust(40)
    total = 0x0303 + sum(struct.unpack(f"!{len(quoted) // 2}H", quoted))
    return struct.pack("!BBHI", 3, 3, 0xFFFF - total % 0xFFFF, 0) + quoted


@pytest.mark.parametrize(("encrypt", "losses"), [(None, 0), (False, 1)])
def test_a_forged_report_of_a_closed_port_does_not_outweigh_a_living_peer(isolated, encrypt, losses):
    def report(data, is_to_listener):
        if is_to_listener and data[5] == wire.PING:
            raw.sendto(
                port_unreachable(path.relay.client, path.relay.socket.getsockname(), data), ("127.0.0.1", 0)
            )
        return [data]

    with (
        isolated.entered(),
        socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as raw,
        open_path(encrypt=encrypt, peer_timeout=3) as path,
    ):
        path.relay.tamper = report
        _pair = path.pair()
        wait_until(lambda: path.count("undelivered"))
        wait_until(lambda: path.client.stats()["connections_lost"] == losses)
        if not losses:
            exchange(*_pair)


def test_packets_that_are_raced_from_another_address_do_not_redirect_a_connection(path):
    near, far = path.pair()
    exchange(near, far)
    old_challenges = []

    def race(data, is_to_listener):
        if is_to_listener:
            thief.sendto(data, path.relay.listener)
        elif data[5] == PATH_CHALLENGE:
            old_challenges.append(data)
            return []
        return [data]

    def next_challenge():
        while not select.select([thief], [], [], 0.01)[0]:
            exchange(near, far)
        challenge = thief.recv(2048)
        assert is_sealed(challenge)
        return challenge if challenge[5] == PATH_CHALLENGE else next_challenge()

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as thief:
        path.relay.tamper = race
        # The thief even passes its challenge on, and gets it answered first.
        challenge = next_challenge()
        wait_until(lambda: old_challenges)
        for data in (challenge, old_challenges[-1]):
            path.relay.inject(data, is_to_listener=False)
        end = time.monotonic() + 1
        while time.monotonic() < end:
            exchange(near, far)
        path.relay.tamper = lambda data, _: [data]
        exchange(near, far)
    assert path.count("peers_moved") == 0


def test_a_replayed_packet_from_another_address_is_not_even_challenged(path):
    near, far = path.pair()
    exchange(near, far)
    sealed = [data for data, is_to_listener in path.relay.seen if is_to_listener and is_sealed(data)]
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as thief:
        for data in sealed:
            thief.sendto(data, path.relay.listener)
        wait_until(lambda: path.count("replayed") == len(sealed))
        exchange(near, far)
        assert not select.select([thief], [], [], 0)[0]
