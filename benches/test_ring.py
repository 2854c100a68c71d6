"""What burst signalling saves: posts through the send ring, over a device that costs nothing."""

import pytest

import burstwire as bw

SIZE, POSTS = 1000, 100_000


@pytest.mark.benchmark(group="ring, 100,000 posts", max_time=0.5)
@pytest.mark.parametrize("burst", [1, 8, 50, 200])
def test_posts(benchmark, burst):
    ring, message = bw.SendRing(SIZE, burst), bytes(64)

    def run():
        post = ring.post
        for _ in range(POSTS):
            post(message)

    benchmark(run)
    ring.flush()
    stats = ring.stats()
    assert stats["completions"] * burst == stats["posts"]
    if benchmark.stats:
        benchmark.extra_info["million_per_s"] = POSTS / benchmark.stats["median"] / 1e6
