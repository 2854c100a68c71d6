"""The comparison's own arithmetic and checks. No speed is asserted here."""

import json
import subprocess
import sys

import pytest

from benches.compare import launch, report
from benches.compare.libraries import Channel, Corrupt
from benches.compare.rows import OURS, P50, RATE, Row, floor, goal
from benches.compare.workloads import Bulk, Stream


def runs(metric, *values):
    return [{metric.key: value, "cpu_us": 1} for value in values]


@pytest.mark.parametrize(("metric", "ratios"), [(RATE, [2, 0.5]), (P50, [0.5, 0.5])], ids=["rate", "latency"])
def test_a_target_is_judged_by_medians_against_the_best_peer(metric, ratios):
    row = Row(
        "row", "host", "stream", 64, metric, ("a", "b"), (floor(2, "a"), goal(1, "a", "b"), goal(1, "c"))
    )
    samples = {OURS: runs(metric, 1, 4, 100), "a": runs(metric, 2, 2, 50), "b": runs(metric, 8, 8, 8)}
    verdicts = [(target["ratio"], target["met"]) for target in report.summarise(row, samples)["targets"]]
    assert verdicts == [(ratios[0], metric is RATE), (ratios[1], False), (None, None)]


def test_a_lost_message_is_noticed():
    workload = Stream(Channel(), 64)
    workload.channel.recv = iter(workload.messages[1:]).__next__
    with pytest.raises(Corrupt):
        workload.follow(2)


def test_damage_inside_a_large_message_is_noticed():
    def recv_into(buffer):
        buffer[:] = workload.messages[0]
        buffer[500] ^= 1
        return len(buffer)

    workload = Bulk(Channel(), 1000)
    workload.channel.recv_into = recv_into
    workload.follow(1)
    with pytest.raises(Corrupt):
        workload.verify(1)


def test_every_workload_runs():
    rows = ["host-latency", "host-rate", "host-rate-many", "host-1MiB"]
    options = ["--rows", *rows, "--peers", "tcp", "--rounds", "2", "--seconds", "0.01", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "benches.compare", *options], cwd=launch.ROOT)
    results = {row["name"]: row["results"] for row in json.loads(output)["rows"]}
    assert list(results) == rows
    for result in results.values():
        assert len(result[OURS]["samples"]) == len(result["tcp"]["samples"]) == 2
        assert result["tcp"]["ratio"] > 0
