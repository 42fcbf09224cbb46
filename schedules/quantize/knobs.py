"""The knobs of quantisation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems.quantize import Quantize
from hlprims.schedules.knobs import Knobs, check_at_most
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition


@dataclass(frozen=True)
class QuantizeSchedule(Knobs):
    algorithm: ClassVar[str] = "quantize"

    run: int = 512
    """The most vectors in a task."""

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.quantize import nest

        return nest.DEFINITION

    @classmethod
    def default(cls, problem: Quantize, target: Target) -> Self:
        return cls()

    @classmethod
    def source(cls, problem: Quantize, target: Target) -> Self:
        return cls()

    def check(self, problem: Quantize, target: Target) -> None:
        check_at_most("run", self.run, 1 << 16)
