"""The scale benchmark runs."""

from benches import scale


def test_it_counts_what_connections_use():
    figures = scale.measure(50, 0.05)
    assert figures[scale.DESCRIPTORS] == 0
    assert all(figures[work] >= 2 for work in scale.PACKETS.values())
