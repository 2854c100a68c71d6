"""The comparisons in a crowd run for both libraries."""

import pytest

from benches import crowds
from benches.compare.libraries import OURS
from tests.support import needs, netns


@pytest.mark.parametrize("library", [OURS, crowds.TCP])
def test_each_row_gets_a_figure(library):
    needs.require_namespaces()
    with netns.pair() as places:
        figures = crowds.measure_pairs(library, places, 0.05, 2) | crowds.measure_echoes(library, places, 50)
    assert figures[crowds.RATE] > 0
    assert figures[crowds.ECHOES] > 0
    assert figures[crowds.PACKETS] >= 2
