"""Rewrites the generated blocks of benchmarks.md, and the charts beside it.

A block is named after a table or a chart, or is `machine` or `rounds`.
"""

import importlib.util
import re

from benches import charts, machine, tables
from benches.results import Unusable

BLOCK = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def check(page):
    """Raises what `write` would, before minutes go into measuring."""
    if not page.is_file() or not BLOCK.search(page.read_text()):
        raise Unusable(f"{page} is not a page with `<!-- generated: NAME -->` blocks")
    if importlib.util.find_spec("matplotlib") is None:
        raise Unusable("the charts need matplotlib: pip install --group bench")


def _machine(about, reports):
    lines = machine.in_words(about)
    lines.append(f"Measured on {', '.join(sorted({report.date for report in reports.values()}))}.")
    for name, report in reports.items():
        lines += [f"**Part `{name}`:** {caveat}" for caveat in tables.caveats(report, about["cores"])]
    return "\n".join(f"- {line}" for line in lines)


def _rounds(reports):
    alike = {}
    for name, report in reports.items():
        alike.setdefault((report.rounds, report.seconds), []).append(f"`{name}`")
    lines = [
        f"| {', '.join(names)} | {rounds} | {seconds or ''} |" for (rounds, seconds), names in alike.items()
    ]
    return "\n".join(["| Parts | `--rounds` | `--seconds` |", "|---|---|---|", *lines])


def write(page, about, reports):
    results = tables.by_table(reports.values())
    blocks = {name: tables.markdown(found) for name, found in results.items()}
    blocks |= {"machine": _machine(about, reports), "rounds": _rounds(reports)}
    for name, chart in charts.CHARTS.items():
        if lines := charts.points(chart, results):
            charts.draw(chart, lines, page.with_name(name))
            blocks[name] = f"![{chart.title}, by size]({name})"

    def fill(block):
        return f"{block[1]}{blocks.get(block[2], 'Not measured.')}\n{block[3]}"

    page.write_text(BLOCK.sub(fill, page.read_text()))
