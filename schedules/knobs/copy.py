"""The knobs of a change of storage."""

from dataclasses import dataclass
from typing import Self

from hlprims.problems.copy import Copy
from hlprims.schedules.knobs.base import Knobs, check_at_most
from hlprims.schedules.targets import Target

CACHE_LINE = 64


@dataclass(frozen=True)
class CopySchedule(Knobs):
    run: int = 16
    """How far to follow the source's innermost axis, where it is not the result's."""

    @classmethod
    def default(cls, problem: Copy, target: Target) -> Self:
        # Use up whole cache lines while they are at hand.
        return cls(run=2 * CACHE_LINE // problem.source.numpy_dtype.itemsize)

    @classmethod
    def source(cls, problem: Copy, target: Target) -> Self:
        return cls.default(problem, target)

    def check(self, problem: Copy, target: Target) -> None:
        check_at_most("run", self.run, 1 << 16)
