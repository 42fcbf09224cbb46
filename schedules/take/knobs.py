"""The knobs of taking items by their indices."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems.take import Take
from hlprims.schedules.knobs import TASK_ELEMENTS, Knobs, check_at_most
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition


@dataclass(frozen=True)
class TakeSchedule(Knobs):
    algorithm: ClassVar[str] = "take"

    elements: int = TASK_ELEMENTS
    """In a task."""

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.take import nest

        return nest.DEFINITION

    @classmethod
    def default(cls, problem: Take, target: Target) -> Self:
        return cls()

    def check(self, problem: Take, target: Target) -> None:
        check_at_most("elements", self.elements, 1 << 24)
