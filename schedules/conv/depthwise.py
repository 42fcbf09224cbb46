"""The knobs of depthwise convolution with vectors across the channels."""

import math
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems import types
from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, ConvBackwardData, ConvGeometry, DataPass
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, Tensor, ceil_div, round_up
from hlprims.problems.types import FACTORS, Factors
from hlprims.problems.window import Window
from hlprims.schedules import microkernel
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    LINE,
    TASK_STEPS,
    TASKS,
    Knobs,
    Packings,
    check_at_most,
    check_registers,
    deferred,
    even_part,
    largest_divisor,
)
from hlprims.schedules.reorder.knobs import packing
from hlprims.schedules.targets import Target

MAX_UNROLLED_KERNEL = 11
"""Past so many taps, a row's weights and a few sums no longer fit 16 registers."""
USUAL_KERNEL = 3
"""Up to so many taps along an axis, LLVM keeps the weights in registers with none to spare."""
MAX_COLUMNS = 64
"""Tiles along a row in a task. A longer row is cut, so that its windows stay in cache."""
RUN = 4 * LINE
"""The channels that are read at a pixel before going on: lines enough for the prefetcher."""
MIN_HALF_VECTOR = 8
"""Lanes. A half vector that is shorter costs more in instructions than overlapping lanes do."""
MASK_REGISTERS = 3
"""What the masks for a row's end take, where its length is known only at run time."""
WIDENING_REGISTERS = 2
"""What an element of a narrow type takes on its way to float32."""
EXACT_SUM = 2**24
"""float32 holds every whole number up to this."""
MAX_SPARSENESS = 64
"""The elements that a padded copy may hold for each that is multiplied."""
MAX_PHASES = 8
"""Backward, a tile holds a sum for each phase of the stride along w."""


@dataclass(frozen=True)
class ChannelTile:
    """The channels that are computed together."""

    lanes: int
    vectors: int
    stored: int
    """All the channels, with the spare lanes of a last block."""

    @classmethod
    def of(cls, tensor: Tensor, target: Target, vectors: int = 1) -> Self:
        """Shrink a tile to lie within the channels, as whole blocks or an even part of one."""
        block = CHANNEL_BLOCKS.get(str(tensor.layout))
        stored = round_up(tensor.shape[1], block or 1)
        lanes = min(target.lanes, block or stored)
        if stored % lanes == lanes / 2 >= MIN_HALF_VECTOR:
            lanes //= 2
        vectors = min(vectors, stored // lanes)
        if block:
            vectors = vectors - vectors % (block // lanes) or largest_divisor(block, vectors)
        return cls(lanes, vectors, stored)

    @property
    def channels(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        return ceil_div(self.stored, self.channels)

    @property
    def ragged(self) -> bool:
        return self.stored % self.channels > 0


@dataclass(frozen=True)
class DepthwiseSchedule(Knobs):
    """A register tile, and the task that loops over such tiles."""

    definition = deferred("conv.nests.depthwise:DEFINITION")

    pixels: int
    """Outputs along a row in a tile. Backward, that many for each phase of the stride."""
    vectors: int = 1
    """Vectors of channels in a tile."""
    passes: int = 1
    """Tiles of channels that are computed in turn at one place, such as the halves of a block."""
    rows: int = 8
    """Rows of output in a task."""
    columns: int = MAX_COLUMNS
    """Tiles along a row in a task."""
    span: int = 1
    """Groups of `passes` tiles of channels in a task."""
    walk_down: bool = False
    """Whether a task goes down each column of tiles, or else along each row."""
    unroll_columns: bool = True
    """Whether the kernel's width is unrolled, so that neighbouring windows share their loads."""
    unroll_rows: bool = False
    """Whether its height is too."""
    copy_input: bool = False
    """Whether a task first copies its input, padded and with the output's channels innermost."""
    ring: bool = False
    """Whether, in place of that, it goes down each column and copies a row at a time. With VNNI,
    the copy sets side by side the bytes under four taps, for one dot product."""

    def factors(self, problem: DataPass, target: Target) -> Factors:
        """A dot product along a row beats an FMA only if one instruction multiplies four bytes."""
        dots = microkernel.factors_of(problem, target)
        return dots if self.ring and dots.dtype == "int8" else factors_of(problem)

    def tile(self, problem: DataPass, target: Target) -> ChannelTile:
        return ChannelTile.of(problem.outputs[0], target, self.vectors)

    def registers(self, problem: DataPass) -> int:
        shared = min(operands(problem, -1, self.pixels)) if self.unroll_columns else 1
        return self.pixels * problem.phases * self.vectors + shared

    def weight_layout(self, problem: DataPass, target: Target) -> tuple[Digit, ...]:
        """Lay (O, 1, kd, kh, kw) out so that a vector of channels has its taps together."""
        tile, members = self.tile(problem, target), problem.forward.group_inputs
        block = CHANNEL_BLOCKS.get(str(problem.outputs[0].layout), tile.lanes)
        pack = self.factors(problem, target).pack
        taps = [*[Digit(0, size=members)] * (members > 1), *map(Digit, (1, 2, 3)), Digit(4, pack)]
        terms = [Digit(4, size=pack)] * (pack > 1)
        if tile.stored % block:
            # The last tile starts at an odd channel, and must find its weights side by side.
            return (*taps, Digit(0, step=members, size=tile.stored), *terms)
        return (Digit(0, step=block * members), *taps, Digit(0, step=members, size=block), *terms)

    def packings(self, problem: DataPass, target: Target) -> Packings:
        layout, dtype = self.weight_layout(problem, target), self.factors(problem, target).dtype
        packed = {"w": packing(problem.filters("w"), layout, target, dtype)}
        # A bias must reach to the end of the last block, to be loaded in whole vectors.
        stored = self.tile(problem, target).stored
        for bias in (t for t in problem.inputs if t.name == "bias" and t.shape != (stored,)):
            packed["bias"] = packing(bias, (Digit(0, size=stored),), target)
        return {**packed}

    @classmethod
    def unsupported_reason(cls, problem: ConvGeometry) -> str | None:
        return unsupported_reason(problem)

    def check(self, problem: DataPass, target: Target) -> None:
        pixels = self.pixels * problem.phases
        tile = f"{pixels} pixels by {self.vectors} vectors"
        check_registers(tile, pixels * self.vectors + 1, target)
        check_unrolled(problem, self.unroll_columns, self.unroll_rows)
        if self.ring and not (isinstance(problem, Conv) and problem.window[-1].kernel > 1):
            raise ValueError("ring needs a forward convolution with several taps along a row")

    @classmethod
    def default(cls, problem: DataPass, target: Target) -> Self:
        one = ChannelTile.of(problem.outputs[0], target)
        _, height, row = problem.window
        unrolls = row.kernel <= MAX_UNROLLED_KERNEL
        # The vectors that are used at each pixel before going on.
        run = max(CHANNEL_BLOCKS.get(problem.layout, RUN) // one.lanes, 1)
        width, budget = problem.forward.window[-1].out, usable_registers(problem, target)

        # Take the most vectors that leave the tile wider than the kernel, so that its windows share
        # their loads. A row of run-time length needs masks too, and leaves room for only one.
        # So does a narrow type, whose elements take registers to widen.
        is_narrow = problem.dtype != "float32"
        choices = (1,) if "ow" in problem.dynamic or is_narrow else (4, 2, 1)
        # Each tile widens its own overlap with the next, so there half the registers go to pixels.
        half = target.registers // 2 - WIDENING_REGISTERS
        widest = max(target.depthwise.pixels, half * is_narrow)
        for vectors in (v for v in choices if v <= run and one.count % v == 0):
            tiles = (
                cls(pixels, vectors, unroll_columns=unrolls) for pixels in range(widest, 1, -1)
            )
            most = next((tile.pixels for tile in tiles if tile.registers(problem) <= budget), 0)
            if most * problem.phases > max(row.kernel, USUAL_KERNEL):
                break
        tile = cls(
            even_part(width, most),
            vectors,
            passes=largest_divisor(one.count // vectors, run // vectors),
            # Three whole rows of channels-last data overflow L1, but three rows of one tile fit.
            walk_down=problem.layout == "channels_last",
            unroll_columns=unrolls,
            unroll_rows=height.kernel * row.kernel <= target.depthwise.unrolled_taps
            and vectors == 1
            and "ow" not in problem.dynamic,
        )
        return tile._with_ring(problem, target)._with_tasks(problem, target)

    @classmethod
    def source(cls, problem: DataPass, target: Target) -> Self:
        pixels, blocks = target.source_blocking().depthwise
        pixels = min(max(pixels // problem.phases, 1), problem.forward.window[-1].out)
        blocks = min(blocks, (target.registers - 1) // (pixels * problem.phases))
        unrolls = problem.window[-1].kernel <= MAX_UNROLLED_KERNEL
        passes = target.block // target.lanes
        return cls(pixels, blocks, passes, unroll_columns=unrolls)._with_tasks(problem, target)

    def _with_ring(self, problem: DataPass, target: Target) -> Self:
        """Take a ring for its dot products, if it lies in half of L1.

        Alone it gains nothing: its stores and loads cost what the widenings that it saves do.
        """
        depth, height, row = problem.window
        if not isinstance(problem, Conv) or _gathers(problem) or not self.unroll_columns:
            return self
        ringed, tile = replace(self, ring=True), self.tile(problem, target)
        words = tile.channels * ceil_div(row.reach(self.pixels), row.stride)
        ring_bytes = FLOAT_BYTES * words * height.extent * depth.extent
        passes = min(self.passes, target.l1_bytes // 2 // ring_bytes)
        if row.kernel == 1 or not passes or ringed.factors(problem, target).pack == 1:
            return self
        return replace(ringed, passes=largest_divisor(tile.count, passes))

    def _with_tasks(self, problem: DataPass, target: Target) -> Self:
        conv, tile = problem.forward, self.tile(problem, target)
        depth, height, row = conv.window
        # A copy pays where vectors would be gathered, or every tap tested against the padding.
        is_tested = row.padded and not self.unroll_columns
        copy = (_gathers(conv) or is_tested) and is_compact(conv.window)

        across = ceil_div(row.out, self.pixels)
        columns = even_part(across, MAX_COLUMNS)
        groups = ceil_div(tile.count, self.passes)
        elements = columns * self.pixels * problem.phases * tile.channels * self.passes
        steps = elements * windows.taps(conv.window) // tile.lanes
        parts = ceil_div(TASKS, groups * depth.out * ceil_div(across, columns))
        rows = max(ceil_div(height.out, parts), ceil_div(TASK_STEPS, steps))
        if self.ring:
            rows = height.out  # Each task fills the ring anew.
        elif copy:
            row_bytes = FLOAT_BYTES * elements * row.stride * height.stride * depth.extent
            rows = min(rows, max(target.l2_bytes // 2 // row_bytes, height.extent))
        rows = even_part(height.out, rows)
        span = even_part(groups, ceil_div(TASK_STEPS, steps * rows))
        return replace(self, rows=rows, columns=columns, span=span, copy_input=copy)


def factors_of(problem: DataPass) -> Factors:
    """Neighbouring channels share no sum, so without a copy there is no dot product, and an FMA is
    the fastest multiplication. It is exact on bytes while their sum fits the 24 bits of float32."""
    is_long = problem.terms * types.largest_product(problem.factors[1]) > EXACT_SUM
    return FACTORS["int32" if problem.dtype in types.BYTES and is_long else "float32"]


def _gathers(conv: Conv) -> bool:
    return conv.layout == "plain" or conv.group_outputs > 1 or conv.group_inputs > 1


def usable_registers(conv: ConvGeometry, target: Target) -> int:
    """Return the registers for a tile's sums and operands."""
    short, long = target.depthwise.registers
    is_short = conv.window[-1].kernel <= USUAL_KERNEL and not isinstance(conv, ConvBackwardData)
    return (short if is_short else long) - MASK_REGISTERS * ("ow" in conv.dynamic)


def operands(problem: DataPass, axis: int, outputs: int) -> tuple[int, int]:
    """Return the registers that weights and shared elements take, in a tile unrolled along an axis.

    That is, going tap by tap through all the outputs, and going output by output.
    """
    window = problem.forward.window[axis]
    overlap = max(window.extent - window.stride, 0)
    return 1 + outputs * min(window.stride, overlap), problem.window[axis].kernel + overlap + 1


def is_compact(window: Window) -> bool:
    """Whether the windows read enough of the padded image for a copy of it to be of use."""
    covered = math.prod(axis.reach(axis.out + 1) for axis in window)
    return covered <= MAX_SPARSENESS * windows.taps(window) * math.prod(windows.out_shape(window))


def check_unrolled(conv: ConvGeometry, columns: bool, rows: bool) -> None:
    _, height, width = windows.kernel_shape(conv.window)
    if columns:
        check_at_most("with unroll_columns, the kernel's width", width, MAX_UNROLLED_KERNEL)
    if rows:
        check_at_most("with unroll_rows, the kernel's height", height, MAX_UNROLLED_KERNEL)


def unsupported_reason(conv: ConvGeometry) -> str | None:
    if not conv.groups == conv.in_channels > 1:
        return "with a depthwise schedule needs as many groups as input channels, and several"
    if isinstance(conv, DataPass) and conv.phases > MAX_PHASES:
        return f"with a depthwise schedule needs a stride along w of at most {MAX_PHASES}"
    return None
