import pytest

from tests.support import world as worlds


def pytest_generate_tests(metafunc):
    worlds.parametrize(metafunc, ("shm", "udp", "tcp"))


@pytest.fixture
def world(request, transport):
    with worlds.World.for_test(request, transport, "127.0.0.1") as made:
        yield made
