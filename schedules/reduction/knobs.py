"""The knobs of a reduction, along a contiguous axis or across one."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.strided import Strided
from hlprims.problems.tensor import ceil_div
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    MAX_ELEMENTS,
    MAX_STREAM_VECTORS,
    Knobs,
    check_at_most,
    deferred,
    vector_axis,
)
from hlprims.schedules.targets import Target

MAX_STEPS = 32
"""So many terms add up in float32 to within 1e-6, whatever they are."""
RUN = 256
"""The numbers in a row that the prefetcher needs, before the next row starts."""
WHOLE_ROW = 8 * RUN
"""Up to this length, the running results of a whole row take at most a quarter of L1."""
MAX_RUNS = 4
"""In a part of a longer row. More would gain the prefetcher nothing, and leave fewer tasks."""
VECTOR_STEPS = 8
"""The terms that repay a further vector of running results, which must be merged at the end."""
ROWS_SHARE = 8
"""Rows that go through the passes together fill this part of L1. The next then come from memory
while the arithmetic of these is still running."""
RUNS_SHARE = 4
"""Runs that go through the passes together fill this part of L2, beside their terms and results."""


@dataclass(frozen=True)
class ReductionSchedule(Knobs):
    algorithm: ClassVar[str] = "reduction"

    vectors: int
    """Along a contiguous axis, those in which a row is reduced."""
    results: int
    """Those that go through all the passes together, while their terms are in cache."""
    span: int = 1
    """Such sets in a task."""
    by_passes: bool = False
    """Whether each pass goes through the whole array instead, with all the threads on it."""
    store_terms: bool = True
    """Whether terms that are read twice are stored, or else computed again."""

    def is_along(self, problem: Strided) -> bool:
        return vector_axis(problem.x, problem.dynamic) in problem.axes

    def lanes(self, problem: Strided, target: Target) -> int:
        """Vectors are no longer than the axis, or than a block of it."""
        x, axis = problem.x, vector_axis(problem.x, problem.dynamic)
        block = next((digit.size for digit in x.digits if digit.size), None)
        size = target.lanes if x.label(axis) in problem.dynamic else x.shape[axis]
        return min(target.lanes, block or size, size if self.is_along(problem) else block or size)

    def width(self, problem: Strided, target: Target) -> int:
        """Return the running results of a block."""
        last, lanes = problem.axes[-1], self.lanes(problem, target)
        if vector_axis(problem.x, problem.dynamic) != last:
            return 1
        is_dynamic = problem.x.label(last) in problem.dynamic
        return lanes * (
            self.vectors if is_dynamic else min(self.vectors, problem.x.shape[last] // lanes)
        )

    @classmethod
    def default(cls, problem: Strided, target: Target) -> Self:
        x, axis = problem.x, vector_axis(problem.x, problem.dynamic)
        terms, in_l2 = math.prod(x.shape[a] for a in problem.axes), target.l2_bytes // FLOAT_BYTES
        if axis in problem.axes:
            results = max(target.l1_bytes // FLOAT_BYTES // ROWS_SHARE // terms, 1)
        elif x.shape[axis] <= WHOLE_ROW and x.label(axis) not in problem.dynamic:
            results = x.shape[axis]  # With whole rows, memory is read from end to end.
            # But an image that is one set of rows, as in global pooling, would be one task.
            if terms * results == math.prod(x.shape[1:]) <= in_l2:
                results = min(results, RUN)
        else:
            results = min(max(in_l2 // RUNS_SHARE // terms // RUN, 1), MAX_RUNS) * RUN
        fits = terms * (1 if axis in problem.axes else results) <= in_l2
        vectors = min(target.streams.sums, ceil_div(x.shape[axis], VECTOR_STEPS * target.lanes))
        # A task reads twice as many bytes as L1 holds, which repays handing it out.
        span = max(2 * target.l1_bytes // FLOAT_BYTES // (terms * results), 1)
        return cls(vectors, results, span, by_passes=not fits, store_terms=fits)

    def check(self, problem: Strided, target: Target) -> None:
        check_at_most("vectors", self.vectors, MAX_STREAM_VECTORS)
        check_at_most("results x span", self.results * self.span, MAX_ELEMENTS)


@dataclass(frozen=True)
class SoftmaxSchedule(ReductionSchedule):
    definition = deferred("reduction.nest:SOFTMAX")


@dataclass(frozen=True)
class NormSchedule(ReductionSchedule):
    definition = deferred("reduction.nest:NORM")


@dataclass(frozen=True)
class ReduceSchedule(ReductionSchedule):
    definition = deferred("reduction.nest:REDUCE")
