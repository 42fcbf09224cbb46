"""Tries schedules: one, several side by side, or a grid of knobs."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from hlprims.engine.recipe import Recipe
from hlprims.explore import tasks
from hlprims.explore.results import Code, Result, Results, roofs
from hlprims.explore.subjects import Subject, recipe_of, settled
from hlprims.generators.job import Job
from hlprims.generators.workers import Workers
from hlprims.problems.checks import one_of, real
from hlprims.runtime.threads import get_num_threads
from hlprims.schedules.custom import CustomSchedule, Schedule
from hlprims.schedules.knobs import Knobs

MAX_SECONDS = 7 * 24 * 3600
MAX_SWEEP = 2000


class _Entrant(NamedTuple):
    label: str
    recipe: Recipe
    may_spill: bool = False


def attempt(
    problem: Subject,
    schedule: Schedule = None,
    *,
    isa: str | None = None,
    may_spill: bool = False,
    seconds: float = 0.1,
    time_limit: float = 120,
) -> Result:
    """Compile a schedule, check it against the reference, and time it for about `seconds`.

    The schedule is knobs, a function of the algorithm's stages, "source", "default" for the rule,
    or None for what a call would use. `may_spill` lets knobs go past the register budget.
    """
    recipe = recipe_of(problem, schedule, isa)
    given = not isinstance(recipe.schedule, str | None)
    entrant = _Entrant(_label(recipe.schedule), recipe, may_spill and given)
    (outcome,) = _run([entrant], seconds, time_limit)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def compare(
    problems: Subject | Sequence[Subject],
    schedules: Mapping[str, Schedule] | Sequence[Schedule] = (None,),
    *,
    isas: Sequence[str | None] = (None,),
    seconds: float = 0.05,
    time_limit: float = 120,
) -> Results:
    """Try each schedule on each problem and target. Those of one problem are timed in turns."""
    for name, value in (("schedules", schedules), ("isas", isas)):
        if isinstance(value, str) or not isinstance(value, Mapping | Sequence):
            raise TypeError(f"{name} must be a list, not {value!r}")
    named = schedules.items() if isinstance(schedules, Mapping) else [("", s) for s in schedules]
    subjects = problems if isinstance(problems, list | tuple) else [problems]
    entrants = []
    for subject, isa, (label, schedule) in itertools.product(subjects, isas, named):
        recipe = recipe_of(subject, schedule, isa)
        entrants.append(_Entrant(str(label) or _label(recipe.schedule), recipe))
    return _gathered(entrants, seconds, time_limit)


def sweep(
    problem: Subject,
    grid: Mapping[str, Iterable[Any]],
    schedule: Schedule = "default",
    *,
    isa: str | None = None,
    may_spill: bool = False,
    seconds: float = 0.05,
    time_limit: float = 120,
) -> Results:
    """Try every combination of some knobs' values. The other knobs are those of `schedule`."""
    recipe = recipe_of(problem, schedule, isa)
    start = settled(recipe).knobs
    for name in grid:
        one_of(f"a knob of {type(start).__name__}", name, [knob.name for knob in fields(start)])
    values = [list(itertools.islice(each, MAX_SWEEP + 1)) for each in grid.values()]
    if not 1 <= math.prod(map(len, values)) <= MAX_SWEEP:
        raise ValueError(f"a sweep has from 1 to {MAX_SWEEP} points; to search more, use tune")
    entrants = []
    for point in itertools.product(*values):
        changes = dict(zip(grid, point, strict=True))
        label = ", ".join(f"{name}={value}" for name, value in changes.items())
        changed = with_knobs(recipe.schedule, replace(start, **changes))
        entrants.append(_Entrant(label, replace(recipe, schedule=changed), may_spill))
    return _gathered(entrants, seconds, time_limit)


def with_knobs(schedule: Schedule, knobs: Knobs) -> Knobs | CustomSchedule:
    return replace(schedule, knobs=knobs) if isinstance(schedule, CustomSchedule) else knobs


def duration(name: str, value: float) -> float:
    if not 0 < real(name, value) <= MAX_SECONDS:
        raise ValueError(f"{name} must be above 0 and at most {MAX_SECONDS} seconds, not {value}")
    return float(value)


def one_line(error: BaseException) -> str:
    return " ".join((str(error) or type(error).__name__).split())[:500]


def _label(schedule: Schedule) -> str:
    return schedule.name if isinstance(schedule, CustomSchedule) else str(schedule or "as called")


def _gathered(entrants: Sequence[_Entrant], seconds: float, time_limit: float) -> Results:
    outcomes = _run(entrants, seconds, time_limit)
    several = len({(e.recipe.primitive, e.recipe.problem, e.recipe.isa) for e in entrants}) > 1
    failures = {
        label + f" on {recipe.primitive} {recipe.problem} for {recipe.isa}" * several: one_line(why)
        for (label, recipe, _), why in zip(entrants, outcomes, strict=True)
        if isinstance(why, Exception)
    }
    return Results(tuple(o for o in outcomes if isinstance(o, Result)), failures)


def _run(entrants: Sequence[_Entrant], seconds: float, limit: float) -> list[Result | Exception]:
    seconds, limit = duration("seconds", seconds), duration("time_limit", limit)
    threads = get_num_threads()
    outcomes: dict[int, Result | Exception] = {}
    jobs: dict[int, Job] = {}
    for i, entrant in enumerate(entrants):
        try:
            jobs[i] = settled(entrant.recipe, entrant.may_spill)
        except (TypeError, ValueError) as error:
            outcomes[i] = error

    with Workers(limit, tasks.MAX_PROCESSES) as workers:
        races: dict[Recipe, dict[int, Code]] = {}
        for i, code in zip(jobs, workers.each(tasks.inspect, jobs.values()), strict=True):
            recipe = Recipe(entrants[i].recipe.primitive, entrants[i].recipe.problem)
            try:
                if isinstance(code, Exception):
                    raise code
                # Alone first, so that a crash is laid to the schedule that caused it.
                workers.call(tasks.race, recipe, [jobs[i]], threads, 0)
                races.setdefault(recipe, {})[i] = code
            except Exception as error:
                outcomes[i] = error
        for recipe, codes in races.items():
            workers.time_limit = (limit + seconds) * len(codes)
            times = workers.call(tasks.race, recipe, [jobs[i] for i in codes], threads, seconds)
            for (i, code), timed in zip(codes.items(), times, strict=True):
                label, own, _ = entrants[i]
                bounds = roofs(own, threads)
                outcomes[i] = Result(label, own, jobs[i], threads, *timed, code, *bounds)
    return [outcomes[i] for i in range(len(entrants))]
