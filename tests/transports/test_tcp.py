"""When TCP is chosen, and what happens when the other end of a socket is not burstwire."""

import contextlib
import errno
import http.client
import http.server
import socket
import threading
import time

import pytest

import burstwire as bw
from tests.support import life, traffic, usage
from tests.support.peer import PATIENCE, wait_until

SECRET = {"secret": "correct horse battery staple"}
FIREWALLS = {
    "dropped": lambda near, far: far.drop("meta l4proto udp"),
    "answers dropped": lambda near, far: near.drop("meta l4proto udp"),
    "port unreachable": lambda near, far: far.reject("icmp type port-unreachable"),
    "prohibited": lambda near, far: far.reject("icmp type admin-prohibited"),
}


def split(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def hosts(veth, stack):
    """Two namespaces, and an endpoint in each."""
    namespaces, endpoints = veth(), []
    for namespace in namespaces:
        with namespace.entered():
            endpoints.append(bw.Endpoint("*:0", **SECRET))
        stack.callback(endpoints[-1]._runtime.abort)
    return *namespaces, *endpoints


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_auto_takes_tcp_when_udp_does_not_get_through(hosts, firewall):
    near, far, ours, theirs = hosts
    listener, port = theirs.listen(), split(theirs.address)[1]
    FIREWALLS[firewall](near, far)
    for _ in range(3):
        dialled = ours.connect(f"{far.ipv4}:{port}", timeout=PATIENCE)
        accepted = listener.accept(timeout=PATIENCE)
        assert dialled.transport == accepted.transport == "tcp"
        assert "UDP" in dialled.stats()["passed_over"]["udp"]
        assert accepted.peer == f"{near.ipv4}:{split(ours.address)[1]}"
        traffic.exchange(dialled, accepted)


def test_auto_follows_a_firewall_that_comes_and_goes(hosts):
    _, far, ours, theirs = hosts
    listener, address = theirs.listen(), f"[{far.ipv6}]:{split(theirs.address)[1]}"
    dialled = [ours.connect(address)]
    assert ours.stats()["tcp_sockets"] == theirs.stats()["tcp_sockets"] == 0
    far.drop("meta l4proto udp")
    dialled.append(ours.connect(address))
    far.heal()
    dialled.append(ours.connect(address))
    accepted = [listener.accept(timeout=PATIENCE) for _ in dialled]
    assert [conn.transport for conn in dialled + accepted] == ["udp", "tcp", "udp"] * 2
    wait_until(lambda: ours.stats()["tcp_sockets"] == theirs.stats()["tcp_sockets"] == 1)


def test_silence_on_both_protocols_reads_as_one_sentence(hosts):
    near, far, _, _ = hosts
    far.drop()
    with near.entered():
        endpoint = bw.Endpoint("*:0", reply_time="100ms", retries=3)
    with (
        endpoint,
        pytest.raises(bw.Unreachable, match=r"no answer to 4 tries over UDP and TCP; .*its port open"),
    ):
        endpoint.connect(f"{far.ipv4}:7000")


@pytest.mark.parametrize(
    ("transport", "hint"),
    [("auto", "port open for UDP or TCP"), ("udp", "UDP port open"), ("tcp", "TCP port open")],
)
def test_a_timeout_asks_about_the_protocols_that_could_have_worked(hosts, transport, hint):
    near, far, _, _ = hosts
    far.drop()
    with near.entered(), pytest.raises(bw.Timeout, match=hint):
        bw.connect(f"{far.ipv4}:7000", transport=transport, timeout=0.05)


def test_a_refusal_on_both_protocols_names_both():
    with pytest.raises(bw.Unreachable, match="rejects UDP to it; the same goes for TCP"):
        bw.connect(life.own_address())


def test_a_client_whose_listener_closes_during_the_handshake_is_no_stranger():
    with bw.Endpoint(transport="tcp") as theirs, bw.Endpoint(transport="tcp") as ours:
        listener = theirs.listen(on_request=lambda request: listener.close())
        establish = ours._runtime.manager._establish

        def start_once_abandoned(session):
            wait_until(lambda: theirs.stats()["handshakes_abandoned"])
            establish(session)

        ours._runtime.manager._establish = start_once_abandoned
        with pytest.raises(bw.PeerLost, match=r"has ended without a close|aborted"):
            ours.connect(listener.address).recv(timeout=PATIENCE)
        wait_until(lambda: not theirs.stats()["tcp_sockets"])
        assert theirs.stats()["tcp_strangers"] == 0


def test_a_refusal_that_does_not_last_is_no_reason_for_tcp(hosts):
    """That is how a listener looks which starts between a client's REQ and its first try of TCP."""
    _, far, ours, theirs = hosts
    listener = theirs.listen()
    far.run("nft", "-f", "-", input=ONE_REFUSAL)
    assert ours.connect(f"{far.ipv4}:{split(listener.address)[1]}").transport == "udp"
    assert ours.stats()["undelivered"] >= 1


ONE_REFUSAL = """table inet firewall { chain input {
    type filter hook input priority 0; meta l4proto udp limit rate 1/hour burst 1 packets reject;
}; }"""


def test_a_slow_listener_is_no_reason_for_tcp(stack):
    requests = []
    listener = stack.enter_context(
        bw.listen("127.0.0.1:0", on_request=lambda request: time.sleep(requests.append(request) or 0.6))
    )
    endpoint = stack.enter_context(bw.Endpoint())
    assert endpoint.connect(listener.address).transport == "shm"
    assert (len(requests), endpoint.stats()["tcp_sockets"]) == (1, 0)


def test_listen_works_when_another_program_has_the_tcp_port(isolated, stack, caplog):
    with isolated.entered():
        stack.enter_context(socket.create_server(("127.0.0.1", 7000)))
        with pytest.raises(OSError, match="by TCP") as caught:
            bw.listen("127.0.0.1:7000", transport="tcp")
        assert isinstance(caught.value, bw.Error)
        assert caught.value.errno == errno.EADDRINUSE
        listener = stack.enter_context(bw.listen("127.0.0.1:7000"))
        dialled = stack.enter_context(bw.connect(listener.address))
    assert "another program has it" in caplog.text
    assert "another program has it" in dialled.stats()["passed_over"]["tcp"]
    traffic.exchange(dialled, stack.enter_context(listener.accept()))


def test_any_port_means_one_that_is_free_for_tcp_too(isolated, stack):
    with isolated.entered():
        with open("/proc/sys/net/ipv4/ip_local_port_range", "w") as ports:
            ports.write("40000 40039")
        for port in range(40000, 40008):
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        for _ in range(30):
            with bw.listen("127.0.0.1:0", transport="tcp") as listener:
                assert split(listener.address)[1] >= 40008


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_web_server_is_not_burstwire(isolated, stack, transport):
    with isolated.entered():
        server = http.server.HTTPServer(("127.0.0.1", 7000), http.server.BaseHTTPRequestHandler)
        endpoint = stack.enter_context(bw.Endpoint(transport=transport))
    stack.enter_context(server)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    stack.callback(server.shutdown)
    with pytest.raises(bw.Unreachable, match=r"of 127\.0\.0\.1 is not burstwire"):
        endpoint.connect("127.0.0.1:7000", timeout=PATIENCE)
    assert endpoint.stats()["tcp_sockets"] == 0


def test_a_web_client_is_told_what_the_port_is_for(stack):
    endpoint = stack.enter_context(bw.Endpoint())
    listener = endpoint.listen()
    browser = stack.enter_context(contextlib.closing(http.client.HTTPConnection(*split(listener.address))))
    browser.request("GET", "/")
    with pytest.raises(http.client.BadStatusLine, match="BURSTWIRE"):
        browser.getresponse()
    wait_until(lambda: endpoint.stats()["tcp_strangers"] == 1)


def test_silence_ends_a_socket_at_either_end(stack):
    endpoint = stack.enter_context(bw.Endpoint(transport="tcp"))
    listener = endpoint.listen()
    client = stack.enter_context(socket.create_connection(split(listener.address), timeout=PATIENCE))
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    with pytest.raises(bw.Unreachable, match="says nothing"):
        endpoint.connect("{}:{}".format(*server.getsockname()), timeout=10)
    assert stack.enter_context(client.makefile("rb")).read().startswith(b"BURSTWIRE")
    assert endpoint.stats()["tcp_sockets"] == 0


def test_a_crowd_of_silent_clients_is_bounded_and_keeps_nobody_out(spawn, stack):
    process = spawn()
    endpoint = process.run(bw.Endpoint)
    listener = endpoint.listen()
    address = listener.address
    descriptors, resident = process.run(usage.descriptors), process.run(usage.resident)
    for _ in range(700):
        stack.enter_context(socket.create_connection(split(address)))
    assert process.run(usage.descriptors) <= descriptors + 256
    with bw.connect(address, transport="tcp", timeout=PATIENCE) as conn:
        traffic.exchange(conn, listener.accept())
    assert process.run(usage.resident) < resident + (8 << 20)


def test_closed_connections_give_their_descriptors_back(stack):
    endpoint = stack.enter_context(bw.Endpoint(transport="tcp"))
    listener = endpoint.listen()
    before = usage.descriptors()
    for end in ["close", "abort"] * 20:
        dialled, accepted = endpoint.connect(listener.address), listener.accept()
        getattr(dialled, end)()
        accepted.close()
    wait_until(lambda: usage.descriptors() <= before and endpoint.stats()["connections"] == 0)


def test_the_log_names_a_lost_client_as_its_error_does(caplog):
    caplog.set_level("INFO", "burstwire")
    with bw.listen("127.0.0.1:0", transport="tcp") as listener:
        dialled, accepted = bw.connect(listener.address), listener.accept(timeout=PATIENCE)
        dialled.abort()
        wait_until(lambda: f"connection to {accepted.peer}:" in caplog.text)
        accepted.abort()
