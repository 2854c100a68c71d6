"""Each setting of the comparison with the release runs. The current build is enough to show that."""

import pytest

from benches import duel, release
from benches.compare import links


@pytest.mark.parametrize("setting", release.SETTINGS)
def test_each_row_gets_a_figure(setting):
    jobs = release.SETTINGS[setting]
    with links.one_host() as places:
        figures = release.measure(jobs, "host", 0.005, {duel.OURS: {}}, duel.OURS, places)
    assert [row.name for row in figures] == [shown[0] for shown in jobs.values() if shown]
    assert all(figure > 0 for figure in figures.values())
