"""The comparison of collectives runs. It needs torch, which `make test-torch` installs."""

import pytest

from benches import duel, groups
from benches.compare import links


@pytest.mark.parametrize(
    ("library", "uses_torch", "names"),
    [(duel.OURS, False, groups.COLLECTIVES), (duel.OURS, True, [groups.TORCH[0], groups.DDP])],
)
def test_each_row_gets_a_figure(library, uses_torch, names):
    with links.one_host() as places:
        assert min(groups.measure(library, places, uses_torch, names, 0.001).values()) > 0
