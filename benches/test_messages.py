"""Throughput between two processes, by message size and transport."""

import pytest

import burstwire as bw
from tests.support.peer import Process
from tests.support.traffic import KiB, MiB, fingerprint, payload

SIZES = {"64B": 64, "1KiB": KiB, "16KiB": 16 * KiB, "64KiB": 64 * KiB, "1MiB": MiB, "16MiB": 16 * MiB}


@pytest.fixture(scope="module")
def peer():
    with Process() as process:
        yield process


def sink(conn, size, count):
    """Answers each `count` messages, and returns the fingerprint of the last."""
    buffer, recv_into = bytearray(size), conn.recv_into
    with conn:
        try:
            while True:
                for _ in range(count):
                    recv_into(buffer)
                conn.send(b"")
        except bw.Closed:
            return fingerprint(buffer)


@pytest.mark.benchmark(max_time=0.5, warmup=True, warmup_iterations=1)
@pytest.mark.parametrize("transport", ["shm", "udp"])
@pytest.mark.parametrize("label", SIZES)
def test_stream(benchmark, peer, transport, label):
    size = SIZES[label]
    count, message = min(100_000, 64 * MiB // size), payload(size)
    benchmark.group = f"{count:,} messages of {label}"

    def run():
        send = conn.send
        for _ in range(count):
            send(message)
        conn.recv()

    listener = peer.run(bw.listen, "127.0.0.1:0", transport=transport)
    with bw.connect(listener.address, transport=transport) as conn:
        sinking = peer.start(sink, listener.accept(), size, count)
        benchmark(run)
    assert sinking.result() == fingerprint(message)
    listener.close()
    if benchmark.stats:
        per_second = count / benchmark.stats["median"]
        benchmark.extra_info.update(million_per_s=per_second / 1e6, gb_per_s=per_second * size / 1e9)
