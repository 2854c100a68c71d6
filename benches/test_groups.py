"""The comparison of collectives runs. It needs torch, which `make test-torch` installs."""

import pytest

from benches import groups
from benches.compare import links
from benches.compare.libraries import OURS


@pytest.mark.parametrize(
    ("library", "uses_torch", "names"),
    [(OURS, False, groups.COLLECTIVES), (OURS, True, [groups.ALL_REDUCES[0], groups.DDP])],
)
def test_each_row_gets_a_figure(library, uses_torch, names):
    with links.one_host() as places:
        assert min(groups.measure(library, places, uses_torch, names, 0.001)) > 0
