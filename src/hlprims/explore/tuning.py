"""Searches for a problem's fastest algorithm and knobs, and keeps what it learns."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from hlprims.engine import requests, tuning_log
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.engine.tuning_log import Entry, Key
from hlprims.explore.racing import Bench, Trial
from hlprims.explore.search import Search
from hlprims.explore.subjects import Subject, recipe_of, settled
from hlprims.explore.trying import duration, with_knobs
from hlprims.explore.tuned import Candidate, Tuned
from hlprims.generators.job import Job
from hlprims.generators.workers import Workers
from hlprims.ops.arguments import flag
from hlprims.problems.checks import one_of
from hlprims.schedules.custom import CustomSchedule, Schedule


def tune(
    problem: Subject,
    budget: float = 60,
    *,
    schedule: Schedule = None,
    only: Collection[str] = (),
    isa: str | None = None,
    cold: bool | None = None,
    executor: Executor | None = None,
    parallel: int | None = None,
    time_limit: float = 20,
    log: str | os.PathLike[str] | None = None,
    progress: Callable[[float], object] = lambda _: None,
    on_best: Callable[[Candidate], object] = lambda _: None,
) -> Tuned:
    """Search for at most `budget` seconds, and log the winner for later calls and builds to use.

    `schedule` adds a start of your own. If it is a function, its knobs are searched and nothing is
    logged, since a log holds no code. `only` names the knobs that may change. With `cold`, which is
    the default for a model's layer, the weights come from memory at each call. An `executor` on
    machines like this one is given `parallel` candidates at a time, each with `time_limit`
    seconds. `progress` is told the share of the budget that is spent, and `on_best`, which may be
    `print`, each candidate that is the fastest so far.
    """
    began = time.monotonic()
    budget, time_limit = duration("budget", budget), duration("time_limit", time_limit)
    recipe = recipe_of(problem, schedule, isa)
    cold = recipe.is_in_model if cold is None else flag("cold", cold)
    seeds = _seeds(recipe, only)
    default = seeds[0]
    is_auto = recipe.algorithm == "auto" and not default.custom
    search = Search(seeds, recipe.planned_problem, only, is_auto, 1 + bool(recipe.schedule), cold)
    path = Path(log).expanduser() if log else tuning_log.location()
    record = _Record(recipe, default, path, cold)
    search.costs = {**record.earlier(), default: 1.0}
    resumed, holder, tried = len(search.costs) - 1, record.holder(), list[Candidate]()

    def end_of_search() -> float:
        return began + budget - bench.final_seconds(bench.finalists(search, holder, budget), budget)

    with Workers(max(time_limit, 600), 1) as timer:
        bare = Recipe(recipe.primitive, recipe.problem)
        bench = Bench(Trial(bare, default, default, record.key, cold, time_limit), timer)
        for job, outcome in bench.outcomes(search, holder, end_of_search, executor, parallel):
            entry, best = record.add("trial", job, outcome), min(search.costs.values())
            search.costs[job], elapsed = _cost(entry), time.monotonic() - began
            tried.append(Candidate.of(job.knobs, default.knobs, entry, elapsed))
            if search.costs[job] < best:
                on_best(tried[-1])
            progress(min(elapsed / budget, 1))
        winner, times = bench.final(bench.finalists(search, holder, budget), began + budget)
    record.add("best", winner, times)
    requests.forget_plans()
    found = with_knobs(recipe.schedule, winner.knobs), winner.algorithm, times[1]
    counts = len(tried), sum(bool(each.error) for each in tried), resumed
    course = tuple(tried), "budget" if search.propose(1) else "search", time.monotonic() - began
    return Tuned(*found, default.knobs, times[0], *counts, *course)


def read_log(log: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """Return every entry of a tuning log, as a dict, whether or not it can still be used."""
    path = Path(log).expanduser() if log else tuning_log.location()
    if log and not path.is_file():
        raise FileNotFoundError(f"there is no tuning log at {path}")
    return [entry.table() for entry in tuning_log.read(path)]


class _Record:
    """One problem's part of the log."""

    def __init__(self, recipe: Recipe, default: Job, path: Path, cold: bool = False) -> None:
        self._problem, self._among, self._cold = recipe.planned_problem, recipe.algorithm, cold
        self._default, self._primitive = default, PRIMITIVES[recipe.primitive]
        self.key = Key.of(recipe.primitive, self._problem, default.target)
        self._path = None if default.custom else path
        if self._path:
            tuning_log.check_writable(self._path)

    def earlier(self) -> dict[Job, float]:
        costs, default = {}, self._default
        for entry in tuning_log.read(self._path) if self._path else ():
            if (entry.key, entry.among, entry.cold) == (self.key, self._among, self._cold):
                # One that no longer passes its check is no candidate.
                with contextlib.suppress(TypeError, ValueError):
                    job = self._primitive.restored(
                        entry, self._problem, default.target, self._among
                    )
                    costs[replace(job, pitches=default.pitches)] = _cost(entry)
        return costs

    def holder(self) -> list[Job]:
        """Return the winner of earlier finals, if there is one."""
        call = (self._problem, self._among, self._primitive.weights)
        job = self._path and self._primitive.tuned(self._default, *call, self._path)
        return [replace(job, pitches=self._default.pitches)] if job else []

    def add(self, kind: str, job: Job, outcome: Sequence[float] | str) -> Entry:
        names = (job.algorithm, type(job.knobs).__name__, asdict(job.knobs))
        entry = Entry(kind, self.key, *names, among=self._among, cold=self._cold)
        if isinstance(outcome, str):
            entry = replace(entry, error=outcome)
        else:
            entry = replace(entry, default_seconds=outcome[0], seconds=outcome[1])
        if self._path:
            tuning_log.append(self._path, entry)
        return entry


def _cost(entry: Entry) -> float:
    return 1 / entry.speedup if entry.speedup else math.inf


def _seeds(recipe: Recipe, only: Collection[str]) -> list[Job]:
    """Return the job to beat, and then each algorithm's rules."""
    if isinstance(only, str):
        raise TypeError(f"only must be a list of knobs' names, not {only!r}")
    seeds = [settled(recipe)] if recipe.schedule else []
    if not isinstance(recipe.schedule, CustomSchedule):
        seeds.insert(0, default := settled(replace(recipe, schedule="default")))
        nominal, target = recipe.planned_problem.planned(), default.target
        others = () if only else PRIMITIVES[recipe.primitive].able(nominal, recipe.algorithm)
        for kind in others:
            for rule in (kind.default, kind.source):
                with contextlib.suppress(ValueError):
                    knobs = rule(nominal, target)
                    knobs.check(nominal, target)
                    seeds.append(replace(default, knobs=knobs))
    for name in only:
        one_of("a knob", name, dict.fromkeys(knob.name for s in seeds for knob in fields(s.knobs)))
    return seeds
