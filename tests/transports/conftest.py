import pytest

import burstwire as bw

SECRET = b"correct horse battery staple"


@pytest.fixture
def endpoint():
    """It is aborted at the end, since an independent client confirms nothing by itself."""
    with bw.Endpoint(secret=SECRET) as endpoint:
        yield endpoint
        endpoint._runtime.abort()


@pytest.fixture
def listener(endpoint):
    return endpoint.listen()
