"""Lays results out as Markdown tables, for the page and for the terminal."""

import statistics

from benches.compare.libraries import OURS, SLEEPING
from burstwire.cli import _load

TIMES = "\N{MULTIPLICATION SIGN}"
#: With fewer rounds, a range says too little about the noise, and a lead gets a question mark.
ENOUGH_ROUNDS = 5


def number(value):
    return f"{value:.3g}" if abs(value) < 999.5 else f"{value:,.0f}"


def _cell(result, contestant, ranges):
    """A median, and our lead over it. In a table of leads, only that."""
    samples, ours = result.samples[contestant], next(iter(result.samples))
    text = f"{number(result.median(contestant))} {result.work.unit}".strip()
    if ranges:
        text += f" [{number(min(samples))} to {number(max(samples))}]"
    if contestant == ours or ours not in (OURS, SLEEPING):
        return text
    lead, verdict = result.lead(ours, contestant), "level"
    if lead:
        verdict = f"{lead:,.0f}" if lead >= 9.95 else f"{lead:.1f}" if lead >= 1 else f"{lead:.2g}"
        verdict += TIMES + "?" * (len(samples) < ENOUGH_ROUNDS)
    text = verdict if result.work.column else f"{text} ({verdict})"
    return f"**{text}**" if lead and lead < 1 else text


def markdown(results, ranges=False):
    """A row for each work, and a column for each contestant."""
    rows = {}
    for result in results:
        cells = {name: _cell(result, name, ranges) for name in result.samples}
        if result.work.column:
            cells = {result.work.column: [*cells.values()][-1]} if len(cells) == 2 else {}
        rows.setdefault(result.work.title, {}).update(cells)
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[title, *(cells.get(name, "") for name in columns)] for title, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_table(reports):
    tables = {}
    for report in reports:
        for result in report.results:
            if result.samples:
                tables.setdefault(result.table, []).append(result)
    return tables


def caveats(report, cores):
    busy = _load.warning(statistics.median(report.busy or [0]), cores)
    skipped = [f"Skipped: {line}." for line in report.skipped]
    return [*filter(None, [busy]), *skipped, *(f"{line}." for line in report.failures)]


def show(report, cores):
    from rich.console import Console
    from rich.markdown import Markdown

    console = Console()
    if not console.is_terminal:
        console.width = 180
    for name, results in by_table([report]).items():
        console.print(Markdown(f"**{name}**\n\n{markdown(results, ranges=True)}"))
    print(*caveats(report, cores), sep="\n", flush=True)
