import pytest

from tests.release import builds
from tests.support.peer import Process


@pytest.fixture(scope="session", params=builds.RELEASES)
def release_env(request):
    return builds.environment(request.param)


@pytest.fixture(scope="session")
def release(release_env):
    """A process that runs the release."""
    with Process(env=release_env) as process:
        yield process
