"""Lays a result out as tables, and shows them."""

from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benches.compare import results
from benches.compare.libraries import LIMITS, MPI, OURS
from benches.compare.rows import ROWS, SWEEPS

TIMES = "\N{MULTIPLICATION SIGN}"
OUTCOMES = {True: "met", False: "MISSED", None: "not measured"}


class Section(NamedTuple):
    title: str
    headings: list[str]
    lines: list[list[str]]
    note: str = ""


def number(value):
    return f"{value:.3g}" if value < 999.5 else f"{value:,.0f}"


def _figure(row, result):
    return f"{number(result['median'])} {row['unit']}"


def _cpu(result):
    return "" if result["cpu_us_per_message"] is None else number(result["cpu_us_per_message"])


def _ratio(result):
    return f"{number(result['ratio'])}{TIMES}" if "ratio" in result else ""


def _target(row, target):
    if not target["against"]:
        return f"{'under' if row['lower_is_better'] else 'at least'} {target['factor']:g} {row['unit']}"
    return f"{number(target['factor'])}{TIMES} {' and '.join(target['against'])}"


def _targets(sections):
    lines = []
    for title, rows in sections.items():
        if title in SWEEPS:
            lines += _sweep_targets(title, rows)
            continue
        for row in rows:
            for target in row["targets"]:
                reached = ""
                if target["met"] is not None:
                    ours = row["results"][OURS]
                    reached = _ratio(target) if target["against"] else _figure(row, ours)
                wanted = f"{_target(row, target)}{' (floor)' if target['tier'] == 'floor' else ''}"
                lines.append([f"{title}: {row['title']}", wanted, reached, OUTCOMES[target["met"]]])
    return Section("Targets", ["Work", "Target", "Reached", ""], lines)


def _sweep_targets(title, rows):
    judged = [row for row in rows if row["targets"][0]["met"] is not None]
    slower = [row["title"] for row in judged if not row["targets"][0]["met"]]
    whole = len(judged) == sum(row.section == title for row in ROWS)
    if slower:
        outcome = [f"slower at {', '.join(slower)}", OUTCOMES[False]]
    elif whole:
        outcome = [f"at least {number(min(row['targets'][0]['ratio'] for row in judged))}{TIMES}", "met"]
    else:
        outcome = ["", OUTCOMES[None]]
    yield [title, f"never slower than {MPI}", *outcome]

    outcome = ["", OUTCOMES[None]]
    if dip := results.deepest_dip(rows):
        share, row = dip
        reached = f"{1 - share:.0%} at {row['title']}" if share < 1 else "none"
        outcome = [reached, OUTCOMES[share >= results.DIP]]
    yield [title, f"no dip over {1 - results.DIP:.0%}", *outcome]


def _plain(title, rows):
    lines = []
    for row in rows:
        name = row["title"]
        for library, result in row["results"].items():
            if library not in LIMITS:
                spread = f"{number(min(result['samples']))} to {number(max(result['samples']))}"
                lines.append([name, library, _figure(row, result), spread, _cpu(result), _ratio(result)])
                name = ""
    counts = " or ".join(f"{count:,}" for count in sorted({row["connections"] for row in rows}))
    many = any(row["name"].startswith(("connect", "selector")) for row in rows)
    headings = ["Work", "Library", "Median", "Range", "CPU µs/msg", "Our lead"]
    return Section(title, headings, lines, f"With {counts} connections." if many else "")


def _sweep(title, rows):
    libraries = list(dict.fromkeys(library for row in rows for library in row["results"]))
    lines = []
    for row in rows:
        found = [row["results"].get(library) for library in libraries]
        cells = [f"{number(each['median'])} ({_cpu(each)})" if each else "" for each in found]
        lines.append([row["title"], *cells, _ratio(row["results"].get(MPI, {}))])
    note = f"In {rows[0]['unit']}, with CPU µs per message in brackets."
    return Section(title, ["Size", *libraries, f"Our lead over {MPI}"], lines, note)


def _limits(rows):
    lines = [
        [
            f"{row['section']}: {row['title']}",
            library,
            _figure(row, result),
            _figure(row, row["results"][OURS]) if "ratio" in result else "",
            f"{result['ratio']:.0%}" if "ratio" in result else "",
        ]
        for row in rows
        for library, result in row["results"].items()
        if library in LIMITS
    ]
    headings = ["Work", "Limit", "Median", "burstwire", "Share of its speed"]
    return Section("Distance from the physical limits", headings, lines)


def sections(result):
    grouped = {}
    for row in result["rows"]:
        grouped.setdefault(row["section"], []).append(row)
    tables = [(_sweep if title in SWEEPS else _plain)(title, rows) for title, rows in grouped.items()]
    return [each for each in (_targets(grouped), *tables, _limits(result["rows"])) if each.lines]


def failures(result):
    return sorted({failure for row in result["rows"] for failure in row["failures"]})


def notes(result):
    about, rows = result["machine"], result["rows"]
    versions = "".join(f", {name} {version}" for name, version in about["versions"].items())
    found = [
        f"{about['cpu']}, {about['cores']} cores, Linux {about['kernel']} with {about['tcp_congestion']} as "
        f"TCP's default, Python {about['python']}{versions}."
    ]
    if rows:
        rounds = min(row["rounds"] for row in [row for row in rows if row["targets"]] or rows)
        found.append(
            f"Measured on {', '.join(sorted({row['date'] for row in rows}))}. "
            f"Rounds behind each {'target' if any(row['targets'] for row in rows) else 'median'}: {rounds}."
        )
        if (busy := max(row["busy_cores"] for row in rows)) >= 0.5:
            found.append(f"Other programs kept {busy:.1f} cores busy: do not trust these figures.")
    found += [f"Skipped {what}: {why}." for what, why in result["skipped"].items()]
    return found + [f"{failure}." for failure in failures(result)]


def show(result):
    console = Console(highlight=False, markup=False)
    if not console.is_terminal:
        console.width = 130
    colours = {OUTCOMES[True]: "green", OUTCOMES[False]: "red"}
    # The verdicts come last, where they stay on the screen.
    for section in sorted(sections(result), key=lambda section: section.title == "Targets"):
        table = Table(*section.headings, title=section.title, caption=section.note, box=box.SIMPLE_HEAD)
        for line in section.lines:
            table.add_row(*(Text(cell, colours.get(cell, "")) for cell in line))
        console.print(table)
    console.print("A lead above 1 favours burstwire. Latency is half a round trip. CPU time is of both ends.")
    console.print("\n".join(notes(result)))
