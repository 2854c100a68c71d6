"""The comparison with TLS runs for both libraries."""

import pytest

from benches import tls
from benches.compare import links
from benches.compare.libraries import OURS


@pytest.mark.parametrize("library", [OURS, tls.TLS])
def test_each_row_gets_a_figure(library):
    with links.one_host() as places:
        figures = tls.measure(library, places, 0.01)
    assert tuple(figures) == tls.WORKS
    assert all(figure > 0 for figure in figures.values())
