import logging

import pytest


@pytest.fixture(autouse=True)
def _quiet(caplog):
    """Connections end with unconfirmed bytes all the time here, and the model judges that."""
    caplog.set_level(logging.ERROR, "burstwire")
