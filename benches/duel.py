"""Runs burstwire and its rivals in turn, round after round, and compares their medians."""

import argparse
import contextlib
import json
import secrets
import statistics
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from benches.compare import links, machine
from tests.support import netns
from tests.support.peer import Process

OURS = "burstwire"
#: Each gives the places of the two processes.
LINKS = {"host": links.one_host, "veth": netns.pair}
#: The rivals do not encrypt, unless a benchmark says so.
ENVIRONMENT = {"BURSTWIRE_SECRET": secrets.token_hex(), "BURSTWIRE_ENCRYPT": "0"}


class Row(NamedTuple):
    name: str
    unit: str
    lower_is_better: bool


class Duel:
    def __init__(self, description, *rivals):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--rounds", type=int, default=5, help="fresh processes for each (default: 5)")
        parser.add_argument("--seconds", type=float, default=0.5, help="of one measurement (default: 0.5)")
        parser.add_argument("--only", default="", metavar="TEXT", help="the settings with this in their name")
        parser.add_argument("--json", action="store_true", help="print the samples instead of a table")
        self.options = parser.parse_args()
        self._rivals, self._results, self._busy = rivals, [], []
        if links.no_namespaces():
            netns.restart_in_user_namespace()

    def run(self, setting, link, measure, targets, rivals=None):
        """`measure(library, places)` gives a value for each row. `targets` has each row's ratio, or None.

        Returns each row's medians, ours first. The ratio is to the best of the rivals.
        """
        medians = {}
        if self.options.only not in setting:
            return medians
        samples = {library: [] for library in (OURS, *(rivals or self._rivals))}
        with LINKS[link]() as places:
            for number in range(self.options.rounds):
                self._busy.append(machine.busy_cores())
                for library in sorted(samples, reverse=number % 2):
                    samples[library].append(measure(library, places))
        for row, target in targets.items():
            values = {library: [sample[row] for sample in runs] for library, runs in samples.items()}
            ours, *theirs = medians[row] = [*map(statistics.median, values.values())]
            ratio = min(theirs) / ours if row.lower_is_better else ours / max(theirs)
            self._results.append(
                {"row": f"{setting}, {row.name}", "unit": row.unit, "samples": values}
                | {"ratio": ratio, "target": target}
            )
        return medians

    def show(self, style=box.SIMPLE_HEAD):
        busy = statistics.median(self._busy or [0])
        if self.options.json:
            return print(
                json.dumps({"rows": self._results, "busy_cores": busy, "machine": machine.describe()})
            )
        table = Table("row", "unit", OURS, *self._rivals, "ratio", "target", box=style)
        for result in self._results:
            ratio, target = result["ratio"], result["target"]
            figures = [
                f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})" if values else ""
                for values in map(result["samples"].get, (OURS, *self._rivals))
            ]
            verdict = f"{target:g}x: {'met' if ratio >= target else 'MISSED'}" if target else ""
            table.add_row(result["row"], result["unit"], *figures, f"{ratio:.2f}x", verdict)
        console = Console(highlight=False, width=150)
        console.print(table)
        console.print(f"Medians and ranges of {self.options.rounds} rounds. A ratio above 1 favours {OURS}.")
        if busy >= 0.5:
            console.print(f"Other programs kept {busy:.1f} cores busy: do not trust these figures.")


@contextlib.contextmanager
def processes(places):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Process(place.command(), env=ENVIRONMENT, patience=300)) for place in places
        ]
