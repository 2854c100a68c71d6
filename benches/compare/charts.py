"""Draws a sweep by message size."""

import matplotlib
from matplotlib.figure import Figure

from benches.compare.libraries import ICEORYX, MPI, OURS

STYLES = {OURS: ("#0072b2", "o"), MPI: ("#d55e00", "s"), ICEORYX: ("#009e73", "^")}


def draw(title, rows, path):
    # Text stays text, which keeps the file small. With a fixed salt, one result always gives one file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "burstwire", "font.size": 9}):
        figure = Figure(figsize=(7, 3.4), layout="constrained")
        axes = figure.subplots()
        for library, (colour, marker) in STYLES.items():
            if ran := [row for row in rows if library in row["results"]]:
                sizes, found = [row["size"] for row in ran], [row["results"][library] for row in ran]
                medians = [each["median"] for each in found]
                axes.plot(sizes, medians, color=colour, marker=marker, markersize=4, label=library)
                low, high = ([pick(each["samples"]) for each in found] for pick in (min, max))
                axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
        better = "lower" if rows[0]["lower_is_better"] else "higher"
        axes.set(title=title, xscale="log", yscale="log", ylabel=f"{rows[0]['unit']} ({better} is better)")
        axes.set_xticks([row["size"] for row in rows], [row["title"] for row in rows], fontsize=7.5)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(color="#e5e5e5")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
