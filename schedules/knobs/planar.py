"""The knobs of direct convolution with vectors along a row, for plain data."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, MapPass
from hlprims.problems.post import is_light
from hlprims.problems.tensor import Digit, ceil_div, round_up
from hlprims.schedules.knobs.base import TASKS, Knobs, check_at_most, check_registers, even_part
from hlprims.schedules.targets import Target

MAX_UNROLL = 16


@dataclass(frozen=True)
class PlanarSchedule(Knobs):
    """The transpose of `ConvSchedule`'s tile: inputs are the vectors, and weights are broadcast."""

    vectors: int
    """Vectors of outputs along ow in a tile."""
    channels: int
    """Output channels in a tile."""
    unroll: int = 2
    """Input channels per turn of the inner loop."""
    columns: int = 1
    """Tiles along a row in a task."""
    span: int = 1
    """Tiles of channels in a task."""

    def registers(self) -> int:
        return self.vectors * self.channels + min(self.vectors, self.channels) + 1

    def weight_layout(self, conv: Conv, target: Target) -> tuple[Digit, ...]:
        """Lay (G, O, I, kd, kh, kw) out in the order in which the loops read it."""
        kernel = map(Digit, (3, 4, 5))
        return (
            Digit(0),
            Digit(1, step=self.channels),
            *kernel,
            Digit(2),
            Digit(1, size=self.channels),
        )

    def variant(self, problem: MapPass) -> dict[str, Any]:
        return {"overhang": True}

    def check(self, problem: MapPass, target: Target) -> None:
        tile = f"{self.vectors} vectors by {self.channels} channels"
        check_registers(tile, self.registers(), target)
        check_at_most("unroll", self.unroll, MAX_UNROLL)

    @classmethod
    def default(cls, problem: MapPass, target: Target) -> Self:
        problem = problem.forward
        depth, height, row = problem.window
        across = ceil_div(row.out, target.lanes)

        def cycles(tile: Self) -> float:
            products, loads = tile.vectors * tile.channels, tile.vectors + tile.channels
            # A panel too large for L1 streams from L2, at 32 bytes a cycle at best.
            fetch = 4 * tile.vectors * (tile._panel_bytes(problem, target) > target.l1_bytes)
            step = max(products, loads, target.chains, fetch) + loads / 8 + fetch / 8
            step += tile.channels * 2 / 3 * (not target.fma)
            return (
                step
                * ceil_div(across, tile.vectors)
                * ceil_div(problem.out_channels, tile.channels)
            )

        tiles = (cls(v, c) for v in range(1, min(across, 8) + 1) for c in range(1, 13))
        spare = 3 * (not target.fma)
        tile = min((t for t in tiles if t.registers() + spare <= target.registers), key=cycles)

        # Each task copies its own input, so the channels are cut only if pixels make too few.
        steps, columns = (
            ceil_div(problem.out_channels, tile.channels),
            ceil_div(across, tile.vectors),
        )
        parts = min(
            ceil_div(TASKS, depth.out * height.out * columns), ceil_div(problem.out_channels, 256)
        )
        # Several tiles together write longer runs, if their input stays in L1.
        fitting = target.l1_bytes // 2 // tile._panel_bytes(problem, target)
        together = min(fitting, depth.out * height.out * columns // TASKS)
        unroll = (
            problem.in_channels
            if problem.in_channels < 8
            else 4
            if problem.in_channels % 4 == 0
            else 1
        )
        return cls(
            tile.vectors,
            tile.channels,
            unroll,
            even_part(columns, together),
            ceil_div(steps, parts),
        )

    def _panel_bytes(self, conv: Conv, target: Target) -> int:
        rows = conv.window[0].kernel * conv.window[1].kernel
        return 4 * conv.in_channels * rows * self.vectors * target.lanes


def objection(problem: MapPass) -> str | None:
    if problem.layout != "plain" or problem.out_layout or problem.groups > 1:
        return "with a PlanarSchedule needs plain data and one group"
    if problem.phases > 1:
        return "with a PlanarSchedule cannot go backward through a stride along a row"
    return None


def suits(problem: MapPass, target: Target, constants: Collection[str]) -> bool:
    """Whether the lanes that idle at the end of a row cost less than transposing in and out."""
    conv = problem.forward
    row = conv.window[-1]
    if not is_light(problem.post) or (row.stride > 1 and row.kernel > 1):
        return False
    idle = (
        round_up(row.out, PlanarSchedule.default(conv, target).vectors * target.lanes) / row.out - 1
    )
    # Moving a number takes about as long as three multiply-adds of a whole vector.
    moves = 3 * target.lanes * (1 / conv.in_channels + 1 / conv.out_channels)
    unaligned = 0.05 * (row.kernel > 1)
    short = 0.1 * (row.out < 3 * target.lanes)
    return idle + unaligned + short < moves / windows.taps(conv.window)
