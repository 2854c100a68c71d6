"""Collectives over verbs."""

from tests.support.groups import KINDS, SECRET, Ranks, check


def test_every_collective_short_and_long(request, spawn, transport):
    address = f"{request.config.getoption('--host')}:7014"
    world = Ranks(
        [spawn(patience=300) for _ in range(3)], address, transport=transport, secret=SECRET, window="128K"
    )
    for kind in KINDS:
        for count in (5, 70_000):
            assert len(set(world.run(check, kind, "f4", count, "sum", 1))) == 1
    assert sum(world.run(lambda group: group.stats()["rdma_bytes_received"])) > 0
