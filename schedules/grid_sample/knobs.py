"""The knobs of sampling maps at any points."""

from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.grid_sample import GridSample
from hlprims.schedules.knobs import Knobs, check_at_most, deferred
from hlprims.schedules.targets import Target

MAX_POINTS = 1024


@dataclass(frozen=True)
class GridSampleSchedule(Knobs):
    algorithm: ClassVar[str] = "taps"
    definition = deferred("grid_sample.nest:DEFINITION")

    points: int = 128
    """In a task, whose taps stay in L1."""

    @classmethod
    def default(cls, problem: GridSample, target: Target) -> Self:
        return cls()

    def check(self, problem: GridSample, target: Target) -> None:
        check_at_most("points", self.points, MAX_POINTS)
