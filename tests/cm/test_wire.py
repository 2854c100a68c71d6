"""A real endpoint against a scripted client: the wire format, and the faults of DAPL's connection manager."""

import struct

import pytest

import burstwire as bw
from tests.support import wire_v1 as wire
from tests.support.peer import wait_until

PATIENCE = 20


@pytest.fixture
def endpoint():
    with bw.Endpoint(secret="sesame") as endpoint:
        yield endpoint


@pytest.fixture
def client(endpoint):
    client = wire.Client(endpoint.address, secret=b"sesame", private_data=b"hello")
    with client.socket:
        yield client


def test_version_1_connects_and_carries_messages_both_ways(endpoint, client):
    listener = endpoint.listen(on_request=lambda request: request.private_data.upper())
    reply = client.connect()
    given = reply.pop(wire.PROOF)
    transcript = wire.message(wire.REP, client.id, client.remote_id, reply)
    assert given == wire.proof(b"sesame", b"burstwire listener", client.transcript(), transcript)
    assert reply[wire.PRIVATE_DATA] == b"HELLO"

    connection = listener.accept(timeout=PATIENCE)
    assert (connection.limits.window, connection.limits.mtu) == (1 << 20, 512)
    client.write(wire.record(wire.WHOLE, b"one") + wire.record(wire.BEGIN, length=9))
    client.write(
        wire.record(wire.PART, b"gone") + wire.record(wire.ABORT) + wire.record(wire.BEGIN, length=3)
    )
    client.write(wire.record(wire.PART, b"t") + wire.record(wire.PART, b"wo") + wire.record(wire.END))
    assert list(connection) == [b"one", b"two"]

    connection.send(b"three")
    flags, body = next((flags, body) for kind, flags, body in client.packets() if kind == wire.DATA)
    ack_size = 32 + 8 * body[47] if flags & 0x10 else 0
    assert (body[8:16], body[16 + ack_size :]) == (bytes(8), wire.record(wire.WHOLE, b"three"))
    client.send(wire.ACK, client.remote_id, struct.pack("<QQQIHBBII", 16, 0, 1, 1 << 20, 0, 0, 1, 0, 1))
    connection.flush(timeout=PATIENCE)
    connection.abort()


def test_a_later_release_may_offer_more(endpoint):
    listener = endpoint.listen()
    later = {wire.PATHS: b"warp,udp", 100: b"a field from the future"}
    client = wire.Client(endpoint.address, secret=b"sesame", extra_fields=later, versions=(1, 9))
    with client.socket:
        assert client.connect()[wire.PATHS] == b"udp"
        assert listener.accept(timeout=PATIENCE).transport == "udp"


def test_no_version_in_common_is_said(endpoint):
    client = wire.Client(endpoint.address, versions=(200, 201))
    with client.socket:
        client.request()
        kind, _, fields = client.hear()
    assert (kind, fields[wire.REASON]) == (wire.REJ, b"\x05")


def test_an_unproved_address_costs_no_state(endpoint, client):
    requests = []
    endpoint.listen(on_request=requests.append)
    client.cookie = bytes(24)
    client.request()
    assert client.sync() == [wire.CHALLENGE]
    assert (requests, endpoint.stats()["handshakes"]) == ([], 0)


def test_a_lost_rej_does_not_raise_the_request_again(endpoint, client):
    requests = []

    def refuse(request):
        requests.append(request)
        raise bw.Rejected("not today")

    endpoint.listen(on_request=refuse)
    assert client.ask() == (wire.REJ, {wire.REASON: b"\x02", wire.TEXT: b"not today"})
    client.request()
    assert client.sync() == [wire.REJ]
    assert len(requests) == 1


def test_no_listener_differs_from_a_rejection(client):
    kind, fields = client.ask()
    assert (kind, fields[wire.REASON]) == (wire.REJ, b"\x01")


def test_a_late_copy_of_the_request_opens_no_second_connection(endpoint, client):
    requests = []
    listener = endpoint.listen(on_request=requests.append)
    client.connect()
    connection = listener.accept(timeout=PATIENCE)
    client.request()
    client.say(wire.DREQ)
    assert client.hear(skipping=[wire.REP])[0] == wire.DREP
    connection.close()
    client.request()
    assert client.sync() == []
    assert (len(requests), endpoint.stats()["handshakes"]) == (1, 0)


def test_the_reply_is_repeated_until_the_rtu(endpoint, client):
    listener = endpoint.listen()
    first = client.ask()
    assert client.hear() == (wire.REP, client.remote_id, first[1])
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=0)


def test_data_that_overtakes_the_rtu_counts_as_one(endpoint, client):
    listener = endpoint.listen()
    client.ask()
    client.write(wire.record(wire.WHOLE, b"early"))
    assert listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE) == b"early"


def test_a_dreq_that_overtakes_the_rtu_is_answered_each_time(endpoint, client):
    listener = endpoint.listen()
    client.ask()
    for _ in range(2):
        client.say(wire.DREQ)
        assert client.hear(skipping=[wire.REP])[:2] == (wire.DREP, client.remote_id)
    with pytest.raises(bw.PeerLost):
        listener.accept(timeout=PATIENCE).recv(timeout=PATIENCE)


def test_a_ping_for_an_unknown_connection_gets_a_reset(client):
    client.send(wire.PING, 12345, struct.pack("<Q", client.id))
    assert next(client.packets())[0] == wire.RESET


def test_only_a_real_exchange_makes_the_manager_poll(endpoint, client):
    driver, rounds = endpoint._runtime.driver, []
    _listener = endpoint.listen()
    wait_until(lambda: driver.after_round)
    driver._clock = lambda: 1000.0
    driver.after_round = lambda now: rounds.append(driver._lively)
    client.send(wire.CONTROL, 0, b"junk")
    client.request()
    assert client.hear()[0] == wire.CHALLENGE
    client.sync()
    assert rounds
    assert not any(rounds)
    client.connect()
    client.sync()
    assert any(rounds)
