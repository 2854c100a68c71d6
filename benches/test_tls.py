"""The comparison with TLS runs for both libraries."""

import pytest

from benches import duel, tls
from benches.compare import links


@pytest.mark.parametrize("library", [duel.OURS, tls.TLS])
def test_each_row_gets_a_figure(library):
    with links.one_host() as places:
        figures = tls.measure(library, places, 0.01)
    assert figures.keys() == tls.TARGETS.keys()
    assert all(figure > 0 for figure in figures.values())
