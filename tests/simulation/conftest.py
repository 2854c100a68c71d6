import contextlib
import logging

import pytest

from tests.simulation.cluster import SECOND, Cluster, Node


@pytest.fixture(autouse=True)
def _quiet(caplog):
    """Connections end with unconfirmed bytes all the time here, and the model judges that."""
    caplog.set_level(logging.ERROR, "burstwire")


@pytest.fixture
def two_nodes():
    """Makes endpoints on ports 1 and 2, and `count` pairs of a client on the first and its server."""
    with contextlib.ExitStack() as stack:

        def make(count, delay=50e-6, **params):
            cluster = stack.enter_context(contextlib.closing(Cluster(0, delay=delay)))
            near, far = Node(cluster, 1, **params), Node(cluster, 2, **params)
            listener = far.listen() if count else None
            attempts = [near.dial(2) for _ in range(count)]
            cluster.run_for(SECOND // 4)
            return near, far, [(attempt.take(), listener.accept(timeout=0)) for attempt in attempts]

        yield make
