"""The knobs of max pooling's gradient as a scatter."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems import window as windows
from hlprims.problems.pool import Pool
from hlprims.problems.tensor import CHANNEL_BLOCKS
from hlprims.schedules.knobs import LINE, Knobs, check_at_most, deferred
from hlprims.schedules.targets import Target

SCATTER = 7
"""The time to add one gradient where its index says, in the unit of `cost`."""
VISIT = 3
"""The time in which a gather compares and adds one vector."""
CLEAR = 1
"""The time in which a scatter clears and stores one element."""
PLAIN_CHANNELS = 4
"""Neighbours often share their maximum. So many channels, interleaved, hide the wait for a sum."""
MAX_CHANNELS = 64
"""A task's channels are unrolled."""


@dataclass(frozen=True)
class ScatterSchedule(Knobs):
    """A task takes whole images of a few channels, so that no two add to one element."""

    is_general: ClassVar[bool] = False
    definition = deferred("pool.nests.scatter:DEFINITION")

    channels: int
    """Channels in a task. Blocked data takes a block."""

    @classmethod
    def is_preferred(cls, problem: Pool, target: Target, constants: Collection[str]) -> bool:
        inputs, outputs = (
            math.prod(f(problem.window)) for f in (windows.in_shape, windows.out_shape)
        )
        lanes = min(target.lanes, problem.channels)
        # A gather skips the windows that miss an element, so it is their mean number that counts.
        visits = (min(problem.visits(axis), axis.extent / axis.stride) for axis in problem.window)
        gather = VISIT * math.prod(visits) / lanes
        # Along a row of plain data a gather needs so many shuffles that it never wins.
        return problem.layout == "plain" or SCATTER * outputs / inputs + CLEAR < gather

    def check(self, problem: Pool, target: Target) -> None:
        check_at_most("channels", self.channels, MAX_CHANNELS)

    @classmethod
    def default(cls, problem: Pool, target: Target) -> Self:
        usual = PLAIN_CHANNELS if problem.layout == "plain" else LINE
        return cls(CHANNEL_BLOCKS.get(problem.layout, min(usual, problem.channels)))
