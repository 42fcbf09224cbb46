"""The peak has nothing to choose."""

from dataclasses import dataclass
from typing import Any, Self

from hlprims.schedules.knobs import Knobs, deferred
from hlprims.schedules.targets import Target


@dataclass(frozen=True)
class PeakSchedule(Knobs):
    definition = deferred("peak.nest:DEFINITION")

    @classmethod
    def default(cls, problem: Any, target: Target) -> Self:
        return cls()
