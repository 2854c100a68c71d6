"""The parts of a whole run, in order.

A part that claims leads has five rounds, so that the ranges of two equal libraries overlap in 99 runs of 100.
"""

import pkgutil
from typing import NamedTuple

from benches.duel import Duel


class Part(NamedTuple):
    #: Takes a `Duel` and `arguments`. It is imported late, so that a missing package fails only this part.
    function: str
    rounds: int
    #: The length of most timed runs, or None where the amount of work is fixed.
    seconds: float | None
    arguments: tuple = ()

    def measure(self, rounds=None, seconds=None):
        duel = Duel(rounds or self.rounds, self.seconds and (seconds or self.seconds))
        try:
            pkgutil.resolve_name(f"benches.{self.function}")(duel, *self.arguments)
        except Exception as error:
            duel.fail(self.function, error)
        return duel.report


def _rows(rounds, seconds, *patterns):
    return Part("compare.measure:run", rounds, seconds, (patterns,))


PARTS = {
    "messages": _rows(5, 0.08, "host-*", "veth-*", "sleeping-*", "limit-*", "burst-*", "one-core", "idle-*"),
    "sizes": _rows(3, 0.05, "sweep-*"),
    "all_reduce": Part("groups:run_all_reduce", 5, 0.08),
    "torch": Part("groups:run_torch", 5, 0.15),
    "objects": Part("objects:run", 5, 0.25),
    "tls": Part("tls:run", 5, 0.15),
    "asyncio": Part("aio:run", 5, 0.08),
    "paths": _rows(5, 0.08, "capped-*", "lossy-*", "far-*"),
    "connections": _rows(5, 0.08, "connect-*", "selector-*"),
    "crowds": Part("crowds:run", 5, 0.25),
    "release": _rows(5, 0.05, "release-*"),
    "collectives": Part("groups:run_collectives", 5, 0.05),
    "dask": Part("dask_comm:run", 5, 0.15),
    "death": Part("death:run", 5, None),
    "scale": Part("scale:run", 1, None),
}
