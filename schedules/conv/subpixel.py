"""The knobs of the pass to the data with vectors across the phases of a large stride."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from hlprims.problems.conv import ConvBackwardData
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.problems.types import FLOATS
from hlprims.schedules import cost, microkernel
from hlprims.schedules.conv import depthwise
from hlprims.schedules.knobs import FLOAT_BYTES, TASK_STEPS, TASKS, Knobs, deferred, even_part
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

MAX_UNROLLED_TAPS = 8
"""Windows over a stride. Past so many, the masks that unrolling saves are a small part."""
MAX_PHASES = 1 << 14
"""The sums of one stride then take 64 KiB, and a task holds several strides in L2."""
FEW_PHASES = 4
"""Direct convolution unrolls so many, and then interleaves them cheaply."""
MARGIN = 1.25
"""How much fuller the vectors must be, to repay laying the weights out at each call."""
MASK_SPARES = 2
"""The registers for a masked copy of a broadcast, and the zeros that it is blended with."""
FEW_TASKS = TASKS // 4
"""Each task copies its own gradient and reads all the weights, so an image is cut into fewer."""
ROW_SHARE = 4
"""A band of several rows takes only this part of the room, since it copies the rows around it."""


@dataclass(frozen=True)
class SubpixelSchedule(Knobs):
    """A register tile of one channel, and the task that loops over such tiles."""

    is_general: ClassVar[bool] = False
    definition = deferred("conv.nests.subpixel:DEFINITION")

    pixels: int
    """Strides along a row in a tile or, if a row has only one window, rows."""
    vectors: int
    """Vectors of phases in a tile."""
    columns: int = 64
    """Strides along a row in a task."""
    rows: int = 8
    span: int = 1
    """Channels in a task."""

    @property
    def tile(self) -> Tile:
        return Tile(self.pixels, self.vectors)

    @classmethod
    def unsupported_reason(cls, problem: ConvBackwardData) -> str | None:
        if problem.dtype not in FLOATS or problem.rounded_to:
            return "with a SubpixelSchedule needs products in float32 or bfloat16"
        if any(axis.extent > axis.kernel for axis in problem.window):
            return "with a SubpixelSchedule needs a dilation of 1"
        if problem.window[-1].same and "iw" in problem.dynamic:
            return "with a SubpixelSchedule needs pads that do not change with the size"
        if (
            problem.outputs[0].layout not in ("plain", "channels_last")
            or phases(problem) > MAX_PHASES
        ):
            return f"with a SubpixelSchedule needs unblocked data, and at most {MAX_PHASES} phases"
        return None

    @classmethod
    def is_preferred(
        cls, problem: ConvBackwardData, target: Target, constants: Collection[str]
    ) -> bool:
        """Whether the phases fill more lanes than the channels would."""
        row, channels = problem.widest_row, problem.group_inputs
        is_interleaved = problem.outputs[0].layout == "channels_last" and problem.in_channels > 1
        is_depthwise = problem.groups == problem.in_channels
        if is_interleaved and is_depthwise and problem.phases <= depthwise.MAX_PHASES:
            return False  # Depthwise kernels have vectors across the groups.
        used = min(row.kernel, phases(problem) * len(problem.row_windows))
        ours = used / (len(problem.row_windows) * round_up(phases(problem), target.lanes))
        theirs = channels / round_up(channels, target.lanes)
        return phases(problem) > FEW_PHASES and ours > MARGIN * theirs

    def check(self, problem: ConvBackwardData, target: Target) -> None:
        self.tile.check(target, "pixels")

    @classmethod
    def default(cls, problem: ConvBackwardData, target: Target) -> Self:
        row, (*_, depth, height, width) = problem.widest_row, problem.outputs[0].shape
        across, vectors = ceil_div(width, row.stride), ceil_div(phases(problem), target.lanes)
        length = height if goes_down(problem) else across
        # Where a window holds only some phases, each vector has a mask, and each broadcast a copy.
        is_masked = row.before % row.stride or (row.kernel % row.stride and row.kernel < width)
        tiles = [
            tile
            for tile in microkernel.fitting(
                target.conv.tiles, target, is_long=problem.has_long_sums
            )
            if tile.broadcasts <= length and tile.vectors <= vectors
            if not is_masked
            or tile.registers(target) + tile.vectors + MASK_SPARES <= target.registers
        ]

        def time(tile: Tile) -> float:
            count = ceil_div(length, tile.broadcasts) * ceil_div(vectors, tile.vectors)
            return count * cost.step(tile, target, target.l2_fetch)

        tile = min(tiles, key=time)
        knobs = cls(tile.broadcasts, tile.vectors, columns=across, rows=1)
        # A task's copy of the gradient and its sums share half of L2 with the weights.
        pixel_bytes = FLOAT_BYTES * (problem.group_outputs + vectors * target.lanes)
        pixels = max(target.l2_bytes // 2 // 2 // pixel_bytes, tile.broadcasts)
        parts = ceil_div(FEW_TASKS, problem.in_channels * depth)
        if goes_down(problem):
            rows = even_part(height, min(pixels, ceil_div(height, parts)))
            return replace(knobs, rows=round_up(rows, tile.broadcasts))
        columns = even_part(across, min(pixels, ceil_div(across * height, parts)))
        steps = columns * vectors * problem.group_outputs * len(problem.row_windows)
        rows = even_part(height, min(pixels // columns // ROW_SHARE, ceil_div(height, parts)))
        span = even_part(problem.in_channels, TASK_STEPS // (steps * rows))
        return replace(knobs, columns=round_up(columns, tile.broadcasts), rows=rows, span=span)


def phases(problem: ConvBackwardData) -> int:
    row = problem.widest_row
    return row.stride if "iw" in problem.dynamic else min(row.stride, row.size)


def goes_down(problem: ConvBackwardData) -> bool:
    """Whether a row is within one stride, so that a tile must have several rows."""
    row = problem.widest_row
    return row.size <= row.stride and "iw" not in problem.dynamic and problem.window[-2].stride == 1
