"""A problem made ready to run on sample data, and checked against its reference."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hlprims.engine import arrays as np_arrays
from hlprims.engine import memory, quantized
from hlprims.engine.plans import Plan
from hlprims.engine.recipe import Recipe
from hlprims.engine.registry import PRIMITIVES
from hlprims.generators.job import Job
from hlprims.problems.caching import cached_property
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor
from hlprims.runtime import _native


class WrongResultError(Exception):
    """A kernel disagreed with its reference."""


def job_for(recipe: Recipe) -> Job:
    """Return the job that a trial of the recipe runs."""
    return recipe.job(PRIMITIVES[recipe.primitive].weights)


class Trial:
    """Weights are constants, as in inference. `job` overrides the one that the recipe leads to."""

    def __init__(self, recipe: Recipe, job: Job | None = None, seed: int = 0) -> None:
        self.primitive, self.problem = PRIMITIVES[recipe.primitive], recipe.problem
        self.job = job or job_for(recipe)
        self._recipe = recipe
        self._allocate()
        self.take(self.primitive.sample(self.problem, np.random.default_rng(seed)))

    def _allocate(self) -> None:
        self.outputs = [memory.allocator(self.job.stored(t))() for t in self.problem.outputs]

    def take(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Run on these inputs from now on."""
        self.arrays = dict(arrays)
        for stale in ("plan", "run", "expected"):
            vars(self).pop(stale, None)
        self._weights = {
            tensor.name: _whole(tensor, self.arrays)
            for tensor in quantized.arguments(self.problem)
            if tensor.name in self.primitive.weights
        }
        fixed = [tensor for tensor in self.problem.inputs if tensor.name in self._weights]
        known = {*self._weights, *(part.name for t in fixed for part in t.parameters), PREVIOUS_OUT}
        self.inputs = [
            memory.copied(self.arrays[tensor.name], self.job.stored(tensor))
            for tensor in self.problem.inputs
            if tensor.name not in known
        ]

    def widened(self, problem: Problem) -> Self:
        """Return the same numbers as those of a problem in a wider type, for a peer to run."""
        other = copy.copy(self)
        other.problem = problem
        other.arrays = {t.name: self.arrays[t.name].astype(t.dtype) for t in problem.inputs}
        return other

    def with_job(self, job: Job) -> Self:
        """Return a trial of another kernel on the same memory, so that neither is better placed."""
        other = copy.copy(self)
        other.job = job
        if job.pitches != self.job.pitches:
            other._allocate()
            other.take(self.arrays)
        other.expected = self.expected
        for stale in ("plan", "run"):
            vars(other).pop(stale, None)
        return other

    @cached_property
    def plan(self) -> Plan:
        return Plan(self._recipe, self._weights, self.job)

    @cached_property
    def run(self) -> Callable[[], object]:
        """The call alone, with nothing left to prepare."""
        out = tuple(self.outputs) if len(self.outputs) > 1 else self.outputs[0]
        return functools.partial(self.plan._run, self.inputs, out)

    @cached_property
    def expected(self) -> tuple[NDArray[Any], ...]:
        results = self.primitive.reference(self.problem, self.arrays)
        shapes = [tensor.shape for tensor in self.problem.outputs]
        if not isinstance(results, tuple | list) or list(map(np.shape, results)) != shapes:
            raise TypeError(f"the reference must return a tuple of arrays with shapes {shapes}")
        return results

    def evict_weights(self) -> None:
        """Leave them only in memory, as the other layers of a model do."""
        for array in self.plan._packed.values():
            _native.evict(np_arrays.storage_of(array))

    def poison(self) -> None:
        for output in self.outputs:
            np_arrays.storage_of(output).fill(77 if output.dtype.kind in "iu" else np.nan)
        if PREVIOUS_OUT in self.arrays:
            memory.assign(self.outputs[0], self.arrays[PREVIOUS_OUT])

    def check(self) -> float:
        """Run on poisoned outputs. Return the error as a share of the largest expected value."""
        self.poison()
        self.run()
        allowed = self.primitive.tolerance(self.job) if self.primitive.tolerance else 0
        results = dict(zip((t.name for t in self.problem.outputs), self.outputs, strict=True))
        for name, result in results.items():
            stored = np_arrays.storage_of(result)
            if stored is not result and np.any(
                stored[:, -1:, ..., (result.shape[1] - 1) % stored.shape[-1] + 1 :] != 0
            ):
                raise WrongResultError(f"{self.job}: the spare lanes of {name} are not zero")
        return self.compare(results, allowed, str(self.job))

    def compare(self, results: Mapping[str, Any], allowed: float, who: str) -> float:
        """Compare results by name, which may be a peer's, with the reference."""
        worst = 0.0
        for tensor, expected in zip(self.problem.outputs, self.expected, strict=True):
            if tensor.name in results:
                with np.errstate(over="ignore"):
                    rounded = expected.astype(tensor.dtype)
                error = relative_error(np.asarray(results[tensor.name]), rounded)
                if error > allowed:
                    raise WrongResultError(
                        f"{who}: {tensor.name} is off by {error:.2g} of its largest value, "
                        f"and {allowed:g} is allowed"
                    )
                worst = max(worst, error)
        return worst


def _whole(tensor: Tensor, arrays: Mapping[str, Any]) -> Any:
    if not tensor.quantization:
        return arrays[tensor.name]
    scale, zero_point = (arrays.get(name, 0) for name in tensor.quantization.names)
    return np_arrays.Quantized(arrays[tensor.name], scale, zero_point, tensor.quantization.axis)


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the largest difference over the largest value. Non-finite values must match."""
    if actual.shape != expected.shape:
        return np.inf
    if np.array_equal(actual, expected):
        return 0.0
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    largest = np.abs(expected[finite]).max(initial=0) or 1
    return float(difference / largest) if np.isfinite(difference) else np.inf
