"""Hypothesis as a fuzzer: a short run from a fixed seed, or a search that lasts for `FUZZ_SECONDS`."""

import os
import time

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))


def fuzz(body, strategy, examples):
    """Call `body` with values of `strategy`."""
    runs, deadline = 0, time.monotonic() + SECONDS

    @settings(
        max_examples=examples,
        derandomize=not SECONDS,
        deadline=None,
        print_blob=True,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(strategy)
    def batch(value):
        nonlocal runs
        runs += 1
        body(value)

    batch()
    while time.monotonic() < deadline:
        batch()
    print(f"{runs} runs")


_places = st.integers(0, 255)
_edits = st.one_of(
    st.tuples(_places, st.just(1), st.binary(min_size=1, max_size=1)),
    st.tuples(_places, st.integers(0, 8), st.binary(max_size=8)),
    st.tuples(_places, st.just(1 << 16), st.just(b"")),
)

#: For `mutate`: a few bytes replaced, put in, taken out or cut off.
mutations = st.lists(_edits, max_size=3)


def mutate(data, edits):
    for place, length, new in edits:
        place %= len(data) + 1
        data = data[:place] + new + data[place + length :]
    return data
