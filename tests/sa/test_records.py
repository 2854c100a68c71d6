"""Path queries as bytes, and our copies of rdma-core's layouts."""

import ctypes
import subprocess
from ipaddress import IPv6Address
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burstwire.errors import ConfigError
from burstwire.sa import PathRecord, _records, _umad
from burstwire.sa._records import Reply
from tests.support import needs

gids = st.ip_addresses(v=6)
lids = st.integers(1, 0xBFFF)


def bits(count):
    return st.integers(0, 2**count - 1)


records = st.builds(
    PathRecord,
    dgid=gids,
    sgid=gids,
    dlid=lids,
    slid=lids,
    service_level=bits(4),
    mtu=st.sampled_from([256, 512, 1024, 2048, 4096]),
    rate=bits(6),
    packet_lifetime=bits(6),
    pkey=bits(16),
    hop_limit=bits(8),
    traffic_class=bits(8),
    flow_label=bits(20),
    reversible=st.booleans(),
)


def header(transaction, status=0):
    start = bytes.fromhex(f"01030281 {status:04x} 0000 aabbccdd {transaction:08x} 0035")
    return start.ljust(56, b"\0")


def encode(record, noise=0):
    """Field by field as the specification lists them, with `noise` in all that a reader must ignore."""
    fields = [
        *[(64, None), (128, int(record.dgid)), (128, int(record.sgid)), (16, record.dlid), (16, record.slid)],
        *[(4, None), (20, record.flow_label), (8, record.hop_limit), (8, record.traffic_class)],
        *[(1, record.reversible), (7, None), (16, record.pkey), (12, None), (4, record.service_level)],
        *[(2, None), (6, record.mtu.bit_length() - 8), (2, None), (6, record.rate)],
        *[(2, None), (6, record.packet_lifetime), (56, None)],
    ]
    number = 0
    for width, value in fields:
        number = number << width | (noise % 2**width if value is None else value)
    return number.to_bytes(64)


@given(records, bits(32), bits(64))
def test_every_field_is_read_from_its_own_bits(record, transaction, noise):
    mad = (header(transaction) + encode(record, noise)).ljust(256, b"\xff")
    assert Reply.parse(mad) == Reply(transaction, record)


@given(records, st.integers(0, 119))
def test_a_truncated_reply_gives_no_record(record, length):
    reply = Reply.parse((header(1) + encode(record))[:length])
    assert reply is None if length < 56 else f"not {length - 56}" in reply.refusal


@given(st.sampled_from([b"", header(1)[:4], header(1)]), st.binary(max_size=300) | st.binary(min_size=64))
def test_any_bytes_give_a_usable_record_or_none(start, rest):
    reply = Reply.parse(start + rest)
    if reply and reply.record:
        assert reply.refusal is None
        assert reply.record.mtu in (256, 512, 1024, 2048, 4096)
        assert 1 <= reply.record.dlid < 0xC000
        assert 1 <= reply.record.packet_lifetime_ms < 2**31
    elif start == header(1):
        assert "malformed" in reply.refusal


@given(records, st.sampled_from([0, 1, 2, 3, 16, 17]), st.integers(1, 255))
def test_other_kinds_of_datagram_are_ignored(record, offset, flip):
    mad = bytearray(header(1) + encode(record))
    mad[offset] ^= flip
    assert Reply.parse(bytes(mad)) is None


@given(records, st.integers(1, 0xFFFF) | st.sampled_from([0x0001, 0x0100, 0x0300]))
def test_a_status_is_busy_or_a_refusal_and_never_a_record(record, status):
    reply = Reply.parse(header(7, status) + encode(record))
    assert reply.record is None
    assert reply.refusal is None if status & 1 or status == 0x0100 else f"{status:#06x}" in reply.refusal


@given(bits(32), lids, gids, lids | gids)
def test_a_request_names_both_ends_in_one_way(transaction, lid, gid, destination):
    expected = bytearray(256)
    expected[:18] = bytes.fromhex(f"01030201 0000 0000 {transaction:016x} 0035")
    if isinstance(destination, int):
        expected[55], expected[96:100] = 0x30, destination.to_bytes(2) + lid.to_bytes(2)
    else:
        expected[55], expected[64:96] = 0x0C, destination.packed + gid.packed
    assert _records.request(transaction, lid, gid, destination) == expected
    expected[54], expected[106:108] = 0x20, b"\x80\x01"
    assert _records.request(transaction, lid, gid, destination, 0x8001) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [(12, 12), ("12", 12), (" 012 ", 12), ("0XbfFF", 0xBFFF), ("FE80::10:3", IPv6Address("fe80::10:3"))],
)
def test_destinations(text, expected):
    assert _records.parse_destination(text) == expected


@pytest.mark.parametrize(
    "text", [0, -1, "49152", "", "node7", "10.0.0.1", "1:2", "::", "ff12::1", "fe80::1%ib0", True, 1.0, None]
)
def test_a_bad_destination_is_named(text):
    with pytest.raises(ConfigError) as caught:
        _records.parse_destination(text)
    assert str(text) in str(caught.value)


def test_layouts_and_constants_match_the_headers():
    needs.require_tool("cc")
    headers = [f"infiniband/{name}.h" for name in ("umad", "umad_sa", "sa")]
    installed = all(Path("/usr/include", name).exists() for name in headers)
    needs.require(installed, "needs libibumad-dev and libibverbs-dev")
    claims = {
        "sizeof(umad_port_t)": ctypes.sizeof(_umad.UmadPort),
        "sizeof(struct umad_sa_packet)": _records.MAD_SIZE,
        "offsetof(struct umad_sa_packet, data)": _records._HEADER.size,
        "sizeof(struct ibv_path_record)": _records._RECORD.size,
        "UMAD_CLASS_SUBN_ADM": _records.SA_CLASS,
        "UMAD_SA_CLASS_VERSION": _records.SA_VERSION,
        "UMAD_QKEY": _umad._SA_QKEY,
        "UMAD_STATUS_BUSY": _records._BUSY,
        "UMAD_SA_STATUS_NO_RESOURCES << 8": _records._NO_RESOURCES,
    }
    for name, _ in _umad.UmadPort._fields_:
        claims[f"offsetof(umad_port_t, {name})"] = getattr(_umad.UmadPort, name).offset
        claims[f"sizeof(((umad_port_t *)0)->{name})"] = getattr(_umad.UmadPort, name).size
    # Older headers end at 600 Gb/s.
    rates = {code: gbps for code, gbps in _records._RATES.items() if gbps <= 600}
    claims |= {f"IBV_RATE_{gbps}_GBPS".replace(".", "_"): code for code, gbps in rates.items()}
    lines = [f"#include <{name}>" for name in ("stddef.h", *headers)]
    lines += [f'_Static_assert(({claim}) == {value}, "{claim}");' for claim, value in claims.items()]
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
