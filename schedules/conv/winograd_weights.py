"""The knobs of the weights' gradient by Winograd's algorithm."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems.conv import ConvBackwardWeights, ConvGeometry
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.problems.winograd import unsupported_reason
from hlprims.schedules import cost
from hlprims.schedules.conv.weights import WeightTiles
from hlprims.schedules.conv.winograd import BAND_TILES, MAX_BAND, accurate_tiles, check_tile
from hlprims.schedules.conv.winograd_cost import TRANSFORM, direct_cost, grid_of, points_of
from hlprims.schedules.knobs import check_at_most, even_part
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

SPAN = 128
"""The channels that use each transformed number enough to repay its transform."""
MARGIN = 1.15
"""How far ahead the model must put Winograd, to be sure that it is not behind."""
CHUNK_TILES = 64
"""The steps that hide the adding of a register tile to the running sums. A chunk's transformed
patches and gradients must stay in L2, so it is shorter than the direct gradient's."""
FEWEST_TASKS = 4
"""With fewer, spans are halved, though each number is then transformed more often."""
GATHER = 1.5
"""The time for each lane of plain data, which is gathered a number at a time."""


@dataclass(frozen=True)
class WinogradWeightsSchedule(WeightTiles):
    """As for the direct gradient, with chunks counted in tiles of outputs."""

    algorithm: ClassVar[str] = "winograd"
    is_general: ClassVar[bool] = False

    height: int = 4
    width: int = 4

    def grid(self, conv: ConvBackwardWeights) -> tuple[int, int]:
        return grid_of(self.height, self.width, conv)

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.conv.nests import winograd

        return winograd.WEIGHTS

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return unsupported_reason(problem)

    @classmethod
    def is_preferred(
        cls, problem: ConvBackwardWeights, target: Target, constants: Collection[str]
    ) -> bool:
        ours = cls.default(problem, target).time(problem, target)
        return ours * MARGIN < direct_cost(problem, target)

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        check_tile(self.height, self.width, problem)
        super().check(problem, target)
        check_at_most("columns x rows x images", self.columns * self.rows * self.images, MAX_BAND)

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        tile = min(cls.fitting(target), key=lambda tile: tile.pixel_cost(problem, target))
        sized = (
            replace(tile, height=height, width=width) for height, width in accurate_tiles(problem)
        )
        knobs = min(sized, key=lambda knobs: knobs.time(problem, target))
        grid = knobs.grid(problem)
        knobs = knobs.with_chunks(*grid, CHUNK_TILES)
        # Every task transforms its own patches and tiles, so its spans are long and about equal.
        counts = (problem.in_channels, problem.out_channels)
        for span in (SPAN, SPAN // 2):
            inputs, outputs = (
                step * even_part(ceil_div(count, step), ceil_div(span, step))
                for count, step in zip(counts, knobs.steps(target), strict=True)
            )
            knobs = replace(knobs, inputs=inputs, outputs=outputs)
            knobs = knobs.with_splits(problem, *grid, pixels=BAND_TILES)
            if knobs.tasks(problem) * knobs.shares * knobs.lots >= FEWEST_TASKS:
                break
        return knobs

    def time(self, conv: ConvBackwardWeights, target: Target) -> float:
        tiles = conv.batch * math.prod(grid_of(self.height, self.width, conv))
        spans = (min(count, SPAN) for count in (conv.in_channels, conv.out_channels))
        transform = TRANSFORM + GATHER * target.lanes * (conv.layout == "plain")
        transforms = sum(transform / span for span in spans)
        # Each point's sums are also cleared, added to and transformed back.
        steps = tiles * (cost.best(target) + transforms) + 2 * TRANSFORM
        pairs = round_up(conv.in_channels, target.lanes) * conv.out_channels
        return points_of(self.height, self.width, conv) * steps * pairs / target.lanes
