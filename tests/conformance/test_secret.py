"""Promise 8: who may connect."""

import pickle

import pytest

import burstwire as bw
from tests.support.traffic import exchange
from tests.support.world import REAL


@pytest.fixture(autouse=True)
def no_secret_in_the_environment(monkeypatch):
    monkeypatch.delenv("BURSTWIRE_SECRET", raising=False)


def test_equal_secrets_connect(world):
    exchange(*world.pair(secret="open sesame"))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("hunter2", "hunter3"), ("hunter2", None), (None, "hunter2")],
    ids=["wrong", "missing", "unasked"],
)
def test_unequal_secrets_are_refused_before_on_request(world, ours, theirs):
    seen = []
    endpoint = world.near.endpoint(secret=ours, allow_anonymous=ours is None)
    listener = endpoint.listen(on_request=seen.append)
    with pytest.raises(bw.AuthError) as caught:
        world.far.connect(listener.address, secret=theirs)
    assert "hunter" not in str(caught.value)
    with pytest.raises(bw.Timeout):
        listener.accept(timeout=world.moment)
    assert seen == []
    exchange(world.far.connect(listener.address, secret=ours), world.near.accept(listener))


def test_a_wrong_secret_is_counted(world):
    endpoint = world.near.endpoint(secret="right")
    with pytest.raises(bw.AuthError):
        world.far.connect(endpoint.listen().address, secret="wrong")
    assert endpoint.stats()["auth_failures"] >= 1


def test_the_secret_may_come_from_the_environment(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("BURSTWIRE_SECRET", "from the environment")
        listener = world.near.listen(secret=None)
    with pytest.raises(bw.AuthError):
        world.far.connect(listener.address, secret=None)
    exchange(world.far.connect(listener.address, secret="from the environment"), world.near.accept(listener))


def test_the_secret_is_never_shown(world):
    endpoint = world.near.endpoint(secret="hunter2")
    listener = endpoint.listen()
    conn = world.near.connect(listener.address, secret="hunter2")
    shown = [endpoint, endpoint.limits, endpoint.stats(), listener, listener.address, conn, conn.limits]
    assert "hunter2" not in repr(shown)


@pytest.mark.transports(*REAL)
def test_listening_beyond_loopback_takes_a_secret_or_consent(world):
    for listen in (
        lambda: world.near.listen("0.0.0.0:0", secret=None),
        lambda: world.near.endpoint("0.0.0.0:0", secret=None).listen(),
    ):
        with pytest.raises(bw.ConfigError, match=r"(?s)secret.*allow_anonymous"):
            listen()
    host = world.address.rpartition(":")[0]
    wildcard = "[::]:0" if ":" in host else "0.0.0.0:0"
    for options in ({"secret": "s3cret"}, {"secret": None, "allow_anonymous": True}):
        listener = world.near.listen(wildcard, **options)
        address = f"{host}:{listener.address.rpartition(':')[2]}"
        exchange(world.far.connect(address, secret=options["secret"]), world.near.accept(listener))


def test_nothing_is_unpickled(world):
    data = pickle.dumps({"an": "object"})
    listener = world.near.listen()
    world.far.connect(listener.address, private_data=data).send(data)
    near = world.near.accept(listener)
    assert near.private_data == near.recv() == data
