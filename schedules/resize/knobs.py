"""The knobs of resampling."""

from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.resize import Resize
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    MAX_ELEMENTS,
    MAX_STREAM_VECTORS,
    TASK_ELEMENTS,
    Knobs,
    check_at_most,
    deferred,
)
from hlprims.schedules.targets import Target

MAX_SHRINKING = 4
"""A stored row has all the input's columns. Past this ratio most of them are never read."""


@dataclass(frozen=True)
class ResizeSchedule(Knobs):
    algorithm: ClassVar[str] = "resize"
    reads_bands: ClassVar[bool] = False
    definition = deferred("resize.nest:DEFINITION")

    vectors: int
    """Those that are computed side by side."""
    elements: int = TASK_ELEMENTS
    """In a task."""
    store_rows: bool = False
    """Whether each row is interpolated from the input's rows once, before its columns are."""

    @classmethod
    def default(cls, problem: Resize, target: Target) -> Self:
        x, y = problem.x, problem.y
        vectors = max(target.streams.vectors, FLOAT_BYTES // y.numpy_dtype.itemsize)
        # Along a plain row each tap is a gather, and a stored row halves them.
        is_worth = x.layout == y.layout == "plain" and x.shape[-1] <= MAX_SHRINKING * y.shape[-1]
        return cls(vectors, store_rows=is_worth and problem.mode == "linear")

    def check(self, problem: Resize, target: Target) -> None:
        check_at_most("vectors", self.vectors, MAX_STREAM_VECTORS)
        check_at_most("elements", self.elements, MAX_ELEMENTS)
