"""Runs burstwire and its rivals in turn, round after round."""

import contextlib
import datetime
import traceback

from benches.compare import launch
from benches.compare.libraries import LIBRARIES, OURS, SLEEPING
from benches.compare.links import LINKS
from benches.results import Report, Result
from burstwire.cli import _load
from tests.support.peer import Process


class Duel:
    """Fills the report of one part."""

    def __init__(self, rounds, seconds):
        self.seconds = seconds
        self.report = Report(datetime.date.today().isoformat(), rounds, seconds, [], [], [], [])

    def _allows(self, what, obstacle):
        if obstacle and (line := f"{what} {obstacle}") not in self.report.skipped:
            self.report.skipped.append(line)
        return not obstacle

    def has_link(self, link):
        return self._allows(f"the {link} link", LINKS[link].obstacle())

    def has_library(self, library):
        return self._allows(library, library in LIBRARIES and launch.library_obstacle(library))

    def fail(self, what, error):
        traceback.print_exception(error)
        self.report.failures.append(f"{what} failed with {error!r}")

    def in_turn(self, entrants, measure):
        """What `measure(entrant)` gave in each round. An entrant that fails is reported and left out.

        All run once in each round, and the order reverses, so that drift in the machine's speed is shared.
        """
        outcomes = {entrant: [] for entrant in entrants}
        for number in range(self.report.rounds):
            self.report.busy.append(_load.busy_cores())
            for entrant in list(outcomes)[:: -1 if number % 2 else 1]:
                try:
                    outcomes[entrant].append(measure(entrant))
                except Exception as error:
                    self.fail(entrant, error)
                    del outcomes[entrant]
        return outcomes

    def record(self, table, work, samples):
        self.report.results.append(Result(table, work, samples))

    def run(self, table, link, libraries, measure, works, title="{}", asleep=()):
        """`measure(library, places)` gives a figure for each of `works`. `title` formats their titles.

        Those in `asleep` get a second row, in which burstwire has `spin_time=0`. No chart shows it.
        """
        if not self.has_link(link):
            return
        entrants = [*filter(self.has_library, libraries), *[SLEEPING] * bool(asleep)]
        with LINKS[link].lay() as places:
            outcomes = self.in_turn(entrants, lambda library: measure(library, places))

        def record(work, title, entrant_of, size):
            ran = {name: outcomes.get(entrant_of.get(name, name)) for name in libraries}
            samples = {name: [figures[work] for figures in rounds] for name, rounds in ran.items() if rounds}
            self.record(table, work._replace(title=title.format(work.title), size=size), samples)

        for work in works:
            record(work, title, {}, work.size)
        for work in asleep:
            record(work, f"{title}, `spin_time=0`", {OURS: SLEEPING}, None)


@contextlib.contextmanager
def processes(places, library=OURS):
    options = {"env": launch.environment(library), "patience": launch.PATIENCE}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Process(place.command(), **options)) for place in places]
