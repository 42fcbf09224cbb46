"""The knobs of a matrix product that is taken as dot products, with vectors along K."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar, Self

from hlprims.problems.gemm import Gemm
from hlprims.problems.tensor import ceil_div
from hlprims.schedules import microkernel
from hlprims.schedules.gemm.tiles import MAX_BLOCK, Side, full_lanes, pack_of, sides_of
from hlprims.schedules.knobs import TASK_STEPS, TASKS, Knobs, check_at_most, deferred, even_part
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

TERMS_PER_LINE = 8
"""For each line of the short side, the terms that make up for adding a result's lanes."""


def long_and_short(problem: Gemm) -> tuple[Side, Side]:
    short, long = sorted(sides_of(problem), key=lambda side: (side.size, side.letter))
    return long, short


@dataclass(frozen=True)
class DotSchedule(Knobs):
    """A tile of dot products, each of which has a register. M or N, the longer, is streamed."""

    algorithm: ClassVar[str] = "gemm"
    is_general: ClassVar[bool] = False
    definition = deferred("gemm.nests.dots:DEFINITION")

    long: int
    """Lines of the longer side in a tile."""
    short: int
    """Lines of the shorter side in a tile."""
    tiles: int = 16
    """Tiles along the longer side in a task."""

    @classmethod
    def unsupported_reason(cls, problem: Gemm) -> str | None:
        return "with a DotSchedule needs precision='float32'" if problem.rounded_to else None

    @classmethod
    def is_preferred(cls, problem: Gemm, target: Target, constants: Collection[str]) -> bool:
        """Whether adding up each result's lanes costs less than what a tile would lose."""
        (long, short), lanes = long_and_short(problem), full_lanes(problem, target)
        columns = sides_of(problem)[1]
        if long.dense or problem.k < 2 * lanes * pack_of(problem, target):
            return False
        if columns == short or problem.constant_b:
            # A tile would leave lanes empty.
            return columns.size <= lanes // 2 and problem.k >= TERMS_PER_LINE * columns.size
        # A tile would need the long side transposed, and only a few rows would share that cost.
        return short.size <= min(problem.k // TERMS_PER_LINE, 2 * lanes) or short.size == 1

    def band_unit(self, problem: Gemm) -> int:
        return 0

    def check(self, problem: Gemm, target: Target) -> None:
        Tile(self.long, self.short, pack_of(problem, target)).check(target, "lines", "dot products")
        check_at_most("tiles", self.tiles, MAX_BLOCK)

    @classmethod
    def default(cls, problem: Gemm, target: Target) -> Self:
        long, short = long_and_short(problem)
        across = even_part(short.size, max(vectors for _, vectors in target.gemm.dots))
        tiles = microkernel.fitting(target.gemm.dots, target, pack_of(problem, target))
        along = max(tile.broadcasts for tile in tiles if tile.vectors >= across)
        along = even_part(long.size, along) if long.static else along
        steps = along * short.size * ceil_div(problem.k or 1, full_lanes(problem, target))
        return cls(
            along, across, max(ceil_div(long.size, along * TASKS), ceil_div(2 * TASK_STEPS, steps))
        )
