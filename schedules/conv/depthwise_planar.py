"""The knobs of depthwise convolution with vectors along a row, for plain data."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, ConvGeometry, DataPass
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.schedules.conv import depthwise
from hlprims.schedules.conv.depthwise import MAX_COLUMNS, MAX_UNROLLED_KERNEL, USUAL_KERNEL
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    Knobs,
    check_at_most,
    check_registers,
    deferred,
    even_part,
)
from hlprims.schedules.targets import Target

MAX_UNROLLED_COPY = 16
"""Vectors. The copy of a row this short is unrolled, so that its ends need no tests."""
FEW_TAPS = USUAL_KERNEL**2
"""So many weights stay in registers, and too few windows share a load to repay a long vector."""
MAX_INTERLEAVED = 2
"""Interleaving more phases takes more shuffles than a transpose does."""
SHORT_VECTORS = 4, 8
"""The lanes of 128 and 256 bits, which straddle two cache lines less often than longer ones."""
MAX_SHUFFLED_STRIDE = 4
"""Past it, LLVM finds no good shuffles to gather a long vector."""


@dataclass(frozen=True)
class DepthwisePlanarSchedule(Knobs):
    """A tile of one plane, with a vector for each of several rows. The weights are broadcast."""

    is_general: ClassVar[bool] = False
    definition = deferred("conv.nests.depthwise_planar:DEFINITION")

    lanes: int
    """Outputs along a row in a vector. Backward, that many for each phase of the stride."""
    rows: int
    """Rows in a tile."""
    vectors: int = 1
    """Vectors along a row in a tile."""
    band: int = 4
    """Tiles down a plane in a task."""
    columns: int = MAX_COLUMNS
    """Tiles along a row in a task."""
    span: int = 1
    """Channels in a task."""
    unroll_rows: bool = True
    """Whether the kernel's height is unrolled, so that the rows of a tile share their loads."""
    unroll_columns: bool = False
    """Whether its width is too."""

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return unsupported_reason(problem)

    @classmethod
    def is_preferred(cls, problem: DataPass, target: Target, constants: Collection[str]) -> bool:
        is_thin = problem.in_channels < target.lanes
        return is_preferred(problem) and (problem.phases <= MAX_INTERLEAVED or is_thin)

    def check(self, problem: DataPass, target: Target) -> None:
        check_at_most("lanes", self.lanes, target.lanes)
        vectors = self.vectors * problem.phases
        check_registers(f"{self.rows} rows by {vectors} vectors", self.rows * vectors + 1, target)
        depthwise.check_unrolled(problem, self.unroll_columns, self.unroll_rows)

    @classmethod
    def default(cls, problem: DataPass, target: Target) -> Self:
        conv, (_, tall, wide) = problem.forward, problem.window
        _, height, row = conv.window
        lanes = row_lanes(conv, target)
        unrolls = tall.kernel <= MAX_UNROLLED_KERNEL

        def fits(rows: int) -> bool:
            shared = min(depthwise.operands(problem, -2, rows)) if unrolls else 1
            return rows * problem.phases + shared <= depthwise.usable_registers(problem, target)

        # Unrolling the kernel's width keeps all its weights in registers, and so leaves fewer rows.
        looped, unrolled = target.depthwise.planar_rows
        pays = wide.stride > 1 or (wide.kernel <= USUAL_KERNEL and 2 * unrolled > looped)
        is_few = windows.taps(conv.window[1:]) <= FEW_TAPS or 1 < problem.phases <= wide.kernel
        columns = pays and is_few and wide.kernel <= MAX_UNROLLED_KERNEL
        sums = unrolled if columns else looped

        # Backward, a tile of whole strides knows at compile time which taps each row has.
        unit = 1 if isinstance(problem, Conv) or not fits(tall.stride) else tall.stride
        most = next((units for units in range(sums // unit, 1, -1) if fits(units * unit)), 1)
        rows = unit * even_part(ceil_div(height.out, unit), most)
        # An image with few rows gets its independent sums from several vectors along each.
        vectors = even_part(ceil_div(row.out, lanes), sums // (rows * problem.phases))
        tile = cls(lanes, rows, vectors, unroll_rows=unrolls, unroll_columns=columns)
        return tile._with_tasks(conv, target)

    def _with_tasks(self, conv: Conv, target: Target) -> Self:
        """Give a task as much as lets its copy lie in half of L1, but no less than one window."""
        depth, height, row = conv.window
        width, room = self.lanes * self.vectors, target.l1_bytes // 2 // FLOAT_BYTES
        down = ceil_div(height.out, self.rows)
        columns = even_part(ceil_div(row.out, width), max(MAX_COLUMNS, row.extent // width))
        pitch = (row.reach(columns * width) + self.lanes) * depth.extent * conv.group_inputs
        rows = max(room // pitch // height.stride, height.extent)
        band = even_part(down, rows // self.rows)
        planes = room // (pitch * height.reach(band * self.rows))
        return replace(self, band=band, columns=columns, span=even_part(conv.out_channels, planes))


def row_lanes(conv: ConvGeometry, target: Target) -> int:
    """Return the lanes for a row of the result.

    A vector as long as a cache line straddles two at every tap but one. So it pays only where
    many taps share each load, and it leaves no more lanes idle than a shorter one.
    """
    row, (shortest, usual) = conv.window[-1], SHORT_VECTORS
    short = min(target.lanes, usual if row.out > shortest else shortest)
    is_as_full = round_up(row.out, target.lanes) == round_up(row.out, short)
    pays = is_as_full and windows.taps(conv.window) > FEW_TAPS
    return target.lanes if pays and row.stride <= MAX_SHUFFLED_STRIDE else short


def unsupported_reason(conv: ConvGeometry) -> str | None:
    if conv.layout != "plain" or getattr(conv, "out_layout", None):
        return "with a planar depthwise schedule needs plain data"
    return depthwise.unsupported_reason(conv)


def is_preferred(conv: ConvGeometry) -> bool:
    """Whether a row fills half of the shortest vector, and a padded copy is in proportion."""
    return 2 * conv.window[-1].size >= SHORT_VECTORS[0] and depthwise.is_compact(conv.window)
