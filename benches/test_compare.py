"""The comparison's own arithmetic and checks. No speed is asserted here."""

import json
import subprocess
import sys

import pytest

from benches.compare import launch, measure, page, report, results
from benches.compare.libraries import MPI, OURS
from benches.compare.libraries.channel import Channel, Corrupt
from benches.compare.rows import (
    BANDWIDTH_SWEEP,
    LATENCY_SWEEP,
    P50,
    RATE,
    ROWS,
    SIZES,
    STREAM,
    Row,
    floor,
    goal,
)
from benches.compare.workloads import Bulk, LargePingPong, Stream
from tests.support import needs


def runs(metric, *values):
    return [{metric.key: value, "cpu_us": 1} for value in values]


@pytest.mark.parametrize(("metric", "ratios"), [(RATE, [2, 0.5]), (P50, [0.5, 0.5])], ids=["rate", "latency"])
def test_a_target_is_judged_by_medians_against_the_best_peer(metric, ratios):
    row = Row("row", "", "host", STREAM, metric, ("a", "b"), (floor(2, "a"), goal(1, "a", "b"), goal(1, "c")))
    samples = {OURS: runs(metric, 1, 4, 100), "a": runs(metric, 2, 2, 50), "b": runs(metric, 8, 8, 8)}
    verdicts = [(target["ratio"], target["met"]) for target in results.summarise(row, samples)["targets"]]
    assert verdicts == [(ratios[0], metric is RATE), (ratios[1], False), (None, None)]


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
MACHINE = {"cpu": "Z80", "cores": 2, "kernel": "6", "python": "3", "tcp_congestion": "reno", "versions": {}}


def summary(row, **medians):
    conditions = {"rounds": 1, "seconds": 1, "connections": 1, "date": "", "busy_cores": 0, "failures": []}
    return results.summarise(row, {name: runs(row.metric, x) for name, x in medians.items()}) | conditions


def result(*rows):
    return {"machine": MACHINE, "rows": list(rows), "skipped": {}}


def verdicts(*rows):
    return [line[2:] for line in report.sections(result(*rows))[0].lines]


def sweep(title, ours, theirs):
    rows = [row for row in ROWS if row.section == title]
    return [summary(row, **{OURS: a, MPI: b}) for row, a, b in zip(rows, ours, theirs, strict=True)]


def test_a_bound_needs_no_peer():
    rows = [summary(BY_NAME["idle-shm"], burstwire=percent) for percent in (0.9, 1)]
    assert verdicts(*rows) == [["0.9 % of a core", "met"], ["1 % of a core", "MISSED"]]


def test_a_sweep_names_its_slow_size_and_its_dip():
    smooth = [min(size / 1000, 16) for size in SIZES[:-2]] + [8, 8]
    rows = sweep(BANDWIDTH_SWEEP, smooth, smooth)
    assert [outcome for _, outcome in verdicts(*rows)] == ["met", "met"]
    assert [outcome for _, outcome in verdicts(*rows[1:])] == ["not measured"] * 2

    dipped = [*smooth[:7], 12, *smooth[8:]]
    expected = [["slower at 64 KiB", "MISSED"], ["25% at 64 KiB", "MISSED"]]
    assert verdicts(*sweep(BANDWIDTH_SWEEP, dipped, smooth)) == expected


def test_a_message_slower_than_a_larger_one_is_a_dip():
    latencies = [max(1, size / 4096) for size in SIZES]
    latencies[2] = 2
    assert verdicts(*sweep(LATENCY_SWEEP, latencies, latencies))[1] == ["50% at 64 B", "MISSED"]


def test_a_sweep_runs_by_size_though_headline_rows_share_its_jobs():
    jobs = measure.in_order(dict.fromkeys(row.job_of(OURS) for row in ROWS if row.link == "host"))
    first = next(at for at, job in enumerate(jobs) if job.workload == "bulk")
    assert [job.size for job in jobs[first : first + 8]] == SIZES[-8:]


def test_merging_replaces_whole_rows_and_keeps_the_rest():
    latency, rate = (summary(BY_NAME[name], burstwire=1, tcp=2) for name in ("host-latency", "host-rate"))
    fresh = summary(BY_NAME["host-latency"], burstwire=3)
    assert results.merge(result(latency, rate), result(fresh)) == result(fresh, rate)
    with pytest.raises(results.Unusable, match="another machine: its cores"):
        results.merge(result(rate), result(fresh) | {"machine": MACHINE | {"cores": 4}})


def test_only_the_generated_part_of_the_page_changes(tmp_path):
    path, found = tmp_path / "page.md", result(summary(BY_NAME["one-core"], burstwire=4, unix=2))
    path.write_text(f"before\n{page.BEGIN}\nstale\n{page.END}\nafter\n")
    page.write_tables(path, found)
    text = path.read_text()
    assert text.startswith(f"before\n{page.BEGIN}\n")
    assert text.endswith(f"{page.END}\nafter\n")
    assert "stale" not in text
    assert f"| 1{report.TIMES} unix | 0.5{report.TIMES} | **missed** |" in text

    path.write_text("no markers")
    with pytest.raises(results.Unusable, match="needs the line"):
        page.write_tables(path, found)


def compare(*options):
    brief = ["--rounds", "1", "--seconds", "0.005", "--connections", "40", "--json"]
    argv = [sys.executable, "-m", "benches.compare", *brief, *options]
    return json.loads(subprocess.check_output(argv, cwd=launch.ROOT))


def check_runs(rows, peers, *options):
    found = compare("--rows", *rows, "--peers", *peers, *options)
    assert [row["name"] for row in found["rows"]] == rows
    for row in found["rows"]:
        expected = {OURS, *set(peers).intersection(BY_NAME[row["name"]].peers)}
        assert row["results"].keys() == expected
        assert all(each["median"] > 0 for each in row["results"].values())
    return found


def test_the_rows_on_one_host_run_and_are_saved(tmp_path):
    needs.require_tool("cc")
    rows = ["host-latency", "host-rate", "host-rate-many", "host-1MiB", "sweep-latency-64KiB"]
    rows += ["connect-shm", "selector-shm", "one-core", "idle-shm"]
    peers = ["tcp", "memcpy", "cache-line", "asyncio", "unix"]
    found = check_runs(rows, peers, "--merge", tmp_path / "saved.json")
    assert compare("--load", tmp_path / "saved.json") == found


def test_the_rows_between_namespaces_run():
    needs.require_namespaces()
    needs.require_tool("cc")
    check_runs(
        ["veth-latency", "veth-1MiB", "lossy-p99"],
        ["burstwire-tcp", "udp-polled", "udp-trains", "tcp-default"],
    )
