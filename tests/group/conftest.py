import pytest

from tests.support.groups import Ranks

#: With a named transport, every rank counts as a host of its own.
TRANSPORTS = {"one host": "auto", "udp": "udp"}
over_udp = pytest.mark.parametrize("transport", ["udp"])


@pytest.fixture(params=TRANSPORTS.values(), ids=TRANSPORTS.keys())
def transport(request):
    return request.param


@pytest.fixture
def ranks(spawn, transport):
    """Makes a group of so many fresh processes."""
    return lambda size, **options: Ranks([spawn() for _ in range(size)], **{"transport": transport} | options)
