"""The knobs of quantisation."""

from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.quantize import Quantize
from hlprims.schedules.knobs import Knobs, check_at_most, deferred
from hlprims.schedules.targets import Target

TASK_VECTORS = 512
"""As many elements as `TASK_ELEMENTS`, in vectors of 16."""
MAX_RUN = 1 << 16
"""Its elements then stay far within 32 bits."""


@dataclass(frozen=True)
class QuantizeSchedule(Knobs):
    algorithm: ClassVar[str] = "quantize"
    definition = deferred("quantize.nest:DEFINITION")

    run: int = TASK_VECTORS
    """The most vectors in a task."""

    @classmethod
    def default(cls, problem: Quantize, target: Target) -> Self:
        return cls()

    @classmethod
    def source(cls, problem: Quantize, target: Target) -> Self:
        return cls()

    def check(self, problem: Quantize, target: Target) -> None:
        check_at_most("run", self.run, MAX_RUN)
