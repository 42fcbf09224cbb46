"""Times a whole model beside the engines that are installed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.model import Model
from hlprims.measure import timing
from hlprims.measure.peers import engines
from hlprims.problems.types import FLOATS
from hlprims.runtime.threads import get_num_threads


class Result(NamedTuple):
    seconds: float | None
    difference: float | None = None
    """From our outputs, as a share of the largest of its own."""
    failure: str = ""


def sample_inputs(model: Model) -> dict[str, NDArray[Any]]:
    """Floats are normal. Integers are 1, which serves as a token, a mask and a type of token."""
    rng, made = np.random.default_rng(0), {}
    for name, shape, dtype in model.inputs:
        assert shape is not None
        made[name] = np.asarray(
            rng.standard_normal(shape) if dtype in FLOATS else np.ones(shape), dtype
        )
    return made


def race(model: Model, path: str, dtype: str, seconds: float) -> dict[str, Result]:
    """`path` is the model's file. Ours is the first result."""
    inputs, threads = sample_inputs(model), get_num_threads()
    ours = model.run(inputs)
    runs: dict[str, engines.Run] = {"hlprims": lambda: model.run(inputs)}
    results = {"hlprims": Result(None)}
    for name, start in engines.installed().items():
        try:
            run = start(path, inputs, threads, dtype)
            results[name], runs[name] = Result(None, _difference(ours, run())), run
        except Exception as error:  # Each engine has its own kinds.
            results[name] = Result(None, failure=" ".join(str(error).split())[:200])
    for name, time in zip(
        runs, timing.best_times(list(runs.values()), seconds, threads > 1), strict=True
    ):
        results[name] = results[name]._replace(seconds=time)
    return results


def _difference(ours: Sequence[NDArray[Any]], theirs: Sequence[NDArray[Any]]) -> float:
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(ours, theirs, strict=True))
    return float(np.max([abs(a - b).max(initial=0) / abs(b).max(initial=1e-30) for a, b in pairs]))
