import pytest

from tests.support import world as worlds


def pytest_generate_tests(metafunc):
    worlds.parametrize(metafunc, ("verbs",))


@pytest.fixture
def world(request, transport):
    with worlds.World.for_test(request, transport, request.config.getoption("--host")) as made:
        yield made
