"""The knobs of taking items by their indices."""

from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.take import Take
from hlprims.schedules.knobs import (
    MAX_ELEMENTS,
    TASK_ELEMENTS,
    Knobs,
    check_at_most,
    deferred,
)
from hlprims.schedules.targets import Target


@dataclass(frozen=True)
class TakeSchedule(Knobs):
    algorithm: ClassVar[str] = "take"
    definition = deferred("take.nest:DEFINITION")

    elements: int = TASK_ELEMENTS
    """In a task."""

    @classmethod
    def default(cls, problem: Take, target: Target) -> Self:
        return cls()

    def check(self, problem: Take, target: Target) -> None:
        check_at_most("elements", self.elements, MAX_ELEMENTS)
