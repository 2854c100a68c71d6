"""What every benchmark produces, and the file that keeps it."""

import json
import statistics
from typing import NamedTuple

#: Medians that are within this factor of each other count as level, however steady their rounds were.
LEVEL = 1.05


class Unusable(Exception):
    """A saved file or a page cannot be used."""


class Work(NamedTuple):
    title: str
    unit: str
    lower_is_better: bool = False
    #: The bytes in a message, for a chart by size.
    size: int | None = None
    #: Its column, in a table that shows only leads.
    column: str | None = None


class Result(NamedTuple):
    #: The name of the table that shows it.
    table: str
    work: Work
    #: Each contestant's figure in each round.
    samples: dict[str, list[float]]

    def median(self, contestant):
        return statistics.median(self.samples[contestant])

    def lead(self, ours, theirs):
        """How many times better our median is, or None if the difference may be noise."""
        a, b = self.samples[ours], self.samples[theirs]
        if min(a) <= max(b) and min(b) <= max(a):
            return None
        ratio = self.median(ours) / self.median(theirs)
        if 1 / LEVEL < ratio < LEVEL:
            return None
        return 1 / ratio if self.work.lower_is_better else ratio


class Report(NamedTuple):
    """One run of one part."""

    date: str
    rounds: int
    seconds: float | None
    #: What other programs used before each round, in cores.
    busy: list[float]
    results: list[Result]
    skipped: list[str]
    failures: list[str]


def save(path, machine, reports):
    parts = {name: report._asdict() for name, report in reports.items()}
    for part in parts.values():
        part["results"] = [each._asdict() | {"work": each.work._asdict()} for each in part["results"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps({"machine": machine, "parts": parts}, indent=1) + "\n")
    partial.replace(path)


def load(path):
    """The machine, and the report of each part."""
    try:
        saved = json.loads(path.read_text())
        for part in saved["parts"].values():
            part["results"] = [Result(**each | {"work": Work(**each["work"])}) for each in part["results"]]
        return saved["machine"], {name: Report(**part) for name, part in saved["parts"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Unusable(f"cannot read results from {path}: {error!r}") from None
