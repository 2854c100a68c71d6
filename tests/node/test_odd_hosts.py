"""The addresses that we hand out, and the causes that we give, on hosts with unusual settings."""

from pathlib import Path

import pytest

import burstwire as bw

OPTIONS = {"secret": "for this test only"}


def assert_reaches(address, listener):
    with bw.connect(address, timeout=20, **OPTIONS) as client, listener.accept(timeout=20) as server:
        client.send(b"hello")
        assert server.recv(timeout=20) == b"hello"
        return server.peer, server.local_address


@pytest.mark.parametrize("host", ["*", "[::]", "0.0.0.0"])
@pytest.mark.parametrize("disable_ipv6", ["0", "1"])
def test_the_address_of_a_wildcard_listener_works_with_and_without_ipv6(isolated, host, disable_ipv6):
    with isolated.entered():
        Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text(disable_ipv6)
        with bw.listen(f"{host}:0", **OPTIONS) as listener:
            assert assert_reaches(listener.address, listener)[1] == listener.address


def test_a_link_local_address_names_its_interface(veth):
    near, far = veth()
    near.add_address("fe80::1/64")
    far.add_address("fe80::2/64")
    with far.entered():
        listener = bw.listen(f"[fe80::2%{far.device}]:7000/3", **OPTIONS)
    with listener, near.entered():
        assert listener.address == f"[fe80::2%{far.device}]:7000/3"
        peer, _ = assert_reaches(listener.address.replace(far.device, near.device), listener)
    assert f"%{far.device}]" in peer


@pytest.mark.parametrize(
    "report",
    [
        "icmp type port-unreachable",
        "icmp type admin-prohibited",
        "icmp type net-prohibited",
        "icmpv6 type admin-prohibited",
    ],
)
def test_a_firewall_that_rejects_is_named_as_a_cause(veth, report):
    near, far = veth()
    far.reject(report)
    ip = far.ipv6 if "v6" in report else far.ipv4
    with near.entered(), pytest.raises(bw.Unreachable, match="a firewall rejects UDP") as caught:
        bw.connect(f"[{ip}]:7000" if ":" in ip else f"{ip}:7000", timeout=20)
    assert str(caught.value).count(ip) == 2
