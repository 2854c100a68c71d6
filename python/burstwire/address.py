"""Addresses: `[burstwire://]host:port[/service]`, with an IPv6 host in brackets.

On an RDMA fabric, `ib://[LID@]GID:QPN[/service]` names a UD queue pair and needs no IP network.
"""

import functools
import re
import socket
from typing import NamedTuple

from burstwire import _log
from burstwire._interrupts import let_through
from burstwire.errors import ConfigError, unreachable

__all__: list[str] = []

_IB = "ib://"
_LAST_LID = 0xBFFF
_ANY_HOST = ("", "*")
#: A listener on `::` takes both families, and many containers have no `::1`.
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": ("127.0.0.1",), "::": ("::1", "127.0.0.1")}
_IPV4_MAPPED = bytes(10) + b"\xff\xff"


class Address(NamedTuple):
    #: A name, an IP address (IPv6 without brackets, perhaps with a `%zone`), "*" or "".
    #: On a fabric, all that comes before the queue pair's number, which then stands for the port.
    host: str
    port: int
    service: int = 0

    @property
    def is_ib(self) -> bool:
        return self.host.startswith(_IB)

    @property
    def gid_and_lid(self) -> tuple[str, int]:
        """Of an `ib://` address. The GID may be "*", and the LID 0 for none."""
        lid, _, gid = self.host.removeprefix(_IB).rpartition("@")
        return gid.strip("[]"), int(lid or 0)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host and not self.is_ib else self.host
        return f"{host}:{self.port}/{self.service}" if self.service else f"{host}:{self.port}"


def parse(text: str) -> Address:
    """Split and check an address, without looking anything up."""
    if not isinstance(text, str):
        raise ConfigError(
            f"bad address {text!r}: expected a str such as 'host:7000', not {type(text).__name__}"
        )
    try:
        return _parse(text.strip())
    except ValueError as error:
        let_through(error)
        raise ConfigError(f"bad address {text!r}: {error}") from None


@functools.lru_cache(64)
def _parse(text: str) -> Address:
    scheme, has_scheme, rest = text.partition("://")
    if has_scheme:
        if scheme.lower() == "ib":
            return _parse_ib(rest)
        if scheme.lower() == "burstwire" and rest.lower().startswith(_IB):
            return _parse(rest)
        if scheme.lower() != "burstwire":
            raise ValueError(f"unknown scheme {scheme!r}; write burstwire://host:port, or just host:port")
        text = rest
    if not text:
        raise ValueError("it is empty; write host:port")
    text, service = _split_service(text)
    host, port = _split_ipv6(text) if text.startswith("[") else _split(text)
    return Address(host, _uint16(port, "port"), service)


def _split_service(text: str) -> tuple[str, int]:
    text, has_service, service = text.removesuffix("/").partition("/")
    return text, _uint16(service, "service") if has_service else 0


def _parse_ib(text: str) -> Address:
    text, service = _split_service(text)
    found = re.fullmatch(r"(?:([0-9]{1,5})@)?(\*|[0-9.]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,8})", text or "*:0")
    packed = _pack(found[2].strip("[]")) if found else None
    if not found or (packed is None and found[2] != "*"):
        raise ValueError("write ib:// to listen, or a listener's address, such as ib://7@[fe80::2]:72")
    lid, gid, queue_pair = found[1], "*" if packed is None else _unpack(packed), int(found[3])
    if lid and not 1 <= int(lid) <= _LAST_LID:
        raise ValueError(f"the LID {lid} is not a number from 1 to {_LAST_LID}")
    if queue_pair >> 24:
        raise ValueError(f"the queue pair number {queue_pair} does not fit 24 bits")
    host = _IB + (f"{int(lid)}@" if lid else "") + (f"[{gid}]" if ":" in gid else gid)
    return Address(host, queue_pair, service)


def _split_ipv6(text: str) -> tuple[str, str]:
    host, closed, rest = text[1:].partition("]")
    if not closed:
        raise ValueError("the closing ']' is missing")
    ip, has_zone, zone = host.partition("%")
    if ":" not in ip or _pack(ip) is None:
        raise ValueError(f"{ip!r} is not an IPv6 address, and only those go in brackets")
    if has_zone and not (re.fullmatch(r"[^\s:]{1,15}", zone) and zone.isprintable()):
        raise ValueError(f"the zone {zone!r} is not an interface's name or number")
    if not rest.startswith(":"):
        raise ValueError(f"the port is missing; write [{host}]:port")
    return host, rest[1:]


def _split(text: str) -> tuple[str, str]:
    host, has_port, port = text.rpartition(":")
    if not has_port:
        example = f"host:{text}" if text.isdigit() else f"{text or 'host'}:port"
        raise ValueError(f"the {'host' if text.isdigit() else 'port'} is missing; write {example}")
    if ":" in host:
        raise ValueError("it has more than one ':'; an IPv6 address goes in brackets, as in [::1]:7000")
    if host not in _ANY_HOST and _pack(host) is None:
        _check_name(host)
    return host, port


def _check_name(host: str) -> None:
    try:
        name = (host if host.isascii() else host.encode("idna").decode()).removesuffix(".")
    except UnicodeError:
        name = ""
    labels = name.split(".")
    if len(name) > 253 or not all(re.fullmatch(r"[\w-]{1,63}", label, re.ASCII) for label in labels):
        raise ValueError(f"{host!r} is not a host name or an IP address")
    # The resolver would read 010.0.0.1 as 8.0.0.1, and 10.1 as 10.0.0.1.
    if all(re.fullmatch(r"[0-9]+|0x[0-9a-f]+", label.lower()) for label in labels):
        raise ValueError(
            f"{host!r} is not an IPv4 address: four numbers from 0 to 255, without leading zeros"
        )


def _uint16(text: str, what: str) -> int:
    if not text:
        raise ValueError(f"the {what} is missing")
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > 0xFFFF:
        raise ValueError(f"the {what} {text!r} is not a number from 0 to 65535")
    return int(text)


def resolve(address: Address, *, bind: bool) -> list[tuple[str, int, int]]:
    """The `(ip, port, scope_id)` candidates, best first and at least one. Only a name goes to the resolver.

    For binding, "" and "*" give `::` and then `0.0.0.0`, for a host without IPv6. For connecting, `0.0.0.0`
    and `::` mean loopback, as they do to the kernel. An IPv4-mapped address comes back as plain IPv4.
    """
    host, port, _ = address
    if address.is_ib:
        raise ConfigError(f"{address} is on an RDMA fabric, and has no IP address")
    if not bind and port == 0:
        raise ConfigError(f"cannot connect to {address}: port 0 is for listening; use the listener's address")
    if host in _ANY_HOST:
        if not bind:
            raise ConfigError(f"cannot connect to {address}: a wildcard is for listening; name the host")
        return [("::", port, 0), ("0.0.0.0", port, 0)]
    packed = _pack(host)
    found = _look_up(address, bind) if packed is None else [(_unpack(packed), _scope_id(address, packed))]
    if not bind:
        found = [(each, scope) for ip, scope in found for each in _WILDCARD_TO_LOOPBACK.get(ip, (ip,))]
    elif packed is None and hides_loopback(host, ip := found[0][0]):
        _log.warning(
            "%s means the loopback address %s here (see /etc/hosts), so other hosts cannot connect to %s; "
            "for them, listen on this host's IP address, or on *:%d",
            *(host, ip, address, port),
        )
    return list(dict.fromkeys((ip, port, scope) for ip, scope in found))


def _look_up(address: Address, bind: bool) -> list[tuple[str, int]]:
    try:
        answers = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)
        reason = "no IP address"
    except (OSError, UnicodeError) as error:
        let_through(error)
        answers, reason = [], getattr(error, "strerror", None) or str(error)
    found = [
        (_unpack(packed), int(sockaddr[3]) if len(sockaddr) == 4 else 0)
        for *_, sockaddr in answers
        if (packed := _pack(str(sockaddr[0]))) is not None
    ]
    if found:
        return found
    cause = f"the name {address.host!r} does not resolve ({reason})"
    if bind:
        raise ConfigError(f"cannot listen on {address}: {cause}")
    raise unreachable(f"cannot connect to {address}: {cause}", transient=True)


def _scope_id(address: Address, packed: bytes) -> int:
    ip, _, zone = address.host.partition("%")
    if not zone:
        if len(packed) == 16 and packed[0] == 0xFE and packed[1] & 0xC0 == 0x80:
            raise ConfigError(
                f"{address} is link-local, so it needs an interface, as in [{ip}%eth0]:{address.port}"
            )
        return 0
    try:
        return socket.if_nametoindex(socket.if_indextoname(int(zone)) if zone.isdecimal() else zone)
    except (OSError, OverflowError) as error:
        let_through(error)
        raise ConfigError(f"bad address '{address}': this host has no interface {zone!r}") from None


def is_loopback(ip: str) -> bool:
    """Whether only this host can reach `ip`. A name is not an IP address, so it gives False."""
    packed = _pack(ip)
    return packed is not None and (packed[0] == 127 if len(packed) == 4 else int.from_bytes(packed) == 1)


def hides_loopback(name: str, ip: str) -> bool:
    """Whether a name that resolves to `ip` is loopback without saying so, as Debian makes a host's own."""
    return is_loopback(ip) and not re.search("localhost|loopback", name, re.IGNORECASE)


def is_wildcard(ip: str) -> bool:
    """Whether binding to `ip` listens on every interface."""
    packed = _pack(ip)
    return ip in _ANY_HOST if packed is None else not any(packed)


def _pack(ip: str) -> bytes | None:
    """4 bytes for IPv4, mapped or not, 16 for IPv6, and None for anything else."""
    try:
        if ":" not in ip:
            return socket.inet_pton(socket.AF_INET, ip)
        return socket.inet_pton(socket.AF_INET6, ip.partition("%")[0]).removeprefix(_IPV4_MAPPED)
    except (OSError, ValueError) as error:
        let_through(error)
        return None


def _unpack(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
