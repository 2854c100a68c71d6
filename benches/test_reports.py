"""From rounds to the page: leads, tables, the saved file and failures. No speed is asserted here."""

import sys

import pytest

from benches import __main__ as command
from benches import charts, page, results, tables
from benches.compare.launch import ROOT
from benches.compare.libraries import OURS, SLEEPING
from benches.compare.rows import ROWS
from benches.duel import Duel
from benches.parts import Part
from benches.results import Report, Result, Work

RATE, TIME = Work("rate", "M/s"), Work("time", "µs", lower_is_better=True)
MACHINE = {"cpu": "Z80", "cores": 2, "kernel": "6", "python": "3", "tcp_congestion": "reno", "versions": {}}
MACHINE |= {"buffer_limits": {"net.core.rmem_max": "212992"}, "buffers_granted": [1000, 2000]}


def last_line(*found):
    return tables.markdown(found).splitlines()[-1].replace(tables.TIMES, "x")


@pytest.mark.parametrize(
    ("work", "theirs", "cell"),
    [
        (RATE, [1, 5, 5, 5, 9], "5 M/s (2.0x)"),
        (TIME, [1, 5, 5, 5, 9], "**5 µs (0.5x)**"),
        (TIME, [11, 200, 200, 200, 300], "200 µs (20x)"),
        (RATE, [1, 5, 10], "5 M/s (level)"),
        (RATE, [10.1, 20, 30], "20 M/s (level)"),
        (RATE, [9.7, 9.7, 9.7], "9.7 M/s (level)"),
    ],
)
def test_a_lead_is_claimed_only_beyond_the_noise(work, theirs, cell):
    result = Result("table", work, {OURS: [10] * 4 + [10.1], "peer": theirs})
    assert last_line(result) == f"| {work.title} | 10 {work.unit} | {cell} |"


def test_a_lead_from_few_rounds_is_in_doubt():
    assert last_line(Result("table", RATE, {OURS: [10] * 4, "peer": [5] * 4})).endswith("(2.0x?) |")


def test_peers_are_not_compared_with_each_other():
    assert last_line(Result("table", RATE, {"a": [1], "b": [2]})) == "| rate | 1 M/s | 2 M/s |"


def test_a_table_of_leads_has_a_column_for_each_size():
    found = [
        Result("table", TIME._replace(column=column), {OURS: [2] * 5, "peer": [theirs] * 5})
        for column, theirs in (("short", 4), ("long", 1))
    ]
    assert last_line(*found) == "| time | 2.0x | **0.5x** |"


def test_the_order_reverses_and_a_failure_costs_only_its_own_column():
    def measure(library, places):
        order.append(library)
        return {TIME: {OURS: 1, SLEEPING: 2, "peer": 3}[library]}

    order, duel = [], Duel(2, 1)
    duel.run("table", "host", (OURS, "broken", "peer"), measure, [TIME], asleep=[TIME])
    assert order == [OURS, "broken", "peer", SLEEPING, SLEEPING, "peer", OURS]
    assert [(result.work.title, result.samples) for result in duel.report.results] == [
        ("time", {OURS: [1, 1], "peer": [3, 3]}),
        ("time, `spin_time=0`", {OURS: [2, 2], "peer": [3, 3]}),
    ]
    assert duel.report.failures == ["broken failed with KeyError('broken')"]


def test_only_the_generated_blocks_of_the_page_change(tmp_path):
    def block(name, text):
        return f"<!-- generated: {name} -->\n{text}\n<!-- end -->\n"

    path, result = tmp_path / "page.md", Result("one", RATE, {OURS: [1]})
    path.write_text(f"a\n{block('one', 'stale')}b\n{block('two', 'stale')}c\n{block('machine', 'stale')}")
    page.write(path, MACHINE, {"part": Report("today", 1, 1, [0, 1, 2], [result], [], ["peer failed"])})
    text = path.read_text()
    assert text.startswith(
        f"a\n{block('one', tables.markdown([result]))}b\n{block('two', 'Not measured.')}c\n"
    )
    for words in "`net.core.rmem_max` 212992", "granted 1000", "CPU 50% busy", "peer failed":
        assert words in text

    path.write_text("no markers")
    with pytest.raises(results.Unusable, match="is not a page"):
        page.check(path)


def test_the_page_shows_every_row_and_chart():
    blocks = {found[2] for found in page.BLOCK.finditer((ROOT / "docs" / "benchmarks.md").read_text())}
    drawn = {line.table for chart in charts.CHARTS.values() for line in chart.lines}
    assert {row.table for row in ROWS} - drawn | charts.CHARTS.keys() <= blocks


def count_rounds(duel):
    duel.record("table", RATE, {OURS: [duel.report.rounds]})


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benches", "--file", str(tmp_path / "saved.json"), *arguments])
        command.main()

    monkeypatch.setattr(command.netns, "restart_in_user_namespace", lambda: None)
    return run


def test_parts_are_saved_and_merged_though_one_fails(tmp_path, monkeypatch, run):
    path, good = tmp_path / "saved.json", Part("test_reports:count_rounds", 1, None)
    monkeypatch.setattr(command, "PARTS", {"a": good, "broken": Part("absent:run", 1, None), "b": good})
    with pytest.raises(SystemExit, match="python -m benches broken`"):
        run()
    run("b", "--rounds", "2")
    about, reports = results.load(path)
    assert {name: report.results for name, report in reports.items()} == {
        "a": [Result("table", RATE, {OURS: [1]})],
        "broken": [],
        "b": [Result("table", RATE, {OURS: [2]})],
    }

    results.save(path, about | {"cores": 0}, reports)
    with pytest.raises(SystemExit, match="measured with different cores"):
        run("a")
    for text in "{}", '{"parts": []}':
        path.write_text(text)
        with pytest.raises(SystemExit, match="cannot read results"):
            run("--no-measure")


def press_ctrl_c(duel):
    raise KeyboardInterrupt


def test_ctrl_c_keeps_the_finished_parts_and_no_other(tmp_path, monkeypatch, capsys, run):
    parts = {"a": Part("test_reports:count_rounds", 1, None), "b": Part("test_reports:press_ctrl_c", 1, None)}
    monkeypatch.setattr(command, "PARTS", parts)
    with pytest.raises(SystemExit, match="130"):
        run()
    assert capsys.readouterr().err.endswith(f"had finished are in {tmp_path / 'saved.json'}.\n")
    run("--no-measure", "a")
    with pytest.raises(SystemExit, match="has no results of b"):
        run("--no-measure", "a", "b")
