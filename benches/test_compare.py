"""The comparison's own arithmetic and checks. No speed is asserted here."""

import json
import subprocess
import sys

import pytest

from benches.compare import launch, measure
from benches.compare.libraries import LIMITS, MPI, ways
from benches.compare.libraries.channel import Channel, Corrupt
from benches.compare.rows import ROWS, SIZES, matching
from benches.compare.workloads import Bulk, LargePingPong, Stream
from benches.parts import PARTS
from tests.support import needs


def test_a_lost_message_is_noticed():
    workload = Stream(Channel(), 64)
    workload.channel.recv = iter(workload.messages[1:]).__next__
    workload.prepare(2)
    with pytest.raises(Corrupt):
        workload.follow(2)


def test_damage_inside_a_large_message_is_noticed():
    def recv_into(buffer):
        buffer[:] = workload.messages[0]
        buffer[500] ^= 1
        return len(buffer)

    workload = Bulk(Channel(), 1000)
    workload.channel.recv_into = recv_into
    workload.prepare(1)
    workload.follow(1)
    with pytest.raises(Corrupt):
        workload.verify(1)


def test_damage_inside_a_large_echo_is_noticed():
    workload = LargePingPong(Channel(), 1000)
    workload.buffer[:] = workload.messages[0]
    workload.verify_lead(1)
    workload.buffer[500] ^= 1
    with pytest.raises(Corrupt):
        workload.verify_lead(1)


BY_NAME = {row.name: row for row in ROWS}


def test_each_row_belongs_to_one_part():
    found = [row.name for part in PARTS.values() for patterns in part.arguments for row in matching(patterns)]
    assert sorted(found) == sorted(BY_NAME) == sorted(row.name for row in ROWS)


@pytest.mark.parametrize(("name", "best"), [("host-1MiB", [3, 4, 5]), ("host-cpu-1MiB", [1, 2, 9])])
def test_a_peer_shows_the_way_with_the_best_median(name, best):
    row, rounds = BY_NAME[name], ([1, 2, 9], [3, 4, 5], [3, 3, 3])
    outcomes = {
        (row.link, way, ""): [{row.job: {row.metric.key: figure}} for figure in figures]
        for way, figures in zip(ways(MPI, "bulk"), rounds, strict=True)
    }
    assert measure.samples(row, [MPI], outcomes) == {MPI: best}
    outcomes.popitem()
    assert measure.samples(row, [MPI], outcomes) == {}


def test_a_sweep_runs_by_size_though_headline_rows_share_its_jobs():
    jobs = measure.in_order(dict.fromkeys(row.job for row in matching(["host-*", "sweep-*"])))
    first = next(at for at, job in enumerate(jobs) if job.workload == "bulk")
    assert [job.size for job in jobs[first : first + 8]] == SIZES[-8:]


def compare(*options):
    brief = ["--rounds", "1", "--seconds", "0.005", "--connections", "40", "--json"]
    argv = [sys.executable, "-m", "benches.compare", *brief, *options]
    return json.loads(subprocess.check_output(argv, cwd=launch.ROOT))


def check_runs(rows, peers):
    found = compare("--rows", *rows, "--peers", *peers)
    assert {row["name"] for row in found["rows"]} == set(rows)
    for row in found["rows"]:
        ran = set(peers).intersection(BY_NAME[row["name"]].peers)
        expected = {BY_NAME[row["name"]].ours, *("limit" if peer in LIMITS else peer for peer in ran)}
        assert row["results"].keys() == expected
        assert all(each["median"] > 0 for each in row["results"].values())


def test_the_rows_on_one_host_run():
    needs.require_tool("cc")
    rows = [
        "host-latency",
        "host-rate",
        "host-rate-many",
        "host-1MiB",
        "host-recv-1MiB",
        "sweep-latency-64KiB",
    ]
    rows += ["sleeping-host-latency", "limit-host-latency", "limit-host-1MiB", "one-core", "idle-host-cpu"]
    rows += ["connect-host", "selector-host-latency", "selector-host-recv", "selector-host-recv_into"]
    check_runs(
        rows, ["tcp", "pyzmq", "pyzmq-polled", "memcpy", "cache-line", "asyncio", "unix", "no-selector"]
    )


def test_the_rows_between_namespaces_run():
    needs.require_namespaces()
    needs.require_tool("cc")
    check_runs(
        ["veth-latency", "veth-1MiB", "limit-veth-latency", "limit-veth-1MiB", "lossy-p99"],
        ["burstwire-tcp", "udp-polled", "udp-trains", "tcp-default"],
    )
