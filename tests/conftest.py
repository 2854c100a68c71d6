"""Options, markers and fixtures for the whole test tree."""

import contextlib

import pytest

pytest.register_assert_rewrite("tests.support.traffic")

from tests.support import needs, netns  # noqa: E402
from tests.support.peer import Process, Reusable  # noqa: E402


def pytest_addoption(parser):
    group = parser.getgroup("burstwire")
    group.addoption(
        "--transport",
        action="append",
        choices=["shm", "udp", "tcp", "sim", "verbs"],
        help="run the conformance suite and the scenarios on this transport; may be repeated "
        "(default: shm, udp, sim and a part on tcp)",
    )
    group.addoption(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="the address of this machine that the conformance suite listens on",
    )
    group.addoption("--encrypt", action="store_true", help="encrypt the connections of those suites")
    group.addoption(
        "--lanes", action="store_true", help="give their UDP connections a TCP socket for long messages"
    )
    group.addoption(
        "--slowdown",
        type=int,
        default=1,
        metavar="N",
        help="allow those suites N times the time, in an emulator",
    )
    group.addoption("--soak", action="store_true", help="also run the heavy tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "soak: a heavy test, run only with --soak")
    config.addinivalue_line("markers", "transports(*names): the test makes sense on these transports only")
    config.addinivalue_line("markers", "no_transport: set on a test that --transport has ruled out")


def pytest_collection_modifyitems(config, items):
    unwanted = {"no_transport"} if config.getoption("--soak") else {"no_transport", "soak"}
    kept, dropped = [], []
    for item in items:
        (dropped if unwanted & {mark.name for mark in item.iter_markers()} else kept).append(item)
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept


@pytest.fixture(scope="session")
def shared_peer():
    """One process for all the tests that leave it in good order."""
    with contextlib.closing(Reusable()) as reusable:
        yield reusable


@pytest.fixture
def spawn():
    """Starts `Process` peers, and kills those that remain after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Process(*args, **options))


@pytest.fixture
def veth():
    """Makes `netns.pair`s that last for the test."""
    needs.require_namespaces()
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(netns.pair(**options))


@pytest.fixture
def routed():
    """Makes `netns.routed` networks that last for the test."""
    needs.require_namespaces()
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(netns.routed(**options))


@pytest.fixture
def isolated():
    """A namespace with only loopback."""
    needs.require_namespaces()
    with netns.isolated() as namespace:
        yield namespace
