"""When a connection is encrypted, and when it is refused for that."""

import pytest

import burstwire as bw
from burstwire import aio
from tests.support import wire_v1
from tests.support.traffic import exchange

SECRET = "correct horse battery staple"
CHOICES = [None, True, False]


@pytest.mark.parametrize("listening", CHOICES)
@pytest.mark.parametrize("dialling", CHOICES)
@pytest.mark.parametrize("transport", ["udp", "shm", "auto"])
def test_each_pair_of_wishes(transport, dialling, listening):
    wishes, requests = {dialling, listening}, []
    with (
        bw.Endpoint(secret=SECRET, transport=transport, encrypt=listening) as server,
        bw.Endpoint(secret=SECRET, encrypt=dialling) as client,
        server.listen(
            on_request=lambda request: requests.append(request.private_data) or b"welcome"
        ) as listener,
    ):
        # The second connection has the first one's cookie.
        for count in 1, 2:
            if wishes == {True, False} and transport not in ("shm", "auto"):
                with pytest.raises(bw.AuthError, match=r"encrypt=True.*encrypt=False"):
                    client.connect(listener.address, private_data=b"hello")
                assert requests == []
                continue
            near, far = client.connect(listener.address, private_data=b"hello"), listener.accept()
            assert near.transport == transport.replace("auto", "shm")
            assert near.encrypted is far.encrypted is (near.transport != "shm" and False not in wishes)
            assert (near.private_data, far.private_data, requests) == (
                b"welcome",
                b"hello",
                [b"hello"] * count,
            )
            exchange(near, far)


def test_without_a_secret_nothing_is_encrypted():
    with bw.listen("127.0.0.1:0", transport="udp") as listener, bw.connect(listener.address) as conn:
        assert conn.encrypted is False
        with pytest.raises(bw.AuthError, match="no secret"):
            bw.connect(listener.address, secret=SECRET, encrypt=True, transport="udp")


def test_insisting_needs_a_secret_unless_nothing_can_leave_the_host():
    with pytest.raises(bw.ConfigError, match="needs a secret"):
        bw.Endpoint(encrypt=True)
    options = {"encrypt": True, "transport": "shm"}
    with (
        bw.listen("127.0.0.1:0", **options) as listener,
        bw.connect(listener.address, private_data=b"x", **options),
    ):
        assert listener.accept().private_data == b"x"


def test_a_client_of_version_1_is_served_in_clear_unless_the_listener_insists():
    for encrypt, answer in (None, wire_v1.REP), (True, wire_v1.REJ):
        with bw.listen("127.0.0.1:0", secret=SECRET, encrypt=encrypt) as listener:
            client = wire_v1.Client(listener.address, secret=SECRET.encode())
            with client.socket:
                assert client.ask()[0] == answer


def test_private_data_is_not_sent_to_another_host_that_cannot_encrypt(veth):
    near, far = veth()
    with far.entered():
        endpoint = bw.Endpoint(f"{far.ipv4}:0", secret=SECRET, encrypt=False)
    with endpoint, endpoint.listen() as listener, near.entered():
        with pytest.raises(bw.AuthError, match="encrypt=False"):
            bw.connect(listener.address, private_data=b"x", secret=SECRET, encrypt=True)
        assert endpoint.stats()["requests_refused"] == 0


@pytest.mark.parametrize(
    ("typed", "is_encrypted"),
    [
        ("1", True),
        (" True\n", True),
        ("", True),
        ("auto", True),
        ("0", False),
        ("'off'", False),
        ("NO", False),
    ],
)
def test_the_variable(monkeypatch, typed, is_encrypted):
    monkeypatch.setenv("BURSTWIRE_ENCRYPT", typed)
    options = {"secret": SECRET, "transport": "udp"}
    with bw.listen("127.0.0.1:0", **options) as listener, bw.connect(listener.address, **options) as conn:
        assert conn.encrypted is is_encrypted
    with bw.listen("127.0.0.1:0", encrypt=True, **options) as listener:
        assert bw.connect(listener.address, encrypt=True, **options).encrypted


def test_other_values_are_refused(monkeypatch):
    for value in "no", 0, 1:
        with pytest.raises(bw.ConfigError, match="True, False or None"):
            aio.Endpoint(secret=SECRET, encrypt=value)
    monkeypatch.setenv("BURSTWIRE_ENCRYPT", "maybe")
    with pytest.raises(bw.ConfigError, match="BURSTWIRE_ENCRYPT='maybe'"):
        bw.Endpoint()
