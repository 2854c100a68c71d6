"""Peers that die, vanish or come in crowds."""

import concurrent.futures
import contextlib
import gc
import resource
import socket
import time

import pytest

import burstwire as bw
from tests.support import traffic, usage
from tests.support.peer import wait_until
from tests.support.traffic import KiB, MiB, exchange, fingerprint, numbered
from tests.support.world import heavy

SECRET = {"secret": "between namespaces"}


def limit_descriptors(count=None):
    """By default, allow as many as possible."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (count or hard, count or hard))


def resolver(*ips):
    """Stands in for `socket.getaddrinfo`, so that no query leaves the machine."""

    def getaddrinfo(host, port, *args, **kwargs):
        if not ips:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET6, socket.SOCK_DGRAM, 17, "", (ip, port, 0, 0))
            if ":" in ip
            else (socket.AF_INET, socket.SOCK_DGRAM, 17, "", (ip, port))
            for ip in ips
        ]

    return getaddrinfo


@pytest.mark.parametrize("restarts", [5, heavy(100)])
def test_a_peer_is_killed_and_restarted_on_the_same_port(world, isolated, restarts):
    ours, address = world.spawn(isolated.command()), "127.0.0.1:7000"
    endpoint, old, readings = ours.endpoint(peer_timeout=1), None, []
    for _ in range(restarts):
        theirs = world.spawn(isolated.command())
        listener = theirs.listen(address)
        conn, far = endpoint.connect(address), listener.accept()
        reading = theirs.start(traffic.expect_sizes, far, [3 * MiB])
        ours.run(traffic.send_sizes, conn, [3 * MiB])
        reading.result()
        if old is not None:
            with pytest.raises(bw.PeerLost, match=address):
                old.recv(timeout=10)
            old.abort()
        exchange(conn, far)
        readings.append(ours.run(lambda: (gc.collect(), usage.descriptors(), usage.resident())[1:]))
        theirs.process.kill()
        old = conn
    (descriptors, memory), (last_descriptors, last_memory) = readings[1], readings[-1]
    assert last_descriptors <= descriptors
    assert last_memory - memory < 8 * MiB


@pytest.mark.transports("udp")
def test_a_link_that_dies_while_idle_is_noticed(world, veth):
    a, b = veth()
    one, two = world.spawn(a.command()), world.spawn(b.command())
    listener = two.listen(f"{b.ipv4}:0", peer_timeout=1, **SECRET)
    client, server = one.connect(listener.address, peer_timeout=1, **SECRET), listener.accept()
    waits = {client.peer: one.start(client.recv), server.peer: two.start(server.recv)}
    for end in (a, b):
        end.drop()
    for peer, wait in waits.items():
        with pytest.raises(bw.PeerLost, match=peer):
            wait.result(4)


@pytest.mark.transports("udp")
def test_an_outage_shorter_than_peer_timeout_loses_nothing(world, veth):
    a, b = veth()
    one, two = world.spawn(a.command()), world.spawn(b.command())
    listener = two.listen(f"{b.ipv4}:0", **SECRET)
    client, server = one.connect(listener.address, **SECRET), listener.accept()
    b.drop()
    sizes = [1, 8 * MiB, 1]
    writing, reading = (
        one.start(traffic.send_sizes, client, sizes),
        two.start(traffic.expect_sizes, server, sizes),
    )
    assert not reading.done(1)
    b.heal()
    writing.result()
    reading.result()


@pytest.mark.transports("udp")
def test_one_black_holed_peer_of_eight_does_not_slow_the_rest(world, veth):
    a, b = veth()
    one, two = world.spawn(a.command()), world.spawn(b.command())
    options = {"peer_timeout": 100, **SECRET}
    hub = one.endpoint(f"{a.ipv4}:0", **options)
    listeners = [two.listen(f"{b.ipv4}:{7000 + number}", **options) for number in range(8)]
    lost, *conns = [hub.connect(listener.address) for listener in listeners]
    for listener in listeners:
        two.start(traffic.echo, listener.accept())

    def work():
        started = time.monotonic()
        for conn in conns:
            traffic.round_trips(conn, 200)
            traffic.round_trips(conn, 4, MiB)
        return time.monotonic() - started

    before = one.run(work)
    b.drop("udp dport 7000")
    stuck = one.start(traffic.send_sizes, lost, [MiB] * 20)
    wait_until(lambda: b.counters()["dropped"] > 0)
    assert min(one.run(work) for _ in range(3)) < 3 * before + 0.5
    assert not stuck.done()


def test_a_port_with_no_listener_gives_a_prompt_error(world):
    # A socket that is connected to itself keeps the port ours, and the kernel refuses anyone else.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind(("127.0.0.1", 0))
        holder.connect(holder.getsockname())
        address, started = f"127.0.0.1:{holder.getsockname()[1]}", time.monotonic()
        with pytest.raises(bw.Unreachable, match=address):
            world.near.connect(address)
    assert time.monotonic() - started < 3


def test_a_silent_port_ends_with_the_retries(world):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(bw.Unreachable, match=address):
            world.near.connect(address, retries=3, reply_time="20ms")
        silent.setblocking(False)
        requests = []
        with contextlib.suppress(BlockingIOError):
            while True:
                requests.append(silent.recv(65536))
    assert len(requests) >= 3


def test_a_name_that_does_not_resolve_is_named(world, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver())
    with pytest.raises(bw.Unreachable, match=r"nowhere\.invalid.*resolve"):
        world.near.connect("nowhere.invalid:7000")


@pytest.mark.parametrize("bound", ["127.0.0.1", "[::1]"])
def test_localhost_with_only_one_family_bound(world, isolated, bound):
    side = world.spawn(isolated.command())
    listener = side.listen(f"{bound}:7000")
    for order in (["::1", "127.0.0.1"], ["127.0.0.1", "::1"]):
        side.run(lambda stub: setattr(socket, "getaddrinfo", stub), resolver(*order))
        exchange(side.connect("localhost:7000", timeout=5), listener.accept())


@pytest.mark.parametrize("count", [400, heavy(10_000)])
def test_a_storm_of_connects_at_5_percent_loss(world, isolated, count):
    server, veteran, *crowd = (world.spawn(isolated.command()) for _ in range(6))
    options = world.options
    listener = server.listen(backlog=count)
    address = listener.address
    early = veteran.connect(address)
    server.start(traffic.echo, listener.accept())
    isolated.drop_randomly(0.05)

    def open_one(number):
        conn = bw.connect(address, **options)
        conn.send(numbered(number))
        return conn

    def storm():
        with concurrent.futures.ThreadPoolExecutor(100) as pool:
            conns = list(pool.map(open_one, range(count // 4)))
        return [conn.recv() for conn in conns], conns

    serving = server.start(traffic.serve_echo, listener, count)
    storms = [side.start(storm) for side in crowd]
    while not all(job.done(0.05) for job in storms):
        veteran.start(traffic.round_trips, early, 5).result(10)
    for job in storms:
        assert job.result()[0] == [numbered(number) for number in range(count // 4)]
    assert len(serving.result()) == count
    assert isolated.counters()["dropped"] > 0


@pytest.mark.parametrize(
    ("limit", "peers", "each"), [(256, 1, 1000), (48, 64, 1), heavy(256, 1000, 1)], ids=str
)
def test_more_connections_than_descriptors(world, limit, peers, each):
    server, crowd, options = world.spawn(), world.spawn(), world.options
    server.run(limit_descriptors, limit)
    crowd.run(limit_descriptors)
    listener = server.listen()
    address, total = listener.address, peers * each
    serving = server.start(traffic.serve_echo, listener, total)

    def visit():
        endpoints = [bw.Endpoint(**options) for _ in range(peers)]
        conns = [endpoint.connect(address) for endpoint in endpoints for _ in range(each)]
        for number, conn in enumerate(conns):
            conn.send(numbered(number))
        return [conn.recv() for conn in conns], conns, endpoints

    assert crowd.start(visit).result(600)[0] == [numbered(number) for number in range(total)]
    assert len(serving.result()) == total


@pytest.mark.parametrize("senders", [24, heavy(200)])
def test_many_senders_burst_at_one_receiver(world, senders):
    listener, options, size, count = world.near.listen(backlog=senders), world.options, 256 * KiB, 8
    address, crowd = listener.address, [world.spawn() for _ in range(4)]

    def prepare():
        limit_descriptors()
        endpoints = [bw.Endpoint(**options) for _ in range(senders // 4)]
        return endpoints, [endpoint.connect(address) for endpoint in endpoints]

    def burst(endpoints, conns):
        for number in range(count):
            for conn in conns:
                conn.send(numbered(number, size))
        for conn in conns:
            conn.flush()
        stats = [endpoint.stats() for endpoint in endpoints]
        return sum(each["resends"] for each in stats), sum(each["packets_sent"] for each in stats)

    prepared = [side.run(prepare) for side in crowd]
    conns = [world.near.accept(listener) for _ in range(senders)]
    bursts = [side.start(burst, *own) for side, own in zip(crowd, prepared, strict=True)]
    for number in range(count):
        expected = fingerprint(numbered(number, size))
        assert [fingerprint(conn.recv()) for conn in conns] == [expected] * senders
    resends, packets = map(sum, zip(*(job.result() for job in bursts), strict=True))
    assert resends < packets / 3, "most of the effort went into resending"


@pytest.mark.transports("udp")
@pytest.mark.parametrize("rival", ["tcp", "burstwire"])
def test_two_flows_share_a_slow_link(world, routed, rival):
    megabits, seconds, chunk = 50, 3, bytes(32 * KiB)
    a, router, b = routed(offloads=False)
    router.limit_rate(megabits)
    one, two = world.spawn(a.command()), world.spawn(b.command())

    def burstwire_flow(port):
        listener = two.listen(f"{b.ipv4}:{port}", **SECRET)
        conn = one.endpoint(f"{a.ipv4}:0", **SECRET).connect(listener.address)
        return conn.send, listener.accept().recv_into

    def tcp_flow(port):
        listener = two.run(socket.create_server, (b.ipv4, port))
        conn = one.run(socket.create_connection, (b.ipv4, port))
        conn.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"cubic")
        return conn.sendall, listener.accept()[0].recv_into

    def pour(send):
        while True:
            send(chunk)

    def measure(recv_into):
        buffer, total, start = bytearray(len(chunk)), 0, time.monotonic() + 1
        while (now := time.monotonic()) < start + seconds:
            received = recv_into(buffer)
            total += received if now > start else 0
        return total * 8 / seconds / 1e6 / megabits

    flows = [burstwire_flow(7000), {"tcp": tcp_flow, "burstwire": burstwire_flow}[rival](7001)]
    meters = [two.start(measure, recv_into) for _, recv_into in flows]
    for send, _ in flows:
        one.start(pour, send)
    shares = [meter.result() for meter in meters]
    assert min(shares) > 0.1, shares
    assert sum(shares) > 0.6, shares
