"""The knobs of an elementwise chain."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems.elementwise import Elementwise
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    MAX_ELEMENTS,
    MAX_STREAM_VECTORS,
    TASK_ELEMENTS,
    Knobs,
    check_at_most,
)
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

RUN = 256
"""The float32 numbers of a row that the prefetcher needs, before the next row starts."""
SQUARE_SIDE = 8
"""LLVM finds good shuffles to transpose up to so many rows."""


@dataclass(frozen=True)
class ElementwiseSchedule(Knobs):
    algorithm: ClassVar[str] = "elementwise"

    vectors: int
    """Those that go through the chain side by side."""
    elements: int = TASK_ELEMENTS
    """In a task."""
    run: int = RUN
    """How far to follow an input that runs along another axis than the result."""
    width: int = SQUARE_SIDE
    """How many of its rows are followed together."""

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.elementwise import nest

        return nest.DEFINITION

    @classmethod
    def default(cls, problem: Elementwise, target: Target) -> Self:
        # A vector of bytes is filled from four of floats.
        return cls(max(target.streams.vectors, FLOAT_BYTES // problem.y.numpy_dtype.itemsize))

    def check(self, problem: Elementwise, target: Target) -> None:
        check_at_most("vectors", self.vectors, MAX_STREAM_VECTORS)
        check_at_most("elements", self.elements, MAX_ELEMENTS)
        check_at_most("run x width", self.run * self.width, MAX_ELEMENTS)
