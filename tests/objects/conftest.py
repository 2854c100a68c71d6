import pytest

from tests.support import local


@pytest.fixture(scope="module")
def pair():
    with local.pair() as ends:
        yield ends
