"""The knobs of a change of storage."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import Layout, Tensor
from hlprims.schedules.knobs import CACHE_LINE, Knobs, check_at_most, deferred
from hlprims.schedules.targets import Target

MAP_LINES = 16
"""The cache lines for which a feature map is followed: enough for the prefetcher to start."""
WEIGHT_LINES = 2
"""Likewise for weights, whose rows are short and lie near each other."""
MAX_RUN = 1 << 16
"""Its elements then stay far within 32 bits."""


@dataclass(frozen=True)
class CopySchedule(Knobs):
    algorithm: ClassVar[str] = "copy"
    definition = deferred("reorder.nest:DEFINITION")

    run: int = 16
    """How far to follow the source's innermost axis, where it is not the result's."""

    @classmethod
    def default(cls, problem: Copy, target: Target) -> Self:
        lines = MAP_LINES if isinstance(problem.layout, str) else WEIGHT_LINES
        return cls(run=lines * CACHE_LINE // problem.source.numpy_dtype.itemsize)

    @classmethod
    def source(cls, problem: Copy, target: Target) -> Self:
        return cls.default(problem, target)

    def check(self, problem: Copy, target: Target) -> None:
        check_at_most("run", self.run, MAX_RUN)


def packing(
    source: Tensor,
    layout: Layout,
    target: Target,
    dtype: str | None = None,
    terms: int | None = None,
    has_totals: bool = False,
    dynamic: tuple[str, ...] = (),
) -> tuple[Copy, CopySchedule]:
    """Return the kernel that copies an input into a layout of another kernel's own."""
    labels = tuple(source.label(axis) or f"axis{axis}" for axis in range(len(source.shape)))
    source = replace(source, labels=labels, quantization=None)
    problem = Copy(source, layout, dtype, terms, has_totals, dynamic=dynamic)
    return problem, CopySchedule.default(problem, target)
