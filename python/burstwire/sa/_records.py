"""PathRecord requests and replies as bytes. There is no I/O here."""

import contextlib
import struct
from ipaddress import IPv6Address
from typing import NamedTuple, Self, TypeAlias

from burstwire import backoff, mtu
from burstwire.errors import ConfigError

#: A LID or a GID.
Address: TypeAlias = int | IPv6Address

MAD_SIZE = 256
SA_CLASS, SA_VERSION = 0x03, 2

_BASE_VERSION, _GET, _GET_RESPONSE, _PATH_RECORD = 1, 0x01, 0x81, 0x0035
_BY_GIDS, _BY_LIDS, _BY_PKEY = 0x0C, 0x30, 0x2000
_LAST_UNICAST_LID = 0xBFFF
_BUSY, _NO_RESOURCES = 0x0001, 0x0100
_VALUE_BITS = 0x3F  # below a selector of two bits

# Base version, class, class version, method, status, transaction, attribute, component mask.
# The upper half of the transaction id belongs to the kernel, which overwrites it.
_HEADER = struct.Struct(">BBBBH6xIH30xQ")
_RECORD = struct.Struct(">Q16s16sHHIBBHHBBBB6x")

_REFUSALS = {
    0x0002: "it redirects queries elsewhere",
    0x0200: "it finds the request invalid",
    0x0300: "it knows no such path",
    0x0400: "it knows too many such paths",
    0x0500: "it finds the GID invalid",
    0x0600: "it wants more of the record filled in",
    0x0700: "it denies the request",
}
_GBPS = (
    2.5,
    10,
    30,
    5,
    20,
    40,
    60,
    80,
    120,
    14,
    56,
    112,
    168,
    25,
    100,
    200,
    300,
    28,
    50,
    400,
    600,
    800,
    1200,
)
_RATES = dict(enumerate(_GBPS, start=2))


class PathRecord(NamedTuple):
    """One path through an InfiniBand fabric, from `Resolver.path`.

    `dgid` and `dlid` name the destination port, and `sgid` and `slid` the source. `mtu` is in bytes. `rate`
    and `packet_lifetime` are the fabric's codes, which `rate_gbps` and `packet_lifetime_ms` decode.
    `service_level`, `pkey`, `hop_limit`, `traffic_class` and `flow_label` are for the headers of packets on
    the path. `reversible` says whether it also works the other way.
    """

    dgid: IPv6Address
    sgid: IPv6Address
    dlid: int
    slid: int
    service_level: int
    mtu: int
    rate: int
    packet_lifetime: int
    pkey: int
    hop_limit: int
    traffic_class: int
    flow_label: int
    reversible: bool

    @property
    def rate_gbps(self) -> float | None:
        """The path's rate in gigabits a second, or None for a code that is newer than this library."""
        return _RATES.get(self.rate)

    @property
    def packet_lifetime_ms(self) -> int:
        """The longest that a packet takes on the path, in whole milliseconds."""
        return backoff.packet_lifetime_ms(self.packet_lifetime)


class Reply(NamedTuple):
    """It has a record, or a refusal, or neither: then the administrator is busy."""

    transaction: int
    record: PathRecord | None = None
    refusal: str | None = None

    @classmethod
    def parse(cls, mad: bytes) -> Self | None:
        """None for anything but a reply to a PathRecord query. It never raises."""
        if len(mad) < _HEADER.size:
            return None
        *kind, status, transaction, attribute, _ = _HEADER.unpack_from(mad)
        if (*kind, attribute) != (_BASE_VERSION, SA_CLASS, SA_VERSION, _GET_RESPONSE, _PATH_RECORD):
            return None
        if status & _BUSY or status == _NO_RESOURCES:
            return cls(transaction)
        if status:
            return cls(transaction, refusal=f"{_REFUSALS.get(status, 'it refuses')} (status {status:#06x})")
        try:
            return cls(transaction, _parse_record(mad[_HEADER.size :]))
        except ValueError as error:
            return cls(transaction, refusal=f"its answer is malformed ({error})")


def _parse_record(data: bytes) -> PathRecord:
    if len(data) < _RECORD.size:
        raise ValueError(f"a record has {_RECORD.size} bytes, not {len(data)}")
    _, dgid, sgid, dlid, slid, route, tclass, paths, pkey, qos, size, rate, life, _ = _RECORD.unpack_from(
        data
    )
    if not 1 <= dlid <= _LAST_UNICAST_LID:
        raise ValueError(f"{dlid} is not a port's LID")
    return PathRecord(
        dgid=IPv6Address(dgid),
        sgid=IPv6Address(sgid),
        dlid=dlid,
        slid=slid,
        service_level=qos & 0xF,
        mtu=mtu.from_enum(size & _VALUE_BITS),
        rate=rate & _VALUE_BITS,
        packet_lifetime=life & _VALUE_BITS,
        pkey=pkey,
        hop_limit=route & 0xFF,
        traffic_class=tclass,
        flow_label=route >> 8 & 0xFFFFF,
        reversible=bool(paths >> 7),
    )


def request(
    transaction: int, lid: int, gid: IPv6Address, destination: Address, pkey: int | None = None
) -> bytes:
    """A query for the path from the port with this LID and GID, in any partition or in that of `pkey`."""
    if isinstance(destination, int):
        mask, ends = _BY_LIDS, (b"", b"", destination, lid)
    else:
        mask, ends = _BY_GIDS, (destination.packed, gid.packed, 0, 0)
    mask |= _BY_PKEY if pkey else 0
    header = _HEADER.pack(_BASE_VERSION, SA_CLASS, SA_VERSION, _GET, 0, transaction, _PATH_RECORD, mask)
    return (header + _RECORD.pack(0, *ends, 0, 0, 0, pkey or 0, *[0] * 5)).ljust(MAD_SIZE, b"\0")


def parse_destination(given: Address | str) -> Address:
    found: object = given
    if isinstance(given, str):
        text = given.strip().lower()
        with contextlib.suppress(ValueError):
            found = IPv6Address(text) if ":" in text else int(text, 16 if text.startswith("0x") else 10)
    if isinstance(found, IPv6Address):
        if found.is_unspecified or found.is_multicast or found.scope_id:
            raise ConfigError(f"{given} is not the GID of one port: `ibaddr` on that host prints it")
        return found
    if isinstance(found, int) and not isinstance(found, bool):
        if not 1 <= found <= _LAST_UNICAST_LID:
            raise ConfigError(f"{given} is not a port's LID: expected 1 to {_LAST_UNICAST_LID}")
        return found
    raise ConfigError(
        f"{given!r} is not a destination: expected a LID, such as 12, or a GID, such as fe80::2:c903:1:2"
    )


def describe(destination: Address) -> str:
    return f"LID {destination}" if isinstance(destination, int) else f"GID {destination}"
