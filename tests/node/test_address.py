import socket
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burstwire.address import Address, is_loopback, is_wildcard, parse, resolve
from burstwire.errors import ConfigError, Unreachable

uint16 = st.integers(0, 65535)
names = st.from_regex(r"[a-z][a-z0-9_-]{0,12}(\.[a-z0-9]{1,8}){0,3}", fullmatch=True)
hosts = names | st.ip_addresses().map(str) | st.sampled_from(["", "*", "fe80::1%eth0"])


@pytest.fixture(scope="module", autouse=True)
def _no_resolver():
    with mock.patch("socket.getaddrinfo", side_effect=AssertionError("the resolver was called")):
        yield


def answer(*sockaddrs):
    rows = [
        (socket.AF_INET6 if len(a) == 4 else socket.AF_INET, socket.SOCK_DGRAM, 17, "", a) for a in sockaddrs
    ]
    return mock.patch("socket.getaddrinfo", return_value=rows)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("127.0.0.1:0", ("127.0.0.1", 0, 0)),
        ("node-7.cluster.:7000/12", ("node-7.cluster.", 7000, 12)),
        ("[::1]:65535/65535", ("::1", 65535, 65535)),
        ("[fe80::1%ib0.8001]:1", ("fe80::1%ib0.8001", 1, 0)),
        ("burstwire://my_host:7000/0", ("my_host", 7000, 0)),
        (" BURSTWIRE://Host:07000\r\n", ("Host", 7000, 0)),
        ("bücher.example:1", ("bücher.example", 1, 0)),
        ("3f2a9c:1", ("3f2a9c", 1, 0)),
        ("burstwire://node:1/", ("node", 1, 0)),
        ("node:1/2/", ("node", 1, 2)),
        ("ib://7@[fe80::2]:72/", ("ib://7@[fe80::2]", 72, 0)),
        ("[fe80::1%vlan+7]:1", ("fe80::1%vlan+7", 1, 0)),
        (":7000", ("", 7000, 0)),
        ("*:7000", ("*", 7000, 0)),
    ],
)
def test_parse(text, address):
    assert parse(text) == address


def test_format():
    assert str(Address("::1", 7000, 0)) == "[::1]:7000"
    assert f"{Address('node', 7000, 3)}" == "node:7000/3"


@given(st.builds(Address, hosts, uint16, uint16), st.sampled_from(["", "burstwire://"]))
def test_format_and_parse_are_inverses(address, scheme):
    assert parse(f"{scheme}{address}") == address


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("burstwire://", "empty"),
        ("node", "port is missing; write node:port"),
        ("7000", "host is missing; write host:7000"),
        ("node:", "port is missing"),
        ("[::1]", "port is missing"),
        ("node:http", "port 'http' is not a number"),
        ("node:65536", "port '65536' is not a number from 0 to 65535"),
        ("node:-1", "port '-1'"),
        ("node:\N{ARABIC-INDIC DIGIT SEVEN}", "not a number"),
        ("node:1//", "service is missing"),
        ("node:1/65536", "service '65536'"),
        ("node:1/2/3", "service '2/3'"),
        ("::1:7000", "brackets"),
        ("[::1:7000", "closing"),
        ("[node]:1", "not an IPv6 address"),
        ("[127.0.0.1]:1", "not an IPv6 address"),
        ("[fe80::1%]:1", "zone"),
        ("tcp://node:1", "unknown scheme 'tcp'"),
        ("ib://fe80::1", "write ib:// to listen"),
        ("256.0.0.1:1", "not an IPv4 address"),
        ("010.0.0.1:1", "leading zeros"),
        ("127.1:1", "not an IPv4 address"),
        ("0x7f000001:1", "not an IPv4 address"),
        ("my host:1", "not a host name"),
        ("user@node:1", "not a host name"),
        ("a..b:1", "not a host name"),
        ("a\0b:1", "not a host name"),
        ("x" * 64 + ":1", "not a host name"),
        (("node", 7000), "not tuple"),
        (b"node:1", "not bytes"),
        (None, "not NoneType"),
    ],
)
def test_the_cause_is_named(text, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        parse(text)
    assert repr(text) in str(caught.value)


@given(st.text() | st.text("[]:/%.*01af ") | st.text().map("{}:1".format))
def test_any_text_is_refused_or_survives_formatting(text):
    try:
        address = parse(text)
    except ConfigError:
        return
    assert parse(str(address)) == address


@given(st.ip_addresses() | st.ip_addresses(network="127.0.0.0/8") | st.ip_addresses(network="::/126"), uint16)
def test_literals_agree_with_the_standard_library(ip, port):
    plain = getattr(ip, "ipv4_mapped", None) or ip
    assert is_loopback(str(ip)) == plain.is_loopback
    assert is_wildcard(str(ip)) == plain.is_unspecified
    if plain.version == 6 and plain.is_link_local:
        with pytest.raises(ConfigError, match="needs an interface"):
            resolve(Address(str(ip), port), bind=True)
    else:
        [(found, *rest)] = resolve(Address(str(ip), port), bind=True)
        assert (type(plain)(found), *rest) == (plain, port, 0)


def test_a_mapped_address_is_ipv4():
    assert resolve(parse("[::ffff:127.0.0.2]:5"), bind=False) == [("127.0.0.2", 5, 0)]
    assert is_loopback("::ffff:127.0.0.2")


def test_a_name_is_neither_loopback_nor_a_wildcard():
    assert not is_loopback("127.example")
    assert not is_wildcard("node")


@pytest.mark.parametrize("text", [":7", "*:7"])
def test_a_wildcard_is_for_binding_only(text):
    assert is_wildcard(parse(text).host)
    assert resolve(parse(text), bind=True) == [("::", 7, 0), ("0.0.0.0", 7, 0)]
    with pytest.raises(ConfigError, match="name the host"):
        resolve(parse(text), bind=False)


def test_the_address_of_a_wildcard_listener_can_be_dialled():
    assert resolve(parse("0.0.0.0:7"), bind=False) == [("127.0.0.1", 7, 0)]
    assert resolve(parse("[::]:7"), bind=False) == [("::1", 7, 0), ("127.0.0.1", 7, 0)]


@pytest.mark.parametrize(
    ("name", "ip", "bind", "warns"),
    [
        ("node1", "127.0.1.1", True, True),
        ("node1", "::1", True, True),
        ("node1", "127.0.1.1", False, False),
        ("node1", "10.0.0.1", True, False),
        ("LocalHost.localdomain", "127.0.0.1", True, False),
        ("ip6-loopback", "::1", True, False),
    ],
)
def test_listening_on_a_name_that_means_loopback_warns(caplog, name, ip, bind, warns):
    with answer((ip, 7)):
        assert resolve(parse(f"{name}:7"), bind=bind) == [(ip, 7, 0)]
    assert (f"{name} means the loopback address {ip}" in caplog.text) == warns


def test_port_zero_cannot_be_dialled():
    with pytest.raises(ConfigError, match="port 0"):
        resolve(parse("127.0.0.1:0"), bind=False)


def test_zones():
    index = socket.if_nametoindex("lo")
    for zone in ("lo", index):
        assert resolve(parse(f"[fe80::1%{zone}]:7"), bind=False) == [("fe80::1", 7, index)]
    for zone in ("absent0", "999999", "9" * 15):
        with pytest.raises(ConfigError, match=f"no interface '{zone}'"):
            resolve(parse(f"[fe80::1%{zone}]:7"), bind=False)


def test_a_name_gives_every_address_once_in_the_order_of_the_resolver():
    with answer(("::1", 7, 0, 0), ("127.0.0.1", 7), ("127.0.0.1", 7), ("fe80::2%lo", 7, 0, 1)):
        assert resolve(parse("node:7"), bind=False) == [("::1", 7, 0), ("127.0.0.1", 7, 0), ("fe80::2", 7, 1)]


@pytest.mark.parametrize(("bind", "error"), [(False, Unreachable), (True, ConfigError)])
def test_a_name_that_does_not_resolve(bind, error):
    failure = socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    with (
        mock.patch("socket.getaddrinfo", side_effect=failure),
        pytest.raises(error, match=r"'node' does not resolve \(Name or service not known\)"),
    ):
        resolve(parse("node:7"), bind=bind)
