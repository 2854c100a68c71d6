"""A real endpoint against an independent client, whose lane may carry anything."""

import contextlib
import socket
import struct

import pytest
from hypothesis import strategies as st

from tests.support import wire_v1 as v1
from tests.support import wire_v2 as v2
from tests.support.fuzzing import fuzz
from tests.support.peer import PATIENCE, Local, wait_until
from tests.support.traffic import MiB, fingerprint, payload
from tests.support.wire_lane import WITH_TCP, Lane
from tests.transports.conftest import SECRET

#: Longer than the client's window.
MESSAGE = payload(MiB + 77)
CLIENTS = pytest.mark.parametrize("kind", [v1.Client, v2.Client], ids=["clear", "encrypted"])


@contextlib.contextmanager
def connected(listener, kind):
    client = kind(listener.address, secret=SECRET, extra_fields=WITH_TCP)
    with client.socket:
        client.connect()
        conn, lane = listener.accept(timeout=PATIENCE), Lane(client)
        with lane.socket, contextlib.ExitStack() as stack:
            stack.callback(conn.abort)
            yield client, lane, conn


def offer_message(client, lane, change_records=bytes, change_bytes=bytes):
    """Offers all but the last byte of MESSAGE, and returns whether that was taken."""
    records, data = lane.offer(MESSAGE[:-1])
    client.write(v1.record(v1.BEGIN, length=len(MESSAGE)) + change_records(records))
    changed = change_bytes(data)

    def pour():
        with contextlib.suppress(OSError):
            lane.socket.sendall(changed)
            if changed != data or change_records is not bytes:
                lane.socket.shutdown(socket.SHUT_WR)

    Local().start(pour)
    return lane.was_taken()


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@CLIENTS
def test_offers_are_taken_from_the_socket(listener, kind):
    with connected(listener, kind) as (client, lane, conn):
        assert lane.open()
        for _ in range(2):
            transfer = conn.irecv()
            assert offer_message(client, lane)
            client.write(v1.record(v1.PART, MESSAGE[-1:]))
            assert fingerprint(transfer.wait(timeout=PATIENCE)) == fingerprint(MESSAGE)
        assert conn.stats()["lane_bytes_received"] == 2 * (len(MESSAGE) - 1)


@CLIENTS
def test_a_hello_opens_one_socket_only(endpoint, listener, kind):
    with connected(listener, kind) as (client, lane, _):
        replayed, later = Lane(client), Lane(client, 2)
        with replayed.socket, later.socket:
            assert (lane.open(), replayed.open(), later.open()) == (True, False, True)
            assert endpoint.stats()["tcp_lanes"] == 1


def test_a_hello_without_the_keys_opens_nothing(endpoint, listener):
    with connected(listener, v2.Client) as (client, lane, _):
        assert not lane.open(flip(-1)(lane.hello()))
        assert (endpoint.stats()["tcp_forged"], endpoint.stats()["tcp_lanes"]) == (1, 0)
        genuine = Lane(client)
        with genuine.socket:
            assert genuine.open()


@CLIENTS
@pytest.mark.parametrize("at", [0, 65535, 65536, 65551, 65552, -17, -5, -1])
def test_a_changed_byte_gets_the_offer_declined(endpoint, listener, kind, at):
    with connected(listener, kind) as (client, lane, conn):
        assert lane.open()
        transfer = conn.irecv()
        assert not offer_message(client, lane, change_bytes=flip(at))
        counter = "tcp_forged" if conn.encrypted else "tcp_bad_checksum"
        assert (endpoint.stats()[counter], transfer.done()) == (1, False)


NUMBERS = st.sampled_from([0, 1, 2, 16, 65552, 2**26, 2**26 + 1, 2**32 - 1]) | st.integers(0, 2**32 - 1)
CHANGES = st.tuples(
    st.none() | st.tuples(st.integers(0, 15), st.binary(min_size=1, max_size=8)),
    st.none() | st.tuples(NUMBERS | st.integers(0, 2**64 - 1), NUMBERS, st.integers(0, 2)),
    st.none() | st.tuples(st.integers(0, MiB), st.integers(0, 70000), st.binary(max_size=40)),
)


@CLIENTS
def test_whatever_is_offered_is_answered_and_nothing_false_is_taken(endpoint, listener, kind):
    def check(changes):
        hello, offer, splice = changes

        def change_bytes(data):
            at, cut, added = splice
            return data[:at] + added + data[at + cut :]

        def change_records(records):
            return records[:8] + struct.pack("<QII", *offer) + records[24:]

        with connected(listener, kind) as (client, lane, conn):
            if hello:
                (at, added), genuine = hello, lane.hello()
                lane.socket.sendall(genuine[:at] + added + genuine[at + len(added) :])
                lane.socket.shutdown(socket.SHUT_WR)
            else:
                assert lane.open()
            transfer = conn.irecv()
            if offer_message(
                client, lane, change_records if offer else bytes, change_bytes if splice else bytes
            ):
                client.write(v1.record(v1.PART, MESSAGE[-1:]))
                received = transfer.wait(timeout=PATIENCE)
                assert fingerprint(received) == fingerprint(MESSAGE)
            else:
                assert hello or offer or splice

    fuzz(check, CHANGES, examples=100)
    wait_until(lambda: endpoint.stats()["tcp_lanes"] == endpoint.stats()["tcp_sockets"] == 0)
