"""The knobs of a reduction, along a contiguous axis or across one."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.strided import Strided
from hlprims.problems.tensor import ceil_div
from hlprims.schedules.knobs import Knobs, check_at_most, deferred, vector_axis
from hlprims.schedules.targets import Target

MAX_STEPS = 32
"""So many terms add up in float32 to within 1e-6, whatever they are."""
RUN = 256
"""The numbers in a row that the prefetcher needs, before the next row starts."""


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
        terms, room = math.prod(x.shape[a] for a in problem.axes), target.l2_bytes // 4 // 4
        if axis in problem.axes:
            # Each row then comes from memory while the arithmetic of the last is still running.
            results = max(target.l1_bytes // 8 // 4 // terms, 1)
        elif x.shape[axis] <= 8 * RUN and x.label(axis) not in problem.dynamic:
            results = x.shape[axis]  # With whole rows, memory is read from end to end.
        else:
            results = min(max(room // terms // RUN, 1), 4) * RUN
        held = terms * (1 if axis in problem.axes else results)
        vectors = min(target.streams.sums, ceil_div(x.shape[axis], 8 * target.lanes))
        span = max(target.l1_bytes // 2 // (terms * results), 1)
        return cls(vectors, results, span, by_passes=held > 4 * room, store_terms=held <= 4 * room)

    def band_unit(self, problem: Strided) -> int:
        return 0 if self.by_passes else 1

    def check(self, problem: Strided, target: Target) -> None:
        check_at_most("vectors", self.vectors, 8)
        check_at_most("results x span", self.results * self.span, 1 << 24)


@dataclass(frozen=True)
class SoftmaxSchedule(ReductionSchedule):
    definition = deferred("reduction.nest:SOFTMAX")


@dataclass(frozen=True)
class NormSchedule(ReductionSchedule):
    definition = deferred("reduction.nest:NORM")


@dataclass(frozen=True)
class ReduceSchedule(ReductionSchedule):
    definition = deferred("reduction.nest:REDUCE")
