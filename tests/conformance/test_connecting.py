"""Endpoints, listeners, addresses, private data and limits."""

import errno

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.support.traffic import MiB, exchange, payload
from tests.support.world import REAL


def test_listen_and_connect_need_no_endpoint(world):
    with (
        world.near.listen() as listener,
        world.near.connect(listener.address) as client,
        listener.accept() as server,
    ):
        exchange(client, server)


def test_either_side_may_listen(world):
    far, near = world.pair(client=world.far, server=world.near)
    exchange(near, far)


def test_both_ends_describe_the_connection(world):
    ours, theirs = world.near.endpoint(), world.far.endpoint()
    listener = theirs.listen()
    near, far = world.near.own(ours.connect(listener.address)), world.far.accept(listener)
    assert near.transport == far.transport == world.transport
    assert (near.peer, far.peer) == (theirs.address, ours.address)
    assert near.private_data == far.private_data == b""
    for mtu in (near.mtu, far.mtu):
        assert mtu is None if world.transport in ("shm", "tcp") else mtu >= 256


@pytest.mark.transports("shm")
def test_auto_takes_shared_memory_on_one_host(world):
    near, far = world.pair(transport="auto")
    assert near.transport == far.transport == "shm"
    assert "shm" not in near.stats()["passed_over"]
    exchange(near, far)


@pytest.mark.transports(*REAL)
def test_auto_follows_an_end_that_names_its_transport(world):
    listener = world.far.listen(transport="auto")
    near, far = world.near.connect(listener.address), world.far.accept(listener)
    assert near.transport == far.transport == world.transport
    listener = world.far.listen()
    near, far = world.near.connect(listener.address, transport="auto"), world.far.accept(listener)
    assert near.transport == far.transport == world.transport


@pytest.mark.transports("shm", "tcp", "verbs")
def test_a_named_transport_never_falls_back(world):
    listener = world.far.listen(transport="udp")
    with pytest.raises(bw.Unreachable, match=f"(?i){world.transport}"):
        world.near.connect(listener.address)
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=world.moment)


@pytest.mark.parametrize("form", ["{}", "{}/0", "burstwire://{}", "burstwire://{}/0"])
def test_address_forms(world, form):
    endpoint = world.far.endpoint()
    listener = endpoint.listen()
    exchange(world.near.connect(form.format(endpoint.address)), world.far.accept(listener))


def test_a_bad_address_is_named(world):
    for address in ["127.0.0.1", "127.0.0.1:x", "127.0.0.1:65536", "127.0.0.1:1/65536", "tcp://127.0.0.1:1"]:
        for call in (world.near.connect, world.near.listen):
            with pytest.raises(bw.ConfigError) as caught:
                call(address)
            assert address in str(caught.value)


def test_a_bad_option_is_named(world):
    listener = world.far.listen()
    for call in (
        world.near.endpoint,
        world.near.listen,
        lambda **o: world.near.connect(listener.address, **o),
    ):
        with pytest.raises(bw.ConfigError, match="windwo"):
            call(windwo=MiB)
        with pytest.raises(bw.ConfigError, match="window"):
            call(window="lots")
        with pytest.raises(bw.ConfigError, match="pigeon"):
            call(transport="pigeon")


@pytest.mark.transports(*REAL)
def test_a_port_in_use_is_an_os_error(world):
    with pytest.raises(OSError, match="in use") as caught:
        world.near.endpoint(world.far.endpoint().address)
    assert caught.value.errno == errno.EADDRINUSE


def test_services_share_an_endpoint(world):
    endpoint = world.near.endpoint()
    listeners = {service: endpoint.listen(service) for service in (0, 7, 65535)}
    assert listeners[7].address == f"{endpoint.address}/7"
    clients = {service: world.far.connect(listener.address) for service, listener in listeners.items()}
    for service, client in clients.items():
        client.send(b"%d" % service)
    for service, listener in listeners.items():
        assert world.near.accept(listener).recv() == b"%d" % service


def test_a_service_has_one_listener_at_a_time(world):
    endpoint = world.near.endpoint()
    first = endpoint.listen(7)
    with pytest.raises(bw.Error, match="7"):
        endpoint.listen(7)
    first.close()
    second = endpoint.listen(7)
    exchange(world.far.connect(second.address), world.near.accept(second))


def test_a_service_without_a_listener_is_unreachable(world):
    endpoint = world.far.endpoint()
    endpoint.listen(1)
    with pytest.raises(bw.Unreachable) as caught:
        world.near.connect(f"{endpoint.address}/2")
    assert endpoint.address in str(caught.value)


def test_an_endpoint_dials_and_listens_at_once(world):
    ours, theirs = world.near.endpoint(), world.far.endpoint()
    our_listener, their_listener = ours.listen(), theirs.listen()
    crossing = world.far.start(theirs.connect, ours.address)
    exchange(world.near.own(ours.connect(theirs.address)), world.far.accept(their_listener))
    exchange(world.near.accept(our_listener), world.far.own(crossing.result()))


def test_an_endpoint_dials_itself(world):
    endpoint = world.near.endpoint()
    listener = endpoint.listen()
    exchange(world.near.own(endpoint.connect(listener.address)), world.near.accept(listener))


def test_connections_between_two_endpoints_stay_apart(world):
    ours, listener, count = world.near.endpoint(), world.far.listen(), 20
    clients = [world.near.own(ours.connect(listener.address, private_data=b"%d" % n)) for n in range(count)]
    for number, client in enumerate(clients):
        client.send(b"from %d" % number)
    servers = [world.far.accept(listener) for _ in clients]
    assert [server.recv() for server in servers] == [b"from " + server.private_data for server in servers]
    assert ours.stats()["connections"] == count


def test_connect_calls_with_equal_options_share_an_endpoint(world):
    listener = world.far.listen()

    def source(**options):
        world.near.connect(listener.address, **options)
        return world.far.accept(listener).peer

    assert source() == source(private_data=b"x", timeout=world.patience) != source(window=2 * MiB)


def test_connect_completes_without_accept_up_to_the_backlog(world):
    listener = world.far.listen(backlog=3)
    for _ in range(3):
        world.near.connect(listener.address)
    with pytest.raises((bw.Rejected, bw.Timeout)):
        world.near.connect(listener.address, timeout=3 * world.moment)
    world.far.accept(listener)
    assert world.near.connect(listener.address).transport == world.transport


def test_accept_times_out_and_works_afterwards(world):
    listener = world.near.listen()
    for timeout in (0, world.moment):
        with pytest.raises(bw.Timeout):
            listener.accept(timeout=timeout)
    waiting = world.near.start(listener.accept)
    exchange(world.far.connect(listener.address), world.near.own(waiting.result()))


@pytest.mark.parametrize("owner", ["caller", "library"])
def test_closing_a_listener_leaves_accepted_connections_open(world, owner):
    listener = world.near.endpoint().listen() if owner == "caller" else world.near.listen()
    address = listener.address
    far, near = world.far.connect(address), world.near.accept(listener)
    listener.close()
    listener.close()
    exchange(near, far)
    with pytest.raises(InvalidState):
        listener.accept()
    with pytest.raises(bw.Unreachable):
        world.far.connect(address)


def test_closing_a_listener_ends_connections_that_nobody_accepted(world):
    listener = world.far.endpoint().listen()
    near = world.near.connect(listener.address)
    listener.close()
    with pytest.raises((bw.PeerLost, bw.Closed)):
        near.recv()


@pytest.mark.parametrize("size", [0, 1, 118, 512])
def test_private_data_crosses_both_ways(world, size):
    question, answer, seen = payload(size, "question"), payload(size, "answer"), []

    def on_request(request):
        seen.append((request.peer, request.private_data))
        return answer

    listener, theirs = world.near.listen(on_request=on_request), world.far.endpoint()
    far = world.far.own(theirs.connect(listener.address, private_data=question))
    near = world.near.accept(listener)
    exchange(near, far)
    assert (near.private_data, far.private_data) == (question, answer)
    assert seen == [(theirs.address, question)]


def test_private_data_has_a_limit(world):
    with pytest.raises(bw.ConfigError, match="512"):
        world.near.connect(world.far.listen().address, private_data=bytes(513))


def test_on_request_may_reject(world):
    seen = []

    def on_request(request):
        seen.append(request.private_data)
        if request.private_data != b"friend":
            raise bw.Rejected("members only")

    listener = world.near.listen(on_request=on_request)
    for number in range(10):
        with pytest.raises(bw.Rejected, match="members only"):
            world.far.connect(listener.address, private_data=b"%d" % number)
    far = world.far.connect(listener.address, private_data=b"friend")
    near = world.near.accept(listener)
    assert (near.private_data, far.private_data) == (b"friend", b"")
    # Lost and repeated packets must not raise a request twice.
    assert seen == [b"%d" % number for number in range(10)] + [b"friend"]


def test_a_faulty_on_request_refuses_that_request_only(world):
    replies = {b"too long": bytes(513), b"not bytes": 5, b"fine": b"ok"}
    listener = world.near.listen(on_request=lambda request: replies[request.private_data])
    for private_data in (b"raises", b"too long", b"not bytes"):
        with pytest.raises(bw.Rejected):
            world.far.connect(listener.address, private_data=private_data)
    assert world.far.connect(listener.address, private_data=b"fine").private_data == b"ok"


def test_limits_show_what_is_in_force(world):
    limits = world.near.endpoint(tx_burst=10, backlog=5).limits
    assert (limits.tx_burst, limits.backlog) == (10, 5)
    assert (limits.window, limits.max_message_size, limits.peer_timeout) == (4 * MiB, 16 << 30, 10)


@pytest.mark.parametrize("smaller", ["client", "server"])
def test_both_ends_use_the_smaller_limits(world, smaller):
    options = {"client": {}, "server": {}, smaller: {"window": MiB, "max_message_size": 1000}}
    listener = world.far.listen(**options["server"])
    near, far = world.near.connect(listener.address, **options["client"]), world.far.accept(listener)
    assert near.limits.window == far.limits.window == MiB
    for conn in (near, far):
        assert conn.limits.max_message_size == 1000
        with pytest.raises(bw.MessageTooLarge):
            conn.send(bytes(1001))
    exchange(near, far)


def test_endpoint_counters(world):
    endpoint, listener = world.near.endpoint(), world.far.listen()
    faults = ["resends", "bad_checksum", "malformed", "unknown_connection", "auth_failures"]
    work = ["posts", "signalled", "completions", "packets_sent", "packets_received", "connections"]
    assert [endpoint.stats()[name] for name in [*faults, "packets_sent", "connections"]] == [0] * 7
    exchange(world.near.own(endpoint.connect(listener.address)), world.far.accept(listener))
    stats = endpoint.stats()
    assert all(isinstance(stats[name], int) for name in faults + work)
    assert stats["connections"] == 1
    used = ["tcp_sockets"] if world.transport == "tcp" else ["packets_sent", "packets_received", "posts"]
    assert min(stats[name] for name in used) > 0
    assert stats["posts"] >= stats["signalled"] >= stats["completions"]
