"""Which candidate to time next. It knows knobs only by their fields, checks and estimates.

The search is best-first. A move changes a knob or two. It is expected to do what the cost model
says, corrected by how that move has differed from the model so far, so that moves which helped are
soon combined.
"""

import contextlib
import functools
import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any, NamedTuple

from hlprims.generators.job import Job
from hlprims.problems.problem import Problem
from hlprims.schedules.knobs import Knobs

PARENTS = 40
"""The fastest of each class of knobs, whose neighbours are considered."""
TRY_PENALTY = 1.004
"""What each try counts against its class of knobs, so that a slower start gets its turn."""
NOISE = 1.03
"""What counts against a move that has been tried, so that noise is not mistaken for a gain."""
IDLE_PENALTY = 1.01
"""What counts against a knob for each change of it that did nothing, as one past a loop's end."""
MODEL_WEIGHT = 0.25
"""The power of the model's ratio that counts between two algorithms, whose errors do not cancel."""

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
        self,
        seeds: Sequence[Job],
        problem: Problem,
        only: Collection[str],
        is_auto: bool = False,
        given: int = 1,
        cold: bool = False,
    ) -> None:
        """The first seeds are `given`, and are tried whatever the model says of them."""
        self.costs: dict[Job, float] = {}
        """Times relative to the first seed's, and infinite for candidates that failed."""
        self._problem, self._only, self._is_auto = problem.planned(), only, is_auto
        self._start = seeds[0]
        self._seeds = [job.knobs.for_auto(self._problem) if is_auto else job.knobs for job in seeds]
        self._given = self._seeds[:given]
        # The model takes weights to come from memory, which a layer that runs alone spares them.
        target = seeds[0].target
        target = target if cold else replace(target, memory_fetch=target.l2_fetch)
        self._estimate = functools.cache(lambda knobs: knobs.estimate(self._problem, target))
        self._neighbours = functools.cache(self._find_neighbours)
        self._settled = functools.cache(self._settle)

    def ranked(self) -> list[Job]:
        working = (job for job, cost in self.costs.items() if cost < math.inf)
        return sorted(working, key=self.costs.__getitem__)

    def propose(self, count: int) -> list[Job]:
        """Return at most so many untried candidates, and none if the neighbourhood is used up."""
        costs = {job.knobs: cost for job, cost in self.costs.items()}
        untried = [knobs for knobs in dict.fromkeys(self._given) if knobs not in costs]
        if not untried:
            predicted = self._predictions(costs)
            untried = sorted(predicted, key=predicted.__getitem__)
        return [replace(self._start, knobs=knobs) for knobs in untried[:count]]

    def _predictions(self, costs: Mapping[Knobs, float]) -> dict[Knobs, float]:
        """Return the time that is expected of each untried candidate."""
        tries = Counter(map(type, costs))
        ranked = sorted((k for k in costs if costs[k] < math.inf), key=costs.__getitem__)
        parents = [k for kind in tries for k in [k for k in ranked if type(k) is kind][:PARENTS]]

        effects, idle, untried = defaultdict(list), defaultdict(set), []
        for parent in parents:
            cost, kind = costs[parent], type(parent)
            start = cost * TRY_PENALTY ** min(tries[kind], 1000)
            for move, child, ratio in self._neighbours(parent):
                if (found := costs.get(child)) is None:
                    untried.append((kind, move, child, start * ratio))
                else:
                    effects[kind, move.name].append(min(found / cost / ratio, 2))
                    if 1 / NOISE < found / cost < NOISE:
                        idle[kind, *move.changes].add(frozenset(move.changes.items()))
        seen = {key: NOISE * statistics.fmean(ratios) for key, ratios in effects.items()}
        predicted = {
            knobs: self._predict_seed(knobs) for knobs in self._seeds if knobs not in costs
        }
        for kind, move, child, modelled in untried:
            time = modelled * seen.get((kind, move.name), move.prior)
            time *= IDLE_PENALTY ** len(idle[kind, *move.changes])
            predicted[child] = min(time, predicted.get(child, math.inf))
        return predicted

    def _ratio(self, knobs: Knobs, start: Knobs) -> float | None:
        """Return the model's time for some knobs over that for others, if it has both."""
        time, before = self._estimate(knobs), self._estimate(start)
        return time / before if time and before else None

    def _predict_seed(self, knobs: Knobs) -> float:
        """Where there is no model, all that is known is that the rule did not choose it."""
        ratio, is_alike = self._ratio(knobs, self._seeds[0]), type(knobs) is type(self._seeds[0])
        return NOISE if ratio is None else ratio if is_alike else math.pow(ratio, MODEL_WEIGHT)

    def _find_neighbours(self, knobs: Knobs) -> list[tuple[Move, Knobs, float]]:
        found = []
        for move in _moves(knobs):
            if self._only and not move.changes.keys() <= set(self._only):
                continue
            with contextlib.suppress(ValueError):  # A knob must be at least 1.
                if (child := self._settled(replace(knobs, **move.changes))) not in (None, knobs):
                    found.append((move, child, self._ratio(child, knobs) or 1))
        return found

    def _settle(self, knobs: Knobs) -> Any:
        """Return the knobs that a call would run if these won, or None if they break a limit."""
        try:
            knobs.check(self._problem, self._start.target)
        except ValueError:
            return None
        return knobs.for_auto(self._problem) if self._is_auto else knobs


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
