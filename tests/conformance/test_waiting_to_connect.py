"""`connect(wait=True)`: a client may start before its listener."""

import socket
import time

import pytest

import burstwire as bw
from burstwire.errors import InvalidState
from tests.conformance.test_process import interrupted
from tests.support.peer import wait_until
from tests.support.traffic import exchange

NAME = "not-yet.invalid"


class Resolver:
    """Stands in for the system's, so that no query leaves the host."""

    def __init__(self):
        self.ip, self.queries = None, 0

    def __call__(self, host, port, **options):
        assert host == NAME
        self.queries += 1
        if self.ip is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", (self.ip, port))]


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := Resolver())
    return resolver


@pytest.fixture(params=["function", "method"])
def connect(request, world):
    return world.near.connect if request.param == "function" else world.near.endpoint().connect


def closed_port(world):
    endpoint = world.far.endpoint()
    address = endpoint.address
    endpoint.close()
    return address


def test_it_waits_for_the_port(world, connect):
    address = closed_port(world)
    call = world.near.start(connect, address, wait=True, private_data=b"early")
    world.pause()
    far = world.far.accept(world.far.listen(address))
    assert far.private_data == b"early"
    exchange(world.near.own(call.result()), far)


def test_it_waits_for_the_service_and_leaves_one_connection(world, connect):
    theirs = world.far.endpoint()
    call = world.near.start(connect, f"{theirs.address}/7", wait=True, timeout=world.patience)
    wait_until(lambda: theirs.stats()["requests_refused"] >= 2, world.patience)
    listener = theirs.listen(7)
    exchange(world.near.own(call.result()), world.far.accept(listener))
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=world.moment)


def test_it_waits_for_the_name(world, connect, resolver):
    listener = world.far.listen()
    ip, _, port = listener.address.rpartition(":")
    call = world.near.start(connect, f"{NAME}:{port}", wait=True)
    wait_until(lambda: resolver.queries >= 2, world.patience)
    resolver.ip = ip.strip("[]")
    exchange(world.near.own(call.result()), world.far.accept(listener))


@pytest.mark.transports("shm", "udp", "tcp")
def test_it_outlasts_the_retries_of_a_handshake(world):
    ours = world.near.endpoint("127.0.0.1:0", retries=3)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        call = world.near.start(ours.connect, address, wait=True)
        wait_until(lambda: ours.stats()["handshakes_abandoned"], world.patience)
    listener = world.far.listen(address)
    exchange(world.near.own(call.result()), world.far.accept(listener))


def test_a_refusal_or_a_wrong_secret_is_not_tried_again(world):
    def refuse(request):
        raise bw.Rejected("not you")

    theirs = world.far.endpoint(secret="sesame")
    address = theirs.listen(on_request=refuse).address
    with pytest.raises(bw.Rejected, match="not you"):
        world.near.connect(address, secret="sesame", wait=True, timeout=world.patience)
    assert theirs.stats()["requests_refused"] == 1
    with pytest.raises(bw.AuthError):
        world.near.connect(address, secret="barley", wait=True, timeout=world.patience)


@pytest.mark.transports("shm", "verbs")
def test_having_no_transport_in_common_raises_at_once(world):
    listener = world.far.listen(transport="udp")
    with pytest.raises(bw.Unreachable, match="no transport works"):
        world.near.connect(listener.address, wait=True, timeout=world.patience)


def test_the_timeout_names_the_last_cause(world, resolver):
    ours, theirs = world.near.endpoint(), world.far.endpoint()
    causes = {f"{NAME}:7000": "does not resolve", f"{theirs.address}/7": "no listener for service 7"}
    if world.transport != "sim":
        causes[closed_port(world)] = "nothing listens on that port"
    for address, cause in causes.items():
        began, timeout = time.monotonic(), 5 * world.moment
        with pytest.raises(bw.Timeout, match=f"^cannot connect to {address}: timed out .*{cause}"):
            ours.connect(address, wait=True, timeout=timeout)
        assert timeout <= time.monotonic() - began < timeout + 2 * world.slowdown


@pytest.mark.transports("udp")
@pytest.mark.parametrize("timeout", [0, 0.1])
def test_the_timeout_names_silence(world, connect, timeout):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(bw.Timeout, match="last cause: no answer"):
            connect(f"127.0.0.1:{silent.getsockname()[1]}", wait=True, timeout=timeout)


def test_closing_the_endpoint_ends_a_pause(world, resolver):
    ours = world.near.endpoint(reply_time=60)
    call = world.near.start(ours.connect, f"{NAME}:7000", wait=True)
    wait_until(lambda: resolver.queries, world.patience)
    world.pause()
    began = time.monotonic()
    ours.close()
    with pytest.raises(InvalidState, match="closed"):
        call.result()
    assert time.monotonic() - began < 3 * world.slowdown
    assert resolver.queries == 1


def test_ctrl_c_ends_the_wait_and_the_tries(world, connect):
    theirs = world.far.endpoint()
    with interrupted(world):
        connect(f"{theirs.address}/7", wait=True)
    world.pause()
    listener = theirs.listen(7)
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=3 * world.moment)


def test_bad_arguments_raise_at_once(world, connect):
    address = world.far.listen().address
    for wait in (5, 0, None, "yes"):
        with pytest.raises(bw.ConfigError, match=f"wait={wait!r} is not valid: use True or False"):
            connect(address, wait=wait)
    with pytest.raises(bw.ConfigError, match="port is missing"):
        connect("127.0.0.1", wait=True)
