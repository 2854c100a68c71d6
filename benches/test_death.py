"""The benchmark of deaths runs, and its waits end only after the kill."""

import pytest

from benches import death


@pytest.mark.parametrize("kind", death.KINDS)
def test_each_kind_gets_a_figure(kind):
    assert death.measure(kind) > 0
