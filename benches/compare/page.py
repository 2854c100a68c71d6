"""Rewrites the generated part of benchmarks.md."""

import importlib.util

from benches.compare import report
from benches.compare.results import Unusable
from benches.compare.rows import BANDWIDTH_SWEEP, LATENCY_SWEEP

BEGIN, END = "<!-- generated: begin -->", "<!-- generated: end -->"
CHARTS = {LATENCY_SWEEP: "latency.svg", BANDWIDTH_SWEEP: "bandwidth.svg"}


def _around(page):
    try:
        text = page.read_text()
    except OSError as error:
        raise Unusable(f"cannot read the page: {error}") from None
    before, _, rest = text.partition(BEGIN)
    if END not in rest:
        raise Unusable(f"{page} needs the line {BEGIN}, and later {END}")
    return before, rest.partition(END)[2]


def check(page):
    """Raises what `write` would, before minutes go into measuring."""
    _around(page)
    if importlib.util.find_spec("matplotlib") is None:
        raise Unusable("the charts need matplotlib: pip install --group bench")


def _markdown(section):
    def line(cells):
        return f"| {' | '.join('**missed**' if cell == report.OUTCOMES[False] else cell for cell in cells)} |"

    table = [line(section.headings), "|---" * len(section.headings) + "|", *map(line, section.lines)]
    chart = f"![{section.title}]({CHARTS[section.title]})" if section.title in CHARTS else ""
    return filter(None, [f"### {section.title}", chart, section.note, "\n".join(table)])


def write_tables(page, result):
    before, after = _around(page)
    blocks = ["\n".join(report.notes(result))]
    blocks += [block for section in report.sections(result) for block in _markdown(section)]
    page.write_text(before + "\n\n".join([BEGIN, *blocks, END]) + after)


def write(page, result):
    from benches.compare import charts

    for title, name in CHARTS.items():
        if rows := [row for row in result["rows"] if row["section"] == title and row["results"]]:
            charts.draw(title, rows, page.with_name(name))
    write_tables(page, result)
