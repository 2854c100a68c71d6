"""A release and the current build talk to each other, with either as the listener and as the sender."""

import contextlib
import random
from typing import Any, NamedTuple

import pytest

import burstwire as bw
from tests.cli import support
from tests.support import objects, peer, traffic
from tests.support.traffic import PART, KiB, MiB

WINDOW = 256 * KiB
SIZES = [0, 1, 64, 5000, PART, PART + 1, WINDOW - KiB, WINDOW + 1, 0, 5 * MiB, 8]


class End(NamedTuple):
    process: Any
    conn: Any

    def start(self, function, *args):
        return self.process.start(function, self.conn, *args)

    def run(self, function, *args):
        return self.start(function, *args).result()


@pytest.fixture(params=["shm", "udp"])
def transport(request):
    return request.param


@pytest.fixture(params=[None, "a shared secret"], ids=["open", "secret"])
def secret(request):
    return request.param


@pytest.fixture(params=[1, -1], ids=["release listens", "current listens"])
def order(request):
    """A step that turns (release, current) into (listener, client)."""
    return request.param


@pytest.fixture
def endpoints(release, order, transport):
    """Makes the listener's and the client's process and endpoint, given the secret of each."""
    with contextlib.ExitStack() as stack:

        def make(*secrets):
            for process, secret in zip([release, peer.Local()][::order], secrets, strict=True):
                options = {"transport": transport, "secret": secret, "window": WINDOW}
                endpoint = process.run(objects.construct, "burstwire", "Endpoint", (), options)
                stack.callback(process.run, objects.release, [endpoint])
                yield process, endpoint

        yield make


@pytest.fixture(params=[1, -1], ids=["listener sends", "client sends"])
def ends(request, endpoints, secret):
    """The sender and the receiver."""
    (server, listening), (client, dialling) = endpoints(secret, secret)
    listener = listening.listen()
    dialled = dialling.connect(listener.address)
    return [End(server, listener.accept()), End(client, dialled)][:: request.param]


def test_the_handshake_carries_private_data_and_refusals(endpoints, secret, transport):
    def on_request(request):
        if not request.private_data:
            raise bw.Rejected("say who you are")
        return request.private_data[::-1]

    (_, listening), (_, dialling) = endpoints(secret, secret)
    listener, data = listening.listen(7, on_request=on_request), traffic.payload(512)
    with pytest.raises(bw.Rejected, match="say who you are"):
        dialling.connect(listener.address)
    dialled, accepted = dialling.connect(listener.address, private_data=data), listener.accept()
    assert (accepted.private_data, dialled.private_data) == (data, data[::-1])
    assert accepted.transport == dialled.transport == transport


def test_insisting_on_encryption_leaves_only_shared_memory_with_the_release(release, order, transport):
    options = {"transport": transport, "secret": "a shared secret"}
    old = release.run(objects.construct, "burstwire", "Endpoint", (), options)
    with contextlib.closing(old), bw.Endpoint(encrypt=True, **options) as new:
        listening, dialling = [old, new][::order]
        listener = listening.listen()
        if transport == "shm":
            traffic.exchange(dialling.connect(listener.address), listener.accept())
        else:
            with pytest.raises(bw.AuthError, match=r"encrypt=True.*a release that cannot"):
                dialling.connect(listener.address)


@pytest.mark.parametrize("secrets", [("one", "another"), ("one", None), (None, "one")], ids=str)
def test_secrets_that_differ_are_refused(endpoints, secrets):
    (_, listening), (_, dialling) = endpoints(*secrets)
    with pytest.raises(bw.AuthError):
        dialling.connect(listening.listen().address)


def test_messages_of_every_size_arrive(ends):
    sender, receiver = ends
    reading = receiver.start(traffic.expect_sizes, SIZES)
    sender.run(traffic.send_sizes, SIZES)
    reading.result()


def test_a_withdrawn_send_delivers_nothing(ends):
    sender, receiver = ends
    # A receiver that reads ahead takes one of these in unasked. The last one times out half-way.
    count = sender.run(traffic.fill, 4 * WINDOW, 0.05)
    receiver.run(traffic.expect_numbered, count, 4 * WINDOW)
    reading = receiver.start(lambda conn: conn.recv())
    sender.conn.send(b"after")
    assert reading.result() == b"after"


def test_shutdown_ends_one_direction(ends):
    sender, receiver = ends
    sender.conn.send(b"question")
    sender.conn.shutdown()
    assert receiver.run(list) == [b"question"]
    receiver.conn.send(b"answer")
    assert sender.conn.recv() == b"answer"


@pytest.mark.parametrize(("ending", "error"), [("close", bw.Closed), ("abort", bw.PeerLost)])
def test_the_peer_learns_how_a_connection_ended(ends, ending, error):
    sender, receiver = ends
    sender.conn.send(b"last")
    if ending == "abort":
        sender.conn.flush()
    getattr(sender.conn, ending)()
    assert receiver.conn.recv() == b"last"
    # This is shorter than `peer_timeout`, after which mere silence would raise `PeerLost`.
    with pytest.raises(error):
        receiver.conn.recv(timeout=5)


def test_the_send_command_reaches_the_recv_command(release_env, order, transport, secret, tmp_path):
    data, copy = random.randbytes(9 * MiB + 1), tmp_path / "copy"
    shared = {"BURSTWIRE_SECRET": secret} if secret else {}
    receiving, sending = [shared | release_env, shared][::order]
    with support.listening("recv", "127.0.0.1:0", "-o", copy, env=receiving) as (receiver, address):
        sent = support.run("send", "-", address, "--transport", transport, input=data, env=sending)
        support.assert_succeeded(sent)
        support.assert_succeeded(support.finish(receiver))
    assert traffic.fingerprint(copy.read_bytes()) == traffic.fingerprint(data)
