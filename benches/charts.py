"""Draws results by message size."""

from typing import NamedTuple

from benches.compare.libraries import GLOO, ICEORYX, MPI, OURS
from benches.compare.rows import label

#: These stay apart for colour-blind readers.
BLUE, RED, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#b0578c"


class Line(NamedTuple):
    table: str
    contestant: str
    colour: str
    #: Matplotlib's marker and line style.
    style: str
    legend: str = "{}"


class Chart(NamedTuple):
    title: str
    x: str
    y: str
    lines: list[Line]


def _messages(table):
    return [Line(table, OURS, BLUE, "o-"), Line(table, MPI, RED, "s-"), Line(table, ICEORYX, GREEN, "^-")]


CHARTS = {
    "latency.svg": Chart(
        "Latency on one host", "Message size", "Half a round trip", _messages("sweep-latency")
    ),
    "bandwidth.svg": Chart(
        "Bandwidth on one host", "Message size", "Bandwidth", _messages("sweep-bandwidth")
    ),
    "all_reduce.svg": Chart(
        "all_reduce of float32, 2 ranks on one host",
        "Array size",
        "Time for one call",
        [
            Line("all_reduce", OURS, BLUE, "o-"),
            Line("all_reduce", MPI, RED, "s-"),
            Line("torch", OURS, BLUE, "D--", "torch with burstwire"),
            Line("torch", GLOO, PURPLE, "v--", "torch with Gloo"),
        ],
    ),
}


def points(chart, tables):
    """The results on each line that has any."""
    found = {
        line: [it for it in tables.get(line.table, ()) if it.work.size and line.contestant in it.samples]
        for line in chart.lines
    }
    return {line: results for line, results in found.items() if results}


def draw(chart, lines, path):
    """`lines` comes from `points`. The background is opaque, so that the chart reads on a dark page too."""
    import matplotlib
    from matplotlib.figure import Figure

    # Text stays text, which keeps the file small. With a fixed salt, one result always gives one file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "burstwire", "font.size": 10}):
        figure = Figure(figsize=(8, 4.2), layout="constrained", facecolor="white")
        figure.get_layout_engine().set(w_pad=0.12, h_pad=0.08)
        axes = figure.subplots()
        for line, results in lines.items():
            name, sizes = line.contestant, [result.work.size for result in results]
            medians, legend = [result.median(name) for result in results], line.legend.format(name)
            axes.plot(sizes, medians, line.style, color=line.colour, markersize=4, label=legend)
            low, high = ([pick(result.samples[name]) for result in results] for pick in (min, max))
            axes.fill_between(sizes, low, high, color=line.colour, alpha=0.15, linewidth=0)
        works = [result.work for results in lines.values() for result in results]
        y = f"{chart.y}, {works[0].unit} ({'lower' if works[0].lower_is_better else 'higher'} is better)"
        axes.set(title=chart.title, xscale="log", yscale="log", xlabel=chart.x, ylabel=y)
        sizes = sorted({work.size for work in works})
        axes.set_xticks(sizes, map(label, sizes), fontsize=8)
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(lines), frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
