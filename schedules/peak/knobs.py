"""The peak has nothing to choose."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from hlprims.schedules.knobs import Knobs
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition


@dataclass(frozen=True)
class PeakSchedule(Knobs):
    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.peak import nest

        return nest.DEFINITION

    @classmethod
    def default(cls, problem: Any, target: Target) -> Self:
        return cls()
