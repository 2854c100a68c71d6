"""A fabric runs in clear, unless an end insists. Then nothing goes by RDMA, which would bypass the keys."""

import pytest

from tests.rdma.device import support
from tests.support.traffic import KiB, MiB, exchange

SECRET = "correct horse battery staple"


@pytest.mark.parametrize("start", ["ip", "fabric"])
@pytest.mark.parametrize(("listening", "dialling"), [(None, None), (True, None), (None, True)])
def test_verbs_are_encrypted_only_if_an_end_insists(world, start, listening, dialling):
    where, options = "ib://" if start == "fabric" else world.address, {"secret": SECRET, "window": 64 * KiB}
    listener = world.far.endpoint(where, encrypt=listening, **options).listen()
    near = world.near.own(world.near.endpoint(where, encrypt=dialling, **options).connect(listener.address))
    far = world.far.accept(listener)
    assert near.transport == far.transport == "verbs"
    assert near.encrypted is far.encrypted is bool(listening or dialling)
    exchange(near, far)
    if near.encrypted:
        support.transfer(world.near, near, world.far, far, [0, 5000, MiB, MiB, MiB])
        assert far.stats().get("rdma_bytes_received", 0) == 0
    else:
        support.until_by_rdma(world.near, near, world.far, far)
