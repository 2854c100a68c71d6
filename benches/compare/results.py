"""Turns samples into medians, ratios and verdicts, and merges saved results."""

import json
import statistics

from benches.compare.libraries import OURS
from benches.compare.rows import ROWS, SIZES

#: A size that reaches less than this share of the sizes around it is a dip.
DIP = 0.9


class Unusable(Exception):
    """A saved result or a page cannot be used."""


def summarise(row, samples):
    """`samples` maps each library that ran to its results, one for each round."""
    results = {}
    for library, runs in samples.items():
        values, cpu = [run[row.metric.key] for run in runs], [run["cpu_us"] for run in runs]
        results[library] = {
            "median": statistics.median(values),
            "samples": values,
            "cpu_us_per_message": None if None in cpu else statistics.median(cpu),
        }
    if OURS in results:
        for library in results.keys() - {OURS}:
            ratio = results[OURS]["median"] / results[library]["median"]
            results[library]["ratio"] = 1 / ratio if row.metric.lower_is_better else ratio
    return {
        "name": row.name,
        "title": row.title,
        "section": row.section,
        "size": row.job.size,
        "unit": row.metric.unit,
        "lower_is_better": row.metric.lower_is_better,
        "results": results,
        "targets": [target._asdict() | _judge(row, target, results) for target in row.targets],
    }


def _judge(row, target, results):
    if not results.keys() >= {OURS, *target.against}:
        return {"ratio": None, "met": None}
    if not target.against:
        median = results[OURS]["median"]
        return {"ratio": None, "met": (median < target.factor) == row.metric.lower_is_better}
    ratio = min(results[library]["ratio"] for library in target.against)
    return {"ratio": ratio, "met": ratio >= target.factor}


def deepest_dip(rows):
    """`(share, row)` for the size that falls furthest below both a smaller and a larger one.

    Messages a second and bytes a second both count. A fall that never recovers is not a dip, since
    outgrowing a cache looks the same. Returns None unless every size was measured.
    """
    rows = [row for row in rows if OURS in row["results"]]
    if [row["size"] for row in rows] != SIZES:
        return None
    medians = [(row, row["results"][OURS]["median"]) for row in rows]
    rates = [1 / median if row["lower_is_better"] else median / row["size"] for row, median in medians]
    shares = [
        (speeds[at] / min(max(speeds[:at]), max(speeds[at + 1 :])), rows[at])
        for speeds in (rates, [rate * size for rate, size in zip(rates, SIZES, strict=True)])
        for at in range(1, len(rows) - 1)
    ]
    return min(shares, key=lambda found: found[0])


def load(path):
    try:
        saved = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise Unusable(f"cannot read a result from {path}: {error}") from None
    if not isinstance(saved, dict) or saved.keys() != {"machine", "rows", "skipped"}:
        raise Unusable(f"{path} was not written by --json or --merge")
    return saved


def check_same_machine(saved, machine):
    differing = [key for key in machine if key != "versions" and saved["machine"].get(key) != machine[key]]
    if differing:
        raise Unusable(f"the saved result is from another machine: its {', '.join(differing)} differs")


def merge(saved, fresh):
    """Fresh rows replace saved ones whole, so that no ratio spans two runs."""
    check_same_machine(saved, fresh["machine"])
    by_name = {row["name"]: row for row in saved["rows"] + fresh["rows"]}
    rows = [row for row in ROWS if row.name in by_name]
    present = {f"{row.link} rows" for row in rows}
    present.update(*(by_name[row.name]["results"] for row in rows))
    skipped = {what: why for what, why in saved["skipped"].items() if what not in present} | fresh["skipped"]
    return {"machine": fresh["machine"], "rows": [by_name[row.name] for row in rows], "skipped": skipped}
