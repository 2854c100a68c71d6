"""The comparison of objects runs. It needs torch, which `make test-torch` installs."""

import pytest

from benches import objects
from benches.compare import links
from benches.compare.libraries import OURS, ZMQ


@pytest.mark.parametrize("library", [OURS, ZMQ])
def test_each_row_gets_a_figure(library):
    with links.one_host() as places:
        assert min(objects.measure(library, places, 0.01).values()) > 0
