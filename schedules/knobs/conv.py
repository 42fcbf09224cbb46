"""The knobs of direct convolution."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, MapPass
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, ceil_div, round_up
from hlprims.schedules.knobs.base import (
    TASKS,
    Knobs,
    check_at_most,
    check_registers,
    even_part,
    largest_divisor,
)
from hlprims.schedules.targets import Target

MAX_UNROLL = 16
MAX_SKIPPING_KERNEL = 7
"""Skipping padding columns unrolls the kernel's width, once for each kind of tile."""
MAX_SKIPPING_TILES = 80
"""It also takes whole rows, which a task must be able to hold."""
TASK_STEPS = 4096
"""The vector multiply-adds that make a task worth handing out: about a microsecond."""


@dataclass(frozen=True)
class ConvSchedule(Knobs):
    """A register tile, and the task that loops over such tiles."""

    pixels: int
    """Outputs along ow in a tile."""
    vectors: int
    """Vectors of output channels in a tile."""
    passes: int = 1
    """Interleaved tiles that are computed in turn, as SSE4.1 does the halves of a block."""
    depth: int = 16
    """Input channels per visit to a tap."""
    unroll: int = 2
    """Input channels per turn of the inner loop."""
    rows: int = 1
    """Rows of output in a task."""
    columns: int = 64
    """Tiles along a row in a task."""
    span: int = 1
    """Tiles of channels in a task."""
    channels_outer: bool = False
    """Whether neighbouring tasks share their weights, or else their input."""
    copy_input: bool = False
    """Whether a task first copies its input, padded and with channels innermost."""
    skip_columns: bool = False
    """Whether tiles at the ends of a row leave out their padding taps. Rows always do."""

    def channels(self, target: Target) -> int:
        return self.vectors * self.passes * target.lanes

    def registers(self) -> int:
        # The sums, the shorter side of the outer product, and one value from the longer side.
        return self.pixels * self.vectors + min(self.pixels, self.vectors) + 1

    def stores_tiles(self, conv: Conv, target: Target) -> bool:
        """Whether a tile can go from its registers straight to the output, as whole vectors."""
        layout = conv.outputs[0].layout
        if conv.groups > 1 or layout == "plain":
            return False
        if layout == "channels_last":
            return conv.out_channels % target.lanes == 0
        return self.channels(target) % _out_block(conv) == 0

    def channel_step(self, conv: Conv, target: Target) -> int:
        """The output channels that are finished together: whole blocks, and whole groups."""
        unit = conv.group_outputs if conv.groups > 1 else self.channels(target)
        return math.lcm(unit, _out_block(conv))

    def weight_layout(self, conv: Conv, target: Target) -> tuple[Digit, ...]:
        """Lay (G, O, I, kd, kh, kw) out in the order in which the loops read it."""
        tile, depth = self.channels(target), min(self.depth, conv.group_inputs)
        step = tile if conv.groups > 1 else self.channel_step(conv, target)
        tiles = round_up(conv.group_outputs, step) // tile
        outer = (Digit(0), Digit(1, step=tile, size=tiles), Digit(2, step=depth))
        return (*outer, Digit(3), Digit(4), Digit(5), Digit(2, size=depth), Digit(1, size=tile))

    def variant(self, problem: MapPass) -> dict[str, Any]:
        return {"skip_columns": self.skip_columns, "overhang": "ow" in problem.dynamic}

    def check(self, problem: MapPass, target: Target) -> None:
        check_registers(f"{self.pixels} pixels by {self.vectors} vectors", self.registers(), target)
        check_at_most("passes", self.passes, 2)
        check_at_most("unroll", self.unroll, MAX_UNROLL)
        if self.skip_columns:
            width = problem.window[-1].kernel
            check_at_most("with skip_columns, the kernel's width", width, MAX_SKIPPING_KERNEL)
            check_at_most("with skip_columns, the phases", problem.phases, MAX_SKIPPING_KERNEL)

    @classmethod
    def default(cls, problem: MapPass, target: Target) -> Self:
        conv = problem.forward
        most = ceil_div(max(conv.group_outputs, _out_block(conv)), target.lanes)
        tiles = [
            cls(pixels, vectors)._with_reduction(conv, _may_skip(problem))
            for vectors in range(1, min(most, 8) + 1)
            for pixels in range(1, min(_width(conv), 16) + 1)
        ]
        # Without FMA each product needs a register too, and LLVM keeps a few in flight.
        fitting = [t for t in tiles if t.registers() + 3 * (not target.fma) <= target.registers]
        best = min(fitting, key=lambda tile: tile._cycles(conv, target))
        return best._with_tasks(conv, problem.phases, target)

    @classmethod
    def source(cls, problem: MapPass, target: Target) -> Self:
        conv = problem.forward
        block, (pixels, blocks) = target.source.channel_block, target.source.conv
        blocks = largest_divisor(ceil_div(conv.group_outputs, block), blocks)
        if target.name == "avx512":
            pixels = (target.registers - 1) // (blocks + 1)
        tile = cls(min(pixels, _width(conv)), blocks, passes=block // target.lanes)
        tile = tile._with_reduction(conv, _may_skip(problem))
        tile = tile._with_tasks(conv, problem.phases, target)
        return replace(tile, depth=min(block, conv.group_inputs))

    def _with_reduction(self, conv: Conv, may_skip: bool) -> Self:
        row, inputs = conv.window[-1], conv.group_inputs
        block = CHANNEL_BLOCKS.get(conv.layout)
        # A first layer has too few channels to loop over, so it unrolls them and loops over kw.
        shallow = inputs < 8
        skip = may_skip and row.padded and not shallow and self._can_skip(conv)
        copy = ((row.padded or "ow" in conv.dynamic) and not skip) or bool(
            block and conv.groups > 1 and inputs % block
        )
        copy = copy or (conv.layout == "plain" and not shallow)
        depth = min(block, inputs) if block and not copy else inputs
        # A loop of two or four turns is mostly overhead, so a block with one tap is unrolled.
        whole = shallow or (depth == block and not skip)
        unroll = depth if whole else largest_divisor(depth, 2 if skip and not block else 4)
        return replace(self, depth=depth, unroll=unroll, copy_input=copy, skip_columns=skip)

    def _can_skip(self, conv: Conv) -> bool:
        """Whether only the first and last tile of a row meet padding, at places known now."""
        row = conv.window[-1]
        last = (row.out - 1) // self.pixels * self.pixels
        return (
            row.out <= MAX_SKIPPING_TILES * self.pixels
            and row.before <= self.pixels * row.stride
            and (row.out <= 3 * self.pixels or row.reach(last) - row.before <= row.size)
        )

    def _cycles(self, conv: Conv, target: Target) -> float:
        """Estimate the time for a row of output, in units of half a cycle per tap."""

        # Weights stream from L2 at 32 bytes a cycle at best, and from beyond it at 8.
        fits = (
            4 * self.channels(target) * conv.group_inputs * windows.taps(conv.window)
            < target.l2_bytes
        )
        fetch = (
            self.vectors
            * min(target.lanes, 8)
            * (0.25 if fits and not target.fma else 0.5 if fits else 1)
        )

        def tile(pixels: float) -> float:
            products, loads = pixels * self.vectors, pixels + self.vectors
            if not target.fma:
                # Instructions are the limit: three for a product, and two for a broadcast.
                return max(products + pixels * 2 / 3, target.chains - 1, fetch)
            return max(products, loads, target.chains, fetch) + loads / 8

        row = conv.window[-1]
        whole, tail = divmod(_width(conv), self.pixels)
        cycles = whole * tile(self.pixels) + (tile(tail) if tail else 0)
        if "ow" in conv.dynamic:
            # The last tile may have any length, and its guards make it cost as much as a whole one.
            cycles = (_width(conv) / self.pixels + 1) * tile(self.pixels)
        if self.skip_columns:
            for end in (self.pixels, tail or self.pixels):
                cycles -= (tile(end) - tile(end - 1)) * row.before / row.kernel
        # Going through memory costs a tile about as much as four taps.
        buffered = not self.stores_tiles(conv, target)
        overhead = (1 + 4 * buffered) / (conv.group_inputs * windows.taps(conv.window))
        cycles *= 1 + overhead + 0.02 * self.copy_input
        return cycles * ceil_div(conv.group_outputs, self.channels(target))

    def _with_tasks(self, conv: Conv, phases: int, target: Target) -> Self:
        """Size a task's band of pixels so that what it reuses stays in cache."""
        depth, height, row = conv.window
        step = self.channel_step(conv, target)
        steps = ceil_div(conv.out_channels, step)
        tile_rows, tile_columns = _height(conv), ceil_div(_width(conv), self.pixels)
        filter_bytes = 4 * conv.group_inputs * windows.taps(conv.window)
        cells = [min(axis.stride, axis.kernel) for axis in (height, row)]
        pixel_bytes = 4 * conv.group_inputs * depth.kernel * math.prod(cells)
        if phases > 1 or not self.stores_tiles(conv, target):
            pixel_bytes += 4 * step * phases

        if filter_bytes * conv.out_channels <= target.l2_bytes // 2 and conv.groups == 1:
            # All the weights stay in L2, so a small band meets them all and is then done with.
            band_bytes = target.l2_bytes // 4 if self.copy_input else target.l1_bytes // 2
        else:
            band_bytes = target.l2_bytes // 2
        pixels = band_bytes // pixel_bytes
        if band_bytes == target.l2_bytes // 2 and not self.copy_input:
            # Either the weights or the input must come from beyond L2. A weight is then used once
            # per pixel of the band, and an input once per tap and channel of the tile.
            reuse = self.channels(target) * windows.taps(conv.window) // math.prod(cells)
            pixels = pixels if pixels > reuse else 4 * reuse
        tiles = max(pixels // self.pixels, 1)
        columns = tile_columns if self.skip_columns else even_part(tile_columns, tiles)
        rows = even_part(tile_rows, tiles // columns)

        # Cut further for the threads: the channels first, unless each part would copy the input.
        bands = depth.out * ceil_div(tile_rows, rows) * ceil_div(tile_columns, columns)
        work = rows * columns * self.pixels * ceil_div(step, target.lanes) * filter_bytes // 4
        parts = ceil_div(TASKS, bands)
        if self.copy_input and conv.groups == 1:
            parts = min(parts, max(conv.out_channels * windows.taps(conv.window) // 512, 1))
        span = even_part(steps, max(steps // parts, TASK_STEPS // work))
        cuts = min(ceil_div(TASKS // 4, bands * ceil_div(steps, span)), work * span // TASK_STEPS)
        if cuts > 1 and rows > 1:
            rows = even_part(tile_rows, ceil_div(rows, cuts))
        elif cuts > 1 and not self.skip_columns:
            columns = even_part(tile_columns, ceil_div(columns, cuts))
        return replace(self, rows=rows, columns=columns, span=span)


def _may_skip(problem: MapPass) -> bool:
    unrolled = max(problem.window[-1].kernel, problem.phases)
    return "iw" not in problem.dynamic and unrolled <= MAX_SKIPPING_KERNEL


def _out_block(conv: Conv) -> int:
    return CHANNEL_BLOCKS.get(conv.out_layout or conv.layout, 1)


def _width(conv: Conv) -> int:
    return conv.window[-1].out


def _height(conv: Conv) -> int:
    return conv.window[-2].out
