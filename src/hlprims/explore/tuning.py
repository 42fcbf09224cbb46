"""Searches for a problem's fastest algorithm and knobs, and keeps what it learns."""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from hlprims.engine import requests, tuning_log
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.engine.tuning_log import Entry, Key
from hlprims.explore import tasks
from hlprims.explore.search import Search
from hlprims.explore.subjects import Subject, recipe_of, settled
from hlprims.explore.trying import duration, one_line, with_knobs
from hlprims.generators.job import Job
from hlprims.generators.workers import Workers
from hlprims.problems.checks import one_of, whole
from hlprims.runtime import cpu
from hlprims.schedules.custom import CustomSchedule, Schedule
from hlprims.schedules.knobs import Knobs

TRIAL_SECONDS = 0.03
FINALISTS = 4
HEATS = 5
FINAL_SHARE = 0.08
"""Of the budget."""
MARGIN = 1.02
"""How much faster than the default a finalist must be, in every heat, to replace it."""


@dataclass(frozen=True)
class Tuned:
    """The winner of a search, which is where it started unless something is clearly faster."""

    schedule: Knobs | CustomSchedule
    algorithm: str
    seconds: float
    default: Knobs
    default_seconds: float
    tried: int
    """Candidates in this run, of which some may have failed."""
    failed: int
    resumed: int
    """Candidates that the log already held."""

    @property
    def speedup(self) -> float:
        return self.default_seconds / self.seconds

    @property
    def changes(self) -> str:
        """The knobs that differ from the default's."""
        knobs: Any = getattr(self.schedule, "knobs", self.schedule)
        if type(knobs) is not type(self.default):
            return str(knobs)
        before, after = asdict(self.default), asdict(knobs)
        changed = (f"{k} {before[k]} -> {after[k]}" for k in after if after[k] != before[k])
        return ", ".join(changed) or "none"

    def __repr__(self) -> str:
        return (
            f"{self.default_seconds * 1e6:.1f} -> {self.seconds * 1e6:.1f} us ({self.speedup:.2f}x)"
            f" with {self.algorithm}, after {self.tried} candidates ({self.failed} failed, and "
            f"{self.resumed} more from the log); changes: {self.changes}"
        )


class _Trial(NamedTuple):
    """One candidate against the default. It is all that an executor's worker is sent."""

    recipe: Recipe
    default: Job
    job: Job
    key: Key
    time_limit: float


def tune(
    problem: Subject,
    budget: float = 60,
    *,
    schedule: Schedule = None,
    only: Collection[str] = (),
    isa: str | None = None,
    executor: Executor | None = None,
    parallel: int | None = None,
    time_limit: float = 20,
    log: str | os.PathLike[str] | None = None,
    progress: Callable[[float], object] = lambda _: None,
) -> Tuned:
    """Search for about `budget` seconds, and log the winner for later calls and builds to use.

    `schedule` adds a start of your own. If it is a function, its knobs are searched and nothing is
    logged, since a log holds no code. `only` names the knobs that may change. An `executor` on
    machines like this one is given `parallel` candidates at a time, each with `time_limit`
    seconds. `progress` is told the share of the budget that is spent.
    """
    began = time.monotonic()
    budget, time_limit = duration("budget", budget), duration("time_limit", time_limit)
    recipe = recipe_of(problem, schedule, isa)
    seeds = _seeds(recipe, only)
    default = seeds[0]
    search = Search(seeds, recipe.problem, only, recipe.algorithm == "auto" and not default.custom)
    record = _Record(recipe, default, Path(log).expanduser() if log else tuning_log.location())
    search.costs = {**record.earlier(), default: 1.0}
    resumed, tried, failed = len(search.costs) - 1, 0, 0
    bare, threads = Recipe(recipe.primitive, recipe.problem), record.key.threads

    with Workers(max(time_limit, 600), tasks.MAX_PROCESSES) as workers:
        width = workers.width if parallel is None else whole("parallel", parallel, 1, 10_000)
        workers.call(tasks.race, bare, [default], threads, TRIAL_SECONDS)
        # A process that takes a dead one's place must first compute the reference again.
        limit = workers.time_limit = time_limit + 2 * (time.monotonic() - began)
        while not tried or time.monotonic() - began < budget * (1 - FINAL_SHARE):
            trials = [_Trial(bare, default, j, record.key, limit) for j in search.propose(width)]
            if not trials:
                break
            for job, outcome in _spread(trials, executor) if executor else _here(trials, workers):
                entry = record.add("trial", job, outcome)
                search.costs[job] = _cost(entry)
                tried, failed = tried + 1, failed + bool(entry.error)
            progress(min((time.monotonic() - began) / budget, 1))

        finalists = [default, *record.holder(), *search.ranked()[:FINALISTS]]
        winner, times = _final(list(dict.fromkeys(finalists)), bare, threads, budget, workers)
    record.add("best", winner, times)
    requests.forget_plans()
    found = with_knobs(recipe.schedule, winner.knobs), winner.algorithm, times[1]
    return Tuned(*found, default.knobs, times[0], tried, failed, resumed)


def read_log(log: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """Return every entry of a tuning log, as a dict, whether or not it can still be used."""
    path = Path(log).expanduser() if log else tuning_log.location()
    if log and not path.is_file():
        raise FileNotFoundError(f"there is no tuning log at {path}")
    return [entry.table() for entry in tuning_log.read(path)]


class _Record:
    """One problem's part of the log."""

    def __init__(self, recipe: Recipe, default: Job, path: Path) -> None:
        self.key = Key.of(recipe.primitive, recipe.problem, default.target)
        self._recipe, self._default, self._primitive = recipe, default, PRIMITIVES[recipe.primitive]
        self._path = None if default.custom else path
        if self._path:
            tuning_log.check_writable(self._path)

    def earlier(self) -> dict[Job, float]:
        costs = {}
        entries = tuning_log.read(self._path) if self._path else ()
        for entry in entries:
            if entry.key == self.key and entry.among == self._recipe.algorithm:
                # One that no longer passes its check is no candidate.
                with contextlib.suppress(TypeError, ValueError):
                    job = self._primitive.restored(
                        entry, self._recipe.problem, self._default.target, entry.among
                    )
                    costs[job] = _cost(entry)
        return costs

    def holder(self) -> list[Job]:
        """Return the winner of earlier finals, if there is one."""
        call = (self._recipe.problem, self._recipe.algorithm, self._primitive.weights)
        job = self._path and self._primitive.tuned(self._default, *call, self._path)
        return [job] if job else []

    def add(self, kind: str, job: Job, outcome: Sequence[float] | str) -> Entry:
        names = (job.algorithm, type(job.knobs).__name__, asdict(job.knobs))
        entry = Entry(kind, self.key, *names, among=self._recipe.algorithm)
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
        nominal, target = recipe.problem.planned(), default.target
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


def _here(trials: Sequence[_Trial], workers: Workers) -> Iterator[tuple[Job, list[float] | str]]:
    """Compile on all cores, and then time one at a time."""
    for trial, built in zip(
        trials, workers.each(tasks.build, [t.job for t in trials]), strict=True
    ):
        yield trial.job, one_line(built) if isinstance(built, Exception) else _time(trial, workers)


def _spread(
    trials: Sequence[_Trial], executor: Executor
) -> Iterator[tuple[Job, list[float] | str]]:
    futures = {executor.submit(_elsewhere, trial): trial.job for trial in trials}
    try:
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        for future in futures:
            future.cancel()


def _elsewhere(trial: _Trial) -> list[float] | str:
    if cpu.model() != trial.key.cpu:
        raise ValueError(f"tuning for {trial.key.cpu} needs workers like it, not {cpu.model()}")
    with Workers(trial.time_limit) as workers:
        return _time(trial, workers)


def _time(trial: _Trial, workers: Workers) -> list[float] | str:
    """Return the default's time and the candidate's, or why there are none."""
    jobs = [trial.default, trial.job]
    try:
        times = workers.call(tasks.race, trial.recipe, jobs, trial.key.threads, TRIAL_SECONDS)
    except Exception as error:
        return one_line(error)
    return [timed.seconds for timed in times]


def _final(
    jobs: Sequence[Job], recipe: Recipe, threads: int, budget: float, workers: Workers
) -> tuple[Job, list[float]]:
    """Time the finalists afresh, since the best of many noisy times is partly luck."""
    seconds = min(max(budget * FINAL_SHARE / HEATS / len(jobs), 0.01), 0.5)
    workers.each(tasks.build, jobs)
    sound = [jobs[0]]
    for job in jobs[1:]:
        with contextlib.suppress(Exception):  # one from the log may have stopped working
            workers.call(tasks.race, recipe, [job], threads, 0)
            sound.append(job)
    workers.time_limit *= len(sound)
    heats = [workers.call(tasks.race, recipe, sound, threads, seconds) for _ in range(HEATS)]
    times = [[timed.seconds for timed in heat] for heat in heats]
    index, speedup = judge(times)
    usual = statistics.median(heat[0] for heat in times)
    return sound[index], [usual, usual / speedup]


def judge(heats: Sequence[Sequence[float]]) -> tuple[int, float]:
    """Return the winner and its median speed-up. It is the first, unless one always beats that."""
    speedups = zip(*([heat[0] / seconds for seconds in heat] for heat in heats), strict=True)
    clear = [(i, statistics.median(s)) for i, s in enumerate(speedups) if min(s) >= MARGIN]
    return max(clear, key=lambda pair: pair[1], default=(0, 1.0))
