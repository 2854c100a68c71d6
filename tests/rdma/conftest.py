import pytest

from tests.rdma import image, lab
from tests.support import needs


@pytest.fixture(scope="session")
def guest_image():
    reason = lab.missing()
    needs.require(reason is None, reason)
    try:
        return image.build()
    except image.LabError as error:
        needs.require(False, f"needs the guest's kernel: {error}")
