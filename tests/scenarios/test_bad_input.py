"""Stale, damaged or made-up datagrams and shared memory, fed to endpoints that the test makes."""

import contextlib
import ctypes
import random
import socket
import threading
from pathlib import Path

import pytest

import burstwire as bw
from tests.support import traffic, usage
from tests.support.peer import wait_until
from tests.support.traffic import MiB, exchange

REFUSALS = ("bad_checksum", "forged", "malformed", "unknown_connection", "auth_failures")


def refusals(endpoint):
    stats = endpoint.stats()
    return sum(stats[name] for name in REFUSALS)


def loopback_socket():
    made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.bind(("127.0.0.1", 0))
    return made


class Relay:
    """Stands between one client and an endpoint, and keeps a copy of what the client sends."""

    def __init__(self, target):
        self.target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self.socket, self.recorded = loopback_socket(), []
        self.address = f"127.0.0.1:{self.socket.getsockname()[1]}"
        self.socket.settimeout(0.02)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._forward)
        self._thread.start()

    def _forward(self):
        client = None
        while not self._stopping.is_set():
            with contextlib.suppress(TimeoutError):
                datagram, source = self.socket.recvfrom(65536)
                if source != self.target:
                    client = source
                    self.recorded.append(datagram)
                self.socket.sendto(datagram, client if source == self.target else self.target)

    def close(self):
        self._stopping.set()
        self._thread.join()
        self.socket.close()


class Setting:
    """A listener with a secret, a bystander's connection to it, and a second connection through a relay."""

    def __init__(self, world):
        self.side = world.spawn()
        self.endpoint = self.side.endpoint(secret="s3cret")
        self.listener = self.endpoint.listen()
        self.bystander = world.near.connect(self.listener.address, secret="s3cret"), self.listener.accept()
        self.relay = Relay(self.listener.address)
        self._world = world

    def converse_through_the_relay(self):
        near = self._world.near.endpoint(secret="s3cret", mtu=1472).connect(self.relay.address)
        far = self.listener.accept()
        for _ in range(10):
            exchange(near, far)
        return near, far

    def deliver(self, datagrams, source):
        for number, datagram in enumerate(datagrams):
            source.sendto(datagram, self.relay.target)
            # This also paces us, so that the socket's buffer drops nothing.
            if number % 50 == 0:
                exchange(*self.bystander)
        exchange(*self.bystander)

    def expect_no_new_connection(self):
        with pytest.raises(bw.Timeout):
            self.listener.accept(timeout=3 * self._world.moment)


@pytest.fixture
def setting(world):
    made = Setting(world)
    with contextlib.closing(made.relay):
        yield made


@pytest.mark.transports("udp")
def test_a_replayed_conversation_opens_and_delivers_nothing(setting):
    near, far = setting.converse_through_the_relay()
    near.close()
    far.close()
    before, recorded = refusals(setting.endpoint), list(setting.relay.recorded)
    with loopback_socket() as stranger:
        for source in (setting.relay.socket, stranger):
            setting.deliver(recorded, source)
    setting.expect_no_new_connection()
    assert refusals(setting.endpoint) > before


@pytest.mark.transports("udp")
def test_a_restarted_listener_ignores_its_earlier_life(world, setting):
    near, far = setting.converse_through_the_relay()
    far.flush()  # The abort would drop a delayed ack, and the close would then report unconfirmed bytes.
    address, recorded, seen = setting.endpoint.address, list(setting.relay.recorded), []
    near.abort()
    setting.endpoint.close()
    endpoint = world.near.endpoint(address, secret="s3cret")
    setting.listener = endpoint.listen(on_request=seen.append)
    setting.bystander = world.far.connect(address, secret="s3cret"), world.near.accept(setting.listener)
    setting.deliver(recorded, setting.relay.socket)
    setting.expect_no_new_connection()
    assert len(seen) == 1
    assert refusals(endpoint) > 0


@pytest.mark.transports("udp")
def test_repeated_truncated_and_damaged_datagrams_change_nothing(setting):
    near, far = setting.converse_through_the_relay()
    draw, recorded, damaged = random.Random(0), list(setting.relay.recorded), []
    for datagram in recorded:
        damaged += [datagram[:length] for length in range(min(len(datagram), 48))]
        for _ in range(20):
            flipped = bytearray(datagram)
            flipped[draw.randrange(len(flipped))] ^= 1 << draw.randrange(8)
            damaged.append(flipped)
    before = refusals(setting.endpoint)
    setting.deliver(recorded + damaged, setting.relay.socket)
    wait_until(lambda: refusals(setting.endpoint) - before >= 0.9 * len(damaged))
    exchange(near, far)
    setting.expect_no_new_connection()


def test_random_datagrams_are_counted_and_cost_no_memory(setting):
    draw, count = random.Random(0), 10_000
    before, memory = refusals(setting.endpoint), setting.side.run(usage.resident)
    with loopback_socket() as stranger:
        setting.deliver((draw.randbytes(draw.choice([1, 7, 20, 64, 1400])) for _ in range(count)), stranger)
    wait_until(lambda: refusals(setting.endpoint) - before >= 0.9 * count)
    assert setting.side.run(usage.resident) - memory < 16 * MiB
    setting.expect_no_new_connection()


@pytest.mark.transports("shm")
@pytest.mark.parametrize("garbage", ["ones", "random"])
def test_garbage_in_shared_memory_breaks_only_that_connection(world, garbage):
    def scribble():
        """What a wild pointer in the peer might do: overwrite all the memory that it shares."""
        regions = 0
        for line in Path("/proc/self/maps").read_text().splitlines():
            if "memfd:" in line and line.split()[1] == "rw-s":
                start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
                data = b"\xff" * (end - start) if garbage == "ones" else traffic.payload(end - start)
                ctypes.memmove(start, data, end - start)
                regions += 1
        return regions

    server, faulty = world.spawn(), world.spawn()
    listener = server.listen(peer_timeout=1)
    bystander = world.near.connect(listener.address), listener.accept()
    theirs, conn = faulty.connect(listener.address), listener.accept()
    exchange(theirs, conn)
    assert faulty.run(scribble) > 0
    with contextlib.suppress(bw.Error):
        server.run(lambda: conn.send(bytes(8 * MiB), timeout=0.2))
    exchange(*bystander)
    faulty.process.kill()
    with pytest.raises(bw.PeerLost):
        conn.recv(timeout=10)
    echoing = server.start(traffic.echo, bystander[1])
    traffic.round_trips(bystander[0], 1000)
    bystander[0].shutdown()
    assert echoing.result() == 1000
