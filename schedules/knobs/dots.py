"""The knobs of a matrix product that is taken as dot products, with vectors along K."""

from dataclasses import dataclass
from typing import Any, Self

from hlprims.problems.gemm import Gemm
from hlprims.problems.tensor import ceil_div
from hlprims.schedules.knobs.base import TASKS, Knobs, check_at_most, check_registers, even_part
from hlprims.schedules.knobs.gemm import MAX_BLOCK, TASK_STEPS, Side, full_lanes, sides_of
from hlprims.schedules.targets import Target


def long_and_short(problem: Gemm) -> tuple[Side, Side]:
    short, long = sorted(sides_of(problem), key=lambda side: (side.size, side.letter))
    return long, short


def suits(problem: Gemm, target: Target, constants: object) -> bool:
    """Whether adding up each result's lanes costs less than what a tile would lose."""
    (long, short), lanes = long_and_short(problem), full_lanes(problem, target)
    columns = sides_of(problem)[1]
    if long.dense or problem.k < 2 * lanes * problem.pair:
        return False
    if columns == short or problem.constant_b:
        # A tile would leave lanes empty.
        return columns.size <= lanes // 2 and problem.k >= 8 * columns.size
    # A tile would need the long side transposed, and only a few rows would share that cost.
    return short.size <= min(problem.k // 8, 2 * lanes) or short.size == 1


@dataclass(frozen=True)
class DotSchedule(Knobs):
    """A tile of dot products, each of which has a register. M or N, the longer, is streamed."""

    long: int
    """Lines of the longer side in a tile."""
    short: int
    """Lines of the shorter side in a tile."""
    tiles: int = 16
    """Tiles along the longer side in a task."""

    def variant(self, problem: Gemm) -> dict[str, Any]:
        widths = (self.long, self.short)[:: 1 if long_and_short(problem)[0].letter == "I" else -1]
        return {"widths": widths, "ragged": "", "padded_b": False}

    def check(self, problem: Gemm, target: Target) -> None:
        needed = self.long * self.short + min(self.long, self.short) + 1
        check_registers(f"{self.long} by {self.short} dot products", needed, target)
        check_at_most("tiles", self.tiles, MAX_BLOCK)

    @classmethod
    def default(cls, problem: Gemm, target: Target) -> Self:
        long, short = long_and_short(problem)
        spare = 0 if target.fma else 2
        across = even_part(short.size, 4 if target.registers > 16 else 3)
        along = min((target.registers - spare - across - 1) // across, 8 if across == 1 else 6)
        along = even_part(long.size, along) if long.static else along
        steps = along * short.size * ceil_div(problem.k or 1, full_lanes(problem, target))
        return cls(
            along, across, max(ceil_div(long.size, along * TASKS), ceil_div(TASK_STEPS, steps))
        )
