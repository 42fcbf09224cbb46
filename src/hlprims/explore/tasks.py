"""The work that is done inside a sandbox: compiling, checking and timing."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hlprims import kernels
from hlprims.explore.results import Code
from hlprims.generators import assembly
from hlprims.measure.timing import best_times
from hlprims.measure.trial import Trial
from hlprims.registry import PRIMITIVES
from hlprims.registry.job import Job
from hlprims.registry.recipe import Recipe
from hlprims.runtime.recent import Recent
from hlprims.runtime.threads import set_num_threads

_trials: Recent[Trial] = Recent(1)
"""A problem's data and its reference, which are made once for all candidates."""


class Timed(NamedTuple):
    seconds: float
    error: float
    """As a share of the largest expected value."""


def build(job: Job) -> None:
    """Leave the job's kernels in the cache on disk."""
    for part in job.with_packings():
        kernels.load(part)


def inspect(job: Job) -> Code:
    import halide as hl

    from hlprims.generators import pipeline

    build(job)
    start = time.perf_counter()
    scheduled = pipeline.scheduled(job.nominal())
    with tempfile.TemporaryDirectory(prefix="hlprims-") as folder:
        code, statement = Path(folder, "kernel.s"), Path(folder, "kernel.stmt")
        kinds = hl.OutputFileType
        scheduled.module("kernel").compile({kinds.assembly: str(code), kinds.stmt: str(statement)})
        seconds = time.perf_counter() - start
        text, lowered = code.read_text(), statement.read_text()
    nest = _printed(hl.Pipeline([output.func for output in scheduled.outputs]).print_loop_nest)
    return Code(nest, lowered, text, assembly.hottest(text), seconds)


def race(recipe: Recipe, jobs: Sequence[Job], threads: int, seconds: float) -> list[Timed]:
    """Check each job on outputs full of NaN, and then time them all in alternation."""
    set_num_threads(threads)
    first = _trials.get(recipe) or _trials.put(recipe, _trial(recipe, jobs[0]))
    trials = [first.with_job(job) for job in jobs]
    errors = [trial.check() for trial in trials]
    times = best_times([t.run for t in trials], seconds, False) if seconds else [0.0] * len(jobs)
    return list(map(Timed, times, errors))


def _trial(recipe: Recipe, job: Job) -> Trial:
    primitive, problem = PRIMITIVES[recipe.primitive], recipe.problem
    if not any(op.name == "custom" for op in getattr(problem, "post", ())):
        return Trial(recipe, job)
    # A custom post-op exists only in Halide, so the plainest algorithm's result stands in.
    plainest = primitive.able(problem.planned(), "auto")[-1].name
    trial = Trial(recipe, primitive.untuned(problem, job.target, plainest))
    trial.poison()
    trial.run()
    trial.expected = tuple(np.array(output) for output in trial.outputs)
    return trial


def _printed(function: Callable[[], object]) -> str:
    """Return what Halide writes straight to standard error."""
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            function()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        file.seek(0)
        return file.read()
