"""`burstwire.testing`, used as its page shows."""

import contextlib
import time

import pytest

import burstwire as bw
from burstwire import testing
from burstwire.testing import Network

PATIENCE = 30


@pytest.fixture
def join():
    """Makes endpoints, and aborts them after the test."""
    endpoints = []

    def make(network, **params):
        endpoints.append(bw.Endpoint(transport=network.transport, **params))
        return endpoints[-1]

    yield make
    for endpoint in endpoints:
        with contextlib.suppress(bw.Error):
            endpoint.close(timeout=0)


def pair(near, far, service=0):
    with far.listen(service) as listener:
        return near.connect(listener.address, timeout=PATIENCE), listener.accept(timeout=PATIENCE)


def crosses(sender, receiver, timeout=PATIENCE):
    sender.send(b"ping")
    with contextlib.suppress(bw.Timeout):
        return receiver.recv(timeout=timeout) == b"ping"
    return False


def test_the_public_names():
    assert testing.__all__ == ["Network"]
    assert [name for name in dir(Network()) if name[0] != "_"] == ["configure", "partition", "transport"]


@pytest.mark.parametrize(
    ("fault", "counter"), [("loss", "resends"), ("duplicate", "duplicates"), ("reorder", "lost_packets")]
)
def test_a_fault_happens_and_is_hidden(join, fault, counter):
    network = Network(1, **{fault: 0.2})
    client, server = pair(join(network), join(network))
    messages = [bytes([number]) * 3000 for number in range(200)]
    client.send_many(messages)
    assert [server.recv(timeout=PATIENCE) for _ in messages] == messages
    assert client.stats()[counter] + server.stats()[counter] > 0
    assert client.transport == "sim"


def test_configure_changes_only_what_is_named(join):
    network = Network()
    client, server = pair(join(network), join(network))
    network.configure(delay=0.1)
    network.configure(loss=0)
    started = time.monotonic()
    assert crosses(client, server)
    assert time.monotonic() - started >= 0.1


def test_a_partition_separates_its_group_from_all_others(join):
    network = Network()
    one, two, outsider = join(network), join(network), join(network)
    inside, across = pair(one, two), pair(outsider, two)
    with network.partition(one.address, two.address), one.listen(7) as listener:
        assert crosses(*inside)
        assert not crosses(*across, timeout=0.1)
        assert not crosses(*across[::-1], timeout=0.1)
        with pytest.raises(bw.Timeout):
            join(network).connect(listener.address, timeout=0.1)
    assert [end.recv(timeout=PATIENCE) for end in across] == [b"ping"] * 2


def test_partitions_nest_and_end_with_an_exception(join):
    network = Network()
    client, server = pair(join(network), join(network))
    with network.partition(client.peer):
        with pytest.raises(KeyError), network.partition(client.peer):
            raise KeyError
        assert not crosses(client, server, timeout=0.1)
    assert server.recv(timeout=PATIENCE) == b"ping"


def test_a_long_partition_loses_the_peer(join):
    network = Network()
    client, _server = pair(join(network, peer_timeout=0.3), join(network))
    with network.partition(client.peer), pytest.raises(bw.PeerLost, match=client.peer):
        client.recv(timeout=PATIENCE)


def test_networks_are_separate(join):
    with join(Network()).listen() as listener:
        other = Network()
        stranger = bw.Endpoint("127.0.0.1:1", transport=other.transport)
        with stranger, pytest.raises(bw.Unreachable, match="nothing listens"):
            stranger.connect(listener.address, timeout=PATIENCE)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": -1},
        {"seed": "1"},
        {"loss": 5},
        {"loss": "5%"},
        {"duplicate": -0.1},
        {"reorder": float("nan")},
        {"delay": -1},
    ],
    ids=str,
)
def test_a_bad_value_is_named(options):
    with pytest.raises(bw.ConfigError, match=f"^{next(iter(options))}="):
        Network(**options)


@pytest.mark.parametrize("addresses", [(), ("127.0.0.1:0",), ("nonsense",), (7000,)], ids=str)
def test_a_partition_needs_bound_addresses(addresses):
    with pytest.raises(bw.ConfigError, match="address"), Network().partition(*addresses):
        pass
