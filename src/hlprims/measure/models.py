"""Times a whole model, in one type or several, beside the engines that are installed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlprims.bundles.loaded_model import BundledModel
from hlprims.graph.model import Model
from hlprims.measure import timing
from hlprims.measure.peers import engines
from hlprims.problems.types import BYTES, FLOATS
from hlprims.runtime.threads import get_num_threads

Outputs = Sequence[NDArray[Any]]


class Result(NamedTuple):
    engine: str
    dtype: str
    """The one that it ran in."""
    seconds: float | None = None
    difference: float | None = None
    """From the first contender's outputs, as `error` measures it."""
    failure: str = ""


def sample_inputs(model: Model | BundledModel) -> dict[str, NDArray[Any]]:
    """Floats are normal. Integers are 1, which serves as a token, a mask and a type of token.

    A range of sizes gives its largest.
    """
    rng, made = np.random.default_rng(0), {}
    for name, sizes, dtype in model.inputs:
        assert sizes is not None
        shape: Any = [size[-1] if isinstance(size, range) else size for size in sizes]
        made[name] = np.asarray(
            rng.standard_normal(shape) if dtype in FLOATS else np.ones(shape), dtype
        )
    return made


def race(
    ours: Mapping[str, Model], path: str, samples: Sequence[engines.Inputs], seconds: float
) -> list[Result]:
    """`ours` has the file at `path` in some types. The first sample is timed, and all compared."""
    first, threads = next(iter(ours.values())), get_num_threads()
    expected = list(map(first.run, samples))
    runs: dict[Result, Callable[..., Outputs]] = {}
    for dtype, model in ours.items():
        difference = error(model.run, samples, expected) if model is not first else None
        runs[Result("hlprims", dtype, difference=difference)] = model.run
    failed = []
    for name, dtype in engines.contenders(is_narrow=[*ours] != ["float32"]):
        try:
            run = engines.installed()[name](path, samples[0], threads, dtype)
            runs[Result(name, dtype, difference=error(run, samples, expected))] = run
        except Exception as cause:  # Each engine has its own kinds.
            failed.append(Result(name, dtype, failure=" ".join(str(cause).split())[:200]))
    calls = [functools.partial(run, samples[0]) for run in runs.values()]
    times = timing.best_times(calls, seconds, threads > 1)
    results = [*(r._replace(seconds=t) for r, t in zip(runs, times, strict=True)), *failed]
    factors = (each for layer in first.layers.values() for each in layer.problem.factors)
    if "int8" not in next(iter(ours)) and any(each.dtype in BYTES for each in factors):
        return [r._replace(dtype=f"the file's int8, and {r.dtype}") for r in results]
    return results


def error(
    run: Callable[..., Outputs], samples: Sequence[engines.Inputs], expected: Sequence[Outputs]
) -> float:
    """Return the norm of the difference over that of the answer, for the worst output of floats.

    It is infinite if the shapes differ, as they may where they depend on the data.
    """
    squares = np.zeros((2, len(expected[0])))
    for sample, outputs in zip(samples, expected, strict=True):
        for i, pair in enumerate(zip(run(sample), outputs, strict=True)):
            found, wanted = (np.asarray(each, float) for each in pair)
            if found.shape != wanted.shape:
                return np.inf
            differs = (found != wanted) & ~(np.isnan(found) & np.isnan(wanted))
            parts = found[differs] - wanted[differs], wanted[np.isfinite(wanted)]
            squares[:, i] += [np.square(part).sum() for part in parts]
    errors = np.sqrt(squares[0] / np.maximum(squares[1], 1e-300))
    are_floats = ["float" in output.dtype.name for output in expected[0]]
    return float((errors[are_floats] if any(are_floats) else errors).max(initial=0))
