import sys

import pytest

from burstwire.aio import _reactor
from tests.support import world as worlds

#: The near side's API: a module with `Endpoint`, `listen`, `connect` and `Selector`, whose calls block.
#: Another face joins through an adapter of that shape. The far side always uses `burstwire` itself.
FACES = {
    "sync": "burstwire",
    "asyncio": "tests.conformance.blocking_aio",
    "uvloop": "tests.conformance.blocking_uvloop",
}

#: The faces of `burstwire.aio` run on one transport each, and on the others with --soak.
#: `--transport tcp` runs asyncio too.
_USUAL = {FACES["asyncio"]: "shm", FACES["uvloop"]: "udp"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    asked_for = (FACES["asyncio"], "tcp") if config.getoption("--transport") else None
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if (case.get("world"), case.get("transport")) == asked_for:
            continue
        if case.get("world") in _USUAL and case["transport"] != _USUAL[case["world"]]:
            item.add_marker(pytest.mark.soak)


def pytest_generate_tests(metafunc):
    worlds.parametrize(metafunc, (*worlds.REAL, "sim"))


@pytest.fixture(params=FACES.values(), ids=FACES.keys())
def world(request, transport, monkeypatch):
    # The sweep would turn a lost wake-up into a delay that no test notices.
    monkeypatch.setattr(_reactor, "_SWEEP", 1e6)
    with worlds.World.for_test(request, transport, request.config.getoption("--host"), request.param) as made:
        yield made
        # Importing a module that needs the GIL turns it on for good, and the suite would then prove nothing.
        if "t" in sys.abiflags:
            assert not sys._is_gil_enabled()


@pytest.fixture
def pair(world):
    """The near and the far end of one connection."""
    return world.pair()
