"""The knobs of the gradients for a depthwise convolution's weights and bias."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import ConvBackwardWeights, ConvGeometry
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div, round_up
from hlprims.schedules.conv import depthwise, depthwise_planar
from hlprims.schedules.conv.depthwise import MAX_UNROLLED_KERNEL, ChannelTile, is_compact
from hlprims.schedules.conv.depthwise_planar import row_lanes
from hlprims.schedules.conv.weights import ENOUGH_TASKS
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    LINE,
    TASKS,
    Knobs,
    check_at_most,
    check_registers,
    deferred,
    even_part,
    largest_divisor,
)
from hlprims.schedules.targets import Target

MAX_PIXELS = 15
"""The most that oneDNN's kernel unrolls."""
MAX_COLUMNS = 1024
"""The pixels in a chunk, which is one float32 sum."""
PART_COLUMNS = MAX_COLUMNS // 4
"""A longer row is cut into such parts, which leave a chunk room for a few rows."""
MAX_SPLITS = 64
"""Each split holds a copy of the weights."""
WIDE_TAPS = 8
"""The columns in a tile of a kernel that is too wide to unroll: enough to hide an FMA's latency."""
RUN = 16 * LINE
"""The channels in a kilobyte. Such a run is long enough to be prefetched, and pixels that lie a
multiple of it apart share a few sets of L1."""
ALIASED_VECTORS = 4
"""The most vectors in a tile of such pixels: a whole cache line, even on SSE4.1."""
MASK_REGISTERS = 2
"""For a row's last vector: its mask, and a masked operand."""
OPERANDS = 4
"""The registers for the gradients and the elements of two pixels."""


@dataclass(frozen=True)
class TapTiles(Knobs):
    """A tile of taps in registers, and the chunks of pixels that it is summed over."""

    tap_rows: int
    """Rows of the kernel in a tile."""
    tap_columns: int
    """Columns of the kernel in a tile. One that has them all has the bias too."""
    pixels: int
    """Outputs per iteration of the inner loop, which share their loads."""
    rows: int = 8
    """Rows of output in a chunk."""
    columns: int = 64
    """Columns of output in a chunk."""
    span: int = 1
    """Tiles of channels in a task."""
    shares: int = 1
    """The most splits of the reduction over an image's rows. Each is a task."""
    lots: int = 1
    """Likewise, over the batch."""

    def taps(self, conv: ConvBackwardWeights) -> tuple[int, int]:
        """The columns and rows of a tile, with the column that holds the bias."""
        _, height, width = windows.kernel_shape(conv.window)
        columns = self.tap_columns if self.tap_columns < width else width + 1
        return columns, min(self.tap_rows, height)

    def sums(self, conv: ConvBackwardWeights) -> int:
        columns, rows = self.taps(conv)
        return min(columns, conv.window[-1].kernel) * rows + 1

    def box(self) -> tuple[int, int, int, int]:
        return self.columns, self.rows, 1, 1

    def splits(self, conv: ConvBackwardWeights) -> tuple[int, ...]:
        """The most splits along each axis. An image of one row is split along it."""
        across, down = (self.shares, 1) if conv.window[-2].out == 1 else (1, self.shares)
        return across, down, 1, self.lots

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        check_at_most("pixels", self.pixels, MAX_PIXELS)
        check_at_most("shares times lots", self.shares * self.lots, MAX_SPLITS)

    @classmethod
    def _fitting(cls, conv: ConvBackwardWeights, registers: int) -> tuple[int, int]:
        """Return the rows and columns of a tile that leaves room for its operands and the bias."""
        _, height, width = windows.kernel_shape(conv.window)
        if width > MAX_UNROLLED_KERNEL:
            return 1, WIDE_TAPS
        return largest_divisor(height, (registers - OPERANDS - 1) // width), width

    def _with_splits(self, conv: ConvBackwardWeights, spans: int) -> Self:
        """Split the sum over pixels only as far as the channels make too few tasks."""
        _, height, row = conv.window
        wanted = ceil_div(ENOUGH_TASKS, spans)
        chunks = (
            ceil_div(row.out, self.columns) if height.out == 1 else ceil_div(height.out, self.rows)
        )
        shares = largest_divisor(chunks, wanted) if chunks <= TASKS else wanted
        return replace(self, shares=shares, lots=ceil_div(wanted, shares))


@dataclass(frozen=True)
class DepthwiseWeightsSchedule(TapTiles):
    """The vectors lie across the channels, and `pixels` along a row."""

    definition = deferred("conv.nests.depthwise_weights:DEFINITION")

    vectors: int = 1
    """Vectors of channels in a tile."""
    copy_input: bool = False
    """Whether each chunk of `x` is first copied, padded and with dy's channels innermost."""

    def tile(self, conv: ConvBackwardWeights, target: Target) -> ChannelTile:
        return ChannelTile.of(conv.inputs[1], target, self.vectors)

    def spanned(self, tile: ChannelTile) -> int:
        """Return `span`, or fewer tiles if there are not so many whole ones."""
        return min(self.span, tile.stored // tile.channels)

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return depthwise.unsupported_reason(problem)

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        super().check(problem, target)
        sums = self.sums(problem)
        check_registers(f"{sums} sums by {self.vectors} vectors", sums * self.vectors + 1, target)

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        tile = cls(*cls._fitting(problem, target.registers), pixels=1)
        row = problem.window[-1]
        if problem.layout == "channels_last" and problem.out_channels % RUN == 0:
            # The rows of a window cannot stay in L1, so take one at a time, and more of each pixel.
            tile = replace(tile, tap_rows=1)
            fitting = (target.registers - OPERANDS) // tile.sums(problem)
            tile = replace(tile, vectors=largest_divisor(ALIASED_VECTORS, fitting))
        spare = depthwise.usable_registers(problem, target) - tile.sums(problem) * tile.vectors - 1
        limit = target.depthwise.gradient_pixels
        # Each pixel holds a gradient and an element, and in the widest tile one value more.
        fitting = spare // (2 + (tile.vectors == ALIASED_VECTORS))
        # The first iteration must cover the padding.
        most = min(max(fitting, ceil_div(row.before, row.stride)), limit)
        pixels = row.out if row.out <= limit else even_part(row.out, most)
        return replace(tile, pixels=pixels)._with_tasks(problem, target)

    @classmethod
    def source(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        _, columns = cls._fitting(problem, target.registers)
        tile = cls(1, columns, even_part(problem.window[-1].out, MAX_PIXELS))
        # SSE4.1 holds both halves of a block, if their sums fit.
        halves, room = target.block // target.lanes, target.registers - OPERANDS
        tile = replace(tile, vectors=largest_divisor(halves, room // tile.sums(problem)))
        tile, span = tile._with_tasks(problem, target), halves // tile.vectors
        # Threads go to the blocks of channels first, and then to the batch.
        blocks = ceil_div(tile.tile(problem, target).count, span)
        return replace(tile, span=span, shares=1, lots=ceil_div(TASKS, blocks))

    def _with_tasks(self, conv: ConvBackwardWeights, target: Target) -> Self:
        tile, (_, height, row) = self.tile(conv, target), conv.window
        gathers = conv.layout == "plain" or conv.group_outputs > 1
        unrolled = self.tap_columns >= row.kernel
        copy = (gathers or (row.padded and not unrolled)) and is_compact(conv.window)
        columns = row.out if row.out <= MAX_COLUMNS else round_up(PART_COLUMNS, self.pixels)

        # A task takes whole blocks or, channels-last, runs that are long enough to be prefetched.
        run = RUN if conv.layout == "channels_last" else CHANNEL_BLOCKS.get(conv.layout, 1)
        span = largest_divisor(tile.count, min(run, tile.stored) // tile.channels)
        # Every tile of taps, and of channels in a run, finds the chunk still in the cache.
        row_bytes = FLOAT_BYTES * span * tile.channels * columns * (1 + row.stride * height.stride)
        # A chunk is one float32 sum, so it is no longer than the longest row.
        rows = min(target.l2_bytes // 2 // row_bytes, MAX_COLUMNS // columns)
        rows = even_part(height.out, rows)
        knobs = replace(self, rows=rows, columns=columns, span=span, copy_input=copy)
        return knobs._with_splits(conv, tile.count // span)


@dataclass(frozen=True)
class DepthwisePlanarWeightsSchedule(TapTiles):
    """For plain data: the vectors lie along a row, `pixels` go down, and a tile has one channel."""

    is_general: ClassVar[bool] = False
    definition = deferred("conv.nests.depthwise_weights:PLANAR")

    lanes: int = 4
    """Outputs along a row in a vector."""

    def box(self) -> tuple[int, int, int, int]:
        return round_up(self.columns, self.lanes), self.rows, 1, 1

    def overhangs(self, conv: ConvBackwardWeights) -> bool:
        """Whether the last chunk of a row may run past its end."""
        return "ow" in conv.dynamic or conv.window[-1].out % self.box()[0] > 0

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return depthwise_planar.unsupported_reason(problem)

    @classmethod
    def is_preferred(
        cls, problem: ConvGeometry, target: Target, constants: Collection[str]
    ) -> bool:
        return depthwise_planar.is_preferred(problem)

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        super().check(problem, target)
        check_at_most("lanes", self.lanes, target.lanes)
        check_registers(f"{self.sums(problem)} sums", self.sums(problem) + 1, target)

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        depth, height, row = problem.window
        tile = cls(*cls._fitting(problem, target.registers), 1, lanes=row_lanes(problem, target))
        columns = round_up(even_part(row.out, MAX_COLUMNS), tile.lanes)
        # The copies of a span's chunks lie in half of L1, unless one window is more than that.
        room = target.l1_bytes // 2 // FLOAT_BYTES
        pitch = (row.reach(columns) + tile.lanes) * height.stride * depth.extent + columns
        rows = even_part(height.out, max(room // pitch, height.extent))
        # Beside the sums there is a gradient and an element.
        spare = depthwise.usable_registers(problem, target) - tile.sums(problem) - 2
        spare -= MASK_REGISTERS * replace(tile, columns=columns).overhangs(problem)
        pixels = largest_divisor(rows, min(spare, target.depthwise.gradient_pixels))
        span = even_part(problem.out_channels, room // (pitch * rows))
        tile = replace(tile, pixels=pixels, rows=rows, columns=columns, span=span)
        return tile._with_splits(problem, ceil_div(problem.out_channels, span))
