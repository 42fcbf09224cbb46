"""Compiles and times the tuner's candidates against the clock, and holds the final."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, NamedTuple

from hlprims.engine.recipe import Recipe
from hlprims.engine.tuning_log import Key
from hlprims.explore import tasks
from hlprims.explore.search import Search
from hlprims.explore.trying import one_line
from hlprims.generators.job import Job
from hlprims.generators.workers import Workers
from hlprims.problems.checks import whole
from hlprims.runtime import cpu

TRIAL_SECONDS = 0.03
FINALISTS = 4
HEATS = 5
FINAL_SHARE = 0.05, 0.25
"""The least of the budget that a final takes, and the most that it takes for further finalists."""
MARGIN = 1.02
"""How much faster than the default a finalist must be, in every heat, to replace it."""


class Trial(NamedTuple):
    """One candidate against the default. It is all that an executor's worker is sent."""

    recipe: Recipe
    default: Job
    job: Job
    key: Key
    cold: bool
    time_limit: float


class Bench:
    """One process times, so that only it needs the reference. The compilers pause meanwhile."""

    def __init__(self, trial: Trial, timer: Workers) -> None:
        self._trial, self._timer = trial, timer
        self._default_seconds = self._lap = 0.0
        """The default's time for a call, and how long it takes to find that."""

    def outcomes(
        self,
        search: Search,
        holder: Sequence[Job],
        end: Callable[[], float],
        executor: Executor | None,
        parallel: int | None,
    ) -> Iterator[tuple[Job, list[float] | str]]:
        """Yield the default's time and a candidate's, or why there are none, until the `end`.

        Those that are then under way are dropped, unless the very first came after the end.
        """
        pending: dict[Future[Any], Trial] = {}

        def fill() -> None:
            taken = [trial.job for trial in pending.values()]
            for job in [j for j in search.propose(width) if j not in taken][: width - len(taken)]:
                submit(job)

        def submit(job: Job) -> None:
            trial = self._trial._replace(job=job)
            compilers.time_limit = trial.time_limit
            if executor:
                pending[executor.submit(_elsewhere, trial)] = trial
            else:
                pending[compilers.submit(compilers.call, tasks.build, job)] = trial

        with Workers(most=tasks.MAX_PROCESSES) as compilers:
            width = compilers.width if parallel is None else whole("parallel", parallel, 1, 10_000)
            try:
                if not executor:
                    fill()
                self._start(holder, compilers)
                fill()
                is_first, has_deadline = True, False
                while pending:
                    left = end() - time.monotonic() if has_deadline else None
                    done = wait(pending, left, FIRST_COMPLETED).done
                    if has_deadline and end() - time.monotonic() < 2 * self._lap:
                        return
                    for future in list(done)[:1]:
                        trial = pending.pop(future)
                        cutoff = end() if has_deadline else math.inf
                        outcome = (
                            future.result()
                            if executor
                            else self._outcome(trial, future.exception(), compilers, cutoff)
                        )
                        if outcome is None:
                            submit(trial.job)
                            continue
                        yield trial.job, outcome
                        has_deadline |= is_first and time.monotonic() < end()
                        is_first = False
                        if has_deadline:
                            fill()
            finally:
                for future in pending:
                    future.cancel()

    def _outcome(
        self, trial: Trial, error: BaseException | None, compilers: Workers, end: float
    ) -> list[float] | str | None:
        """Time a candidate that has compiled. Return None if it was not given its full time."""
        limit = self._trial.time_limit
        if error:
            is_early = isinstance(error, TimeoutError) and trial.time_limit < limit
            return None if is_early else one_line(error)
        self._timer.time_limit = min(limit, end - time.monotonic() + HEATS * self._lap)
        with compilers.paused():
            outcome = _time(trial, self._timer)
        return None if isinstance(outcome, str) and time.monotonic() > end else outcome

    def _start(self, holder: Sequence[Job], compilers: Workers) -> None:
        """Check and time the default, and learn from that what a candidate may take."""
        began, default = time.monotonic(), self._trial.default
        self._race([default], 0)
        # A process that takes a dead one's place must first compute the reference again.
        limit = self._trial.time_limit + 2 * (time.monotonic() - began)
        self._trial, self._timer.time_limit = self._trial._replace(time_limit=limit), limit
        for job in holder:
            with contextlib.suppress(Exception):  # The final leaves out one that no longer works.
                self._race([job], 0)
        with compilers.paused():
            began = time.monotonic()
            (self._default_seconds,) = self._race([default], TRIAL_SECONDS)
            self._lap = time.monotonic() - began

    def finalists(self, search: Search, holder: Sequence[Job], budget: float) -> list[Job]:
        """Return the default, any earlier winner, and as many faster ones as there is time for."""
        room = int(FINAL_SHARE[1] * budget / HEATS / self._lap) - 1 - len(holder)
        faster = [job for job in search.ranked() if search.costs[job] < 1]
        chosen = faster[: max(min(room, FINALISTS), 1)]
        return list(dict.fromkeys([self._trial.default, *holder, *chosen]))

    def final_seconds(self, finalists: Sequence[Job], budget: float) -> float:
        """The next round may add a finalist."""
        return max(FINAL_SHARE[0] * budget, HEATS * (len(finalists) + 1) * self._lap)

    def final(self, jobs: Sequence[Job], end: float) -> tuple[Job, list[float]]:
        """Time the finalists afresh, since the best of many noisy times is partly luck."""
        sound, self._timer.time_limit = [jobs[0]], self._trial.time_limit * len(jobs)
        for job in jobs[1:]:
            with contextlib.suppress(Exception):  # one from the log may have stopped working
                self._race([job], 0)
                sound.append(job)
        if len(sound) == 1:
            return jobs[0], [self._default_seconds] * 2
        # Each job's turn runs over by up to a lap's length.
        seconds = (end - time.monotonic()) / HEATS / len(sound) - self._lap
        times = [self._race(sound, min(max(seconds, 0.01), 0.5)) for _ in range(HEATS)]
        index, speedup = judge(times)
        usual = statistics.median(heat[0] for heat in times)
        return sound[index], [usual, usual / speedup]

    def _race(self, jobs: Sequence[Job], seconds: float) -> list[float]:
        settings = self._trial.key.threads, seconds, self._trial.cold
        return [
            each.seconds
            for each in self._timer.call(tasks.race, self._trial.recipe, jobs, *settings)
        ]


def _elsewhere(trial: Trial) -> list[float] | str:
    if cpu.model() != trial.key.cpu:
        raise ValueError(f"tuning for {trial.key.cpu} needs workers like it, not {cpu.model()}")
    with Workers(trial.time_limit) as workers:
        return _time(trial, workers)


def _time(trial: Trial, workers: Workers) -> list[float] | str:
    """Return the default's time and the candidate's, or why there are none."""
    jobs, settings = [trial.default, trial.job], (trial.key.threads, TRIAL_SECONDS, trial.cold)
    try:
        times = workers.call(tasks.race, trial.recipe, jobs, *settings)
    except Exception as error:
        return one_line(error)
    return [timed.seconds for timed in times]


def judge(heats: Sequence[Sequence[float]]) -> tuple[int, float]:
    """Return the winner and its median speed-up. It is the first, unless one always beats that."""
    speedups = zip(*([heat[0] / seconds for seconds in heat] for heat in heats), strict=True)
    clear = [(i, statistics.median(s)) for i, s in enumerate(speedups) if min(s) >= MARGIN]
    return max(clear, key=lambda pair: pair[1], default=(0, 1.0))
