"""Which candidate to time next. It knows knobs only by their fields, and their own checks.

The search is best-first. A move changes a knob or two, and is expected to do from any start what it
has done so far, so that moves which helped are soon combined.
"""

import functools
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple

from hlprims.generators.job import Job
from hlprims.problems.problem import Problem
from hlprims.schedules.knobs import Knobs

PARENTS = 40
"""The fastest of each class of knobs, whose neighbours are considered."""
BOREDOM = 1.004
"""What each try counts against its class of knobs, so that a slower start gets its turn."""
SEEN = 1.03
"""What counts against a move that has been tried, so that noise is not mistaken for a gain."""

_STEPS: dict[str, Callable[[int], int]] = {
    "double": lambda n: 2 * n,
    "halve": lambda n: (n + 1) // 2,
    "more": lambda n: n + 1 if n < 16 else n * 3 // 2,
    "less": lambda n: n - 1 if n <= 16 else n * 3 // 4,
    "quadruple": lambda n: 4 * n,
    "quarter": lambda n: (n + 3) // 4,
}
_PRIORS = {"double": 1.0, "halve": 1.0, "quadruple": 1.01, "quarter": 1.01}


class Move(NamedTuple):
    name: str
    changes: dict[str, Any]
    prior: float
    """The time expected of it before any try, relative to its start."""


class Search:
    def __init__(
        self, seeds: Sequence[Job], problem: Problem, only: Collection[str], is_auto: bool = False
    ) -> None:
        self.costs: dict[Job, float] = {}
        """Times relative to the first seed's, and infinite for candidates that failed."""
        self._problem, self._only, self._is_auto = problem.planned(), only, is_auto
        self._seeds = [self._candidate(job, job.knobs) for job in seeds]
        self._neighbours = functools.cache(self._find_neighbours)

    def ranked(self) -> list[Job]:
        working = (job for job, cost in self.costs.items() if cost < math.inf)
        return sorted(working, key=self.costs.__getitem__)

    def propose(self, count: int) -> list[Job]:
        """Return at most so many untried candidates, and none if the neighbourhood is used up."""
        if seeds := [job for job in dict.fromkeys(self._seeds) if job not in self.costs]:
            return seeds[:count]
        tries = Counter(type(job.knobs) for job in self.costs)
        ranked = self.ranked()
        parents = [
            job for k in tries for job in [j for j in ranked if type(j.knobs) is k][:PARENTS]
        ]

        effects = defaultdict(list)
        for parent in parents:
            for move, child in self._neighbours(parent):
                if child in self.costs:
                    ratio = min(self.costs[child] / self.costs[parent], 2)
                    effects[type(parent.knobs), move.name].append(ratio)
        hopes: dict[Job, float] = {}
        for parent in parents:
            start = self.costs[parent] * BOREDOM ** min(tries[type(parent.knobs)], 1000)
            for move, child in self._neighbours(parent):
                if child not in self.costs:
                    seen = effects.get((type(parent.knobs), move.name))
                    hope = start * (SEEN * statistics.fmean(seen) if seen else move.prior)
                    hopes[child] = min(hope, hopes.get(child, math.inf))
        return sorted(hopes, key=hopes.__getitem__)[:count]

    def _find_neighbours(self, job: Job) -> list[tuple[Move, Job]]:
        found = []
        for move in _moves(job.knobs):
            if self._only and not move.changes.keys() <= set(self._only):
                continue
            try:
                knobs = replace(job.knobs, **move.changes)
                knobs.check(self._problem, job.target)
            except ValueError:
                continue  # past the register budget, or another limit
            if (child := self._candidate(job, knobs)) != job:
                found.append((move, child))
        return found

    def _candidate(self, job: Job, knobs: Knobs) -> Job:
        """Return the job that a call would run, if these knobs won."""
        return replace(job, knobs=knobs.for_auto(self._problem) if self._is_auto else knobs)


def _moves(knobs: Any) -> Iterator[Move]:
    sizes = {knob.name: getattr(knobs, knob.name) for knob in fields(knobs) if knob.type is int}
    for knob in fields(knobs):
        name, value = knob.name, getattr(knobs, knob.name)
        if knob.type is bool:
            yield Move(f"{name} {not value}", {name: not value}, 0.99)
        elif knob.type is str:  # an order of loops, with a letter for each
            for order in map("".join, itertools.islice(itertools.permutations(value), 24)):
                yield Move(f"{name} {order}", {name: order}, 1.01)
        elif knob.type is int:
            for step, change in _STEPS.items():
                yield Move(f"{name} {step}", {name: change(value)}, _PRIORS.get(step, 1.02))

    # The knobs that have no default are the register tile. Its budget is usually spent, so one
    # side can grow only as another shrinks.
    tile = [knob.name for knob in fields(knobs) if knob.name in sizes and knob.default is MISSING]
    for grows, shrinks in itertools.permutations(tile[-2:], 2):
        area = sizes[grows] * sizes[shrinks]
        for step in ("double", "more", "halve", "less"):
            side = max(_STEPS[step](sizes[grows]), 1)
            for extra in (0, 1, -1):
                changes = {grows: side, shrinks: area // side + extra}
                yield Move(f"{grows} {step} for {shrinks} {extra}", changes, 1.025 if extra else 1)
