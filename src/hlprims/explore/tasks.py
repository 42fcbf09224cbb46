"""The work that is done in other processes: compiling, checking and timing."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hlprims.engine import kernels
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.explore.results import Code
from hlprims.generators import assembly
from hlprims.generators.job import Job
from hlprims.measure.timing import best_times, best_times_after
from hlprims.measure.trial import Trial
from hlprims.runtime.threads import set_num_threads
from hlprims.schedules.targets import Target

MAX_PROCESSES = 8
"""Each holds a compiler, of some 200 MB, beside the arrays of its problem."""
KEPT_TRIALS = 6
"""Enough for the tuner's final."""


class Timed(NamedTuple):
    seconds: float
    error: float
    """As a share of the largest expected value."""


def build(job: Job) -> None:
    """Leave the job's kernels in the cache on disk."""
    for part in job.with_packings():
        kernels.load(part)


def inspect(job: Job) -> Code:
    build(job)
    return code_of(job)


def code_of(job: Job) -> Code:
    """Compile the job, for any machine."""
    from hlprims.generators import directives, loop_names, pipeline

    start = time.perf_counter()
    scheduled, recording = directives.recorded(job)
    lowered, code = pipeline.compiled(scheduled, "kernel", "assembly")
    seconds, text = time.perf_counter() - start, code.decode()
    nest = loop_names.loop_nest(job)
    try:
        source = directives.written(job, recording)
    except ValueError as error:
        source = f"# No directives: {error}.\n"
    return Code(
        source,
        nest,
        loop_names.in_statement(lowered.decode()),
        text,
        assembly.hottest(text),
        seconds,
    )


def race(
    recipe: Recipe, jobs: Sequence[Job], threads: int, seconds: float, cold: bool = False
) -> list[Timed]:
    """Check each job on outputs full of NaN, and then time them all in alternation."""
    set_num_threads(threads)
    trials, errors = zip(*map(_checker(recipe, jobs[0].target, threads), jobs), strict=True)
    runs, times = [trial.run for trial in trials], [0.0] * len(jobs)
    if seconds and cold:
        times = best_times_after([trial.evict_weights for trial in trials], runs, seconds)
    elif seconds:
        times = best_times(runs, seconds, False)
    return list(map(Timed, times, errors))


@functools.lru_cache(maxsize=1)
def _checker(recipe: Recipe, target: Target, _threads: int) -> Callable[[Job], tuple[Trial, float]]:
    """The default meets every candidate, and is packed and checked only once."""

    @functools.lru_cache(maxsize=KEPT_TRIALS)
    def checked(job: Job) -> tuple[Trial, float]:
        trial = _trial(recipe, target).with_job(job)
        return trial, trial.check()

    return checked


@functools.lru_cache(maxsize=1)
def _trial(recipe: Recipe, target: Target) -> Trial:
    """Make a problem's data and its reference once, for all candidates."""
    primitive, problem = PRIMITIVES[recipe.primitive], recipe.problem
    plainest = primitive.able(problem.planned(), "auto")[-1].algorithm
    trial = Trial(recipe, primitive.untuned(problem, target, plainest))
    if any(op.name == "custom" for op in getattr(problem, "post", ())):
        # A custom post-op exists only in Halide, so the plainest algorithm's result stands in.
        trial.poison()
        trial.run()
        trial.expected = tuple(np.array(output) for output in trial.outputs)
    return trial
