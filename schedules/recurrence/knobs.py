"""The knobs of a narrow recurrent layer."""

from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.recurrence import Recurrence
from hlprims.problems.tensor import ceil_div
from hlprims.schedules.knobs import MAX_STREAM_VECTORS, Knobs, check_at_most, deferred
from hlprims.schedules.targets import Target

SPARE_REGISTERS = 4


@dataclass(frozen=True)
class RecurrenceSchedule(Knobs):
    algorithm: ClassVar[str] = "recurrence"
    definition = deferred("recurrence.nest:DEFINITION")

    vectors: int
    """Those of each gate that are summed side by side."""

    @classmethod
    def default(cls, problem: Recurrence, target: Target) -> Self:
        """Even parts of the width, as few as the registers allow."""
        vectors = ceil_div(problem.width, target.lanes)
        most = min((target.registers - SPARE_REGISTERS) // problem.gates, MAX_STREAM_VECTORS)
        return cls(ceil_div(vectors, ceil_div(vectors, most)))

    def check(self, problem: Recurrence, target: Target) -> None:
        check_at_most("vectors", self.vectors, MAX_STREAM_VECTORS)
