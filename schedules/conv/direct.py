"""The knobs of direct convolution."""

import math
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems import types
from hlprims.problems import window as windows
from hlprims.problems.conv import Conv, ConvBackwardData, DataPass
from hlprims.problems.tensor import CHANNEL_BLOCKS, Digit, Tensor, ceil_div, round_up
from hlprims.problems.types import Factors
from hlprims.schedules import cost, microkernel
from hlprims.schedules.knobs import (
    CACHE_LINE,
    MAX_UNROLL,
    PAGE,
    TASKS,
    Knobs,
    Packings,
    check_at_most,
    deferred,
    even_part,
    largest_divisor,
)
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.reorder.knobs import packing
from hlprims.schedules.targets import Target

MAX_SKIPPING_KERNEL = 7
"""Skipping padding columns unrolls the kernel's width, once for each kind of tile."""
MAX_SKIPPING_TILES = 80
"""It also takes whole rows, which a task must be able to hold."""
MAX_PACKED_SUMS = 15
"""The horizontal add that ends a pack can name only 16 registers, so LLVM spills any more."""
COPY_USES = 128
"""The multiply-adds for each number of a copy that make it a small part of a task."""
ROUNDING_USES = 256
"""Likewise if the copy is scaled and rounded."""
L1_WAYS = 8
"""The fewest that are usual. The weights that stream by take one."""
SHALLOW = 8
"""Fewer input channels, as in a first layer, are too few for a loop or for a pack."""
IDLE_LANES = 0.1
"""The share of lanes that may go unused before packs are worth their horizontal adds."""
SLIGHT_WAIT = 1 / 16
"""A wait for the weights that is a smaller share of the arithmetic is not worth hiding."""
STREAMS = 32
"""The pages in which the CPU's own prefetcher follows a stream at one time."""
WIDE_BAND = 4
"""A band that cannot stay in L2 uses each weight so many times as often as each input."""

# What follows a tile's last step, in steps.
BUFFERED = 4
"""To go through a buffer in memory."""
HALVING = 4
"""To halve the lanes of a pack: a shuffle, an addition and half a store."""
COPY_SHARE = 0.02
"""What a copy of the input adds to the arithmetic."""


@dataclass(frozen=True)
class ConvSchedule(Knobs):
    """A register tile, and the task that loops over such tiles.

    For narrow types, the knobs that count input channels count a dot product's packs of them.
    """

    definition = deferred("conv.nests.direct:DEFINITION")

    pixels: int
    """Outputs along ow in a tile."""
    vectors: int
    """Vectors of output channels in a tile."""
    passes: int = 1
    """Interleaved tiles that are computed in turn, as SSE4.1 does the halves of a block."""
    depth: int = 16
    """Input channels per visit to a tap."""
    unroll: int = 2
    """Input channels per iteration of the inner loop."""
    rows: int = 1
    """Rows of output in a task. With more threads it has fewer, as it has of the next two."""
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
    pack: int = 1
    """Input channels that lie side by side in a vector, which then has fewer output channels."""
    prefetch: bool = False
    """Whether the tiles of a band fetch the weights of the next channels, each its share."""
    prefetch_map: bool = False
    """Whether in a 1x1 layer they instead fetch the next band, of the input or a wider residual."""

    def tile(self, factors: Factors) -> Tile:
        return Tile(self.pixels, self.vectors, factors.pack)

    def channels(self, target: Target) -> int:
        return self.vectors * self.passes * self.lanes(target)

    def lanes(self, target: Target) -> int:
        """The output channels in a vector."""
        return target.lanes // self.pack

    def stores_tiles(self, conv: Conv, target: Target) -> bool:
        """Whether a tile can go from its registers straight to the output, as whole vectors."""
        layout = conv.outputs[0].layout
        if conv.groups > 1 or layout == "plain":
            return False
        if layout == "channels_last":
            return conv.out_channels % self.lanes(target) == 0
        return self.channels(target) % _out_block(conv) == 0

    def channel_step(self, conv: Conv, target: Target) -> int:
        """The output channels that are finished together: whole blocks, and whole groups."""
        unit = conv.group_outputs if conv.groups > 1 else self.channels(target)
        return math.lcm(unit, _out_block(conv))

    def least_span(self, conv: Conv, target: Target) -> int:
        """The tiles of channels that make up for a task's own copy of its input."""
        if not self.copy_input or conv.groups > 1:
            return 1
        uses = ROUNDING_USES if conv.rounded_to else COPY_USES
        return ceil_div(uses, self.channel_step(conv, target) * windows.taps(conv.window))

    def weight_layout(self, problem: DataPass, target: Target) -> tuple[Digit, ...]:
        """Lay (G, O, I, kd, kh, kw) out in the order in which the loops read it."""
        conv, factors = problem.forward, microkernel.factors_of(problem, target)
        tile, pack, packs = self.channels(target), self.pack * factors.pack, _steps(conv, factors)
        more = types.has_offsets(problem.factors[0], factors) + bool(problem.rounded_to)
        depth = factors.pack * (self.depth if self.depth < packs else packs + more)
        step = tile if conv.groups > 1 else self.channel_step(conv, target)
        tiles = round_up(conv.group_outputs, step) // tile
        outer = (Digit(0), Digit(1, step=tile, size=tiles), Digit(2, step=depth))
        steps = (Digit(3), Digit(4), Digit(5), Digit(2, pack, depth // pack))
        return (*outer, *steps, Digit(1, size=tile), *[Digit(2, size=pack)] * (pack > 1))

    def packings(self, problem: DataPass, target: Target) -> Packings:
        factors = microkernel.factors_of(problem, target)
        return packed_filters(problem, self.weight_layout(problem, target), target, factors)

    def check(self, problem: DataPass, target: Target) -> None:
        factors = microkernel.factors_of(problem, target)
        self.tile(factors).check(target, "pixels")
        if self.pack > 1 and factors.pack > 1:
            raise ValueError(f"pack must be 1 for {factors.dtype}, whose dot product is a pack")
        if problem.rounded_to and (self.skip_columns or not self.copy_input):
            raise ValueError("rounded data needs copy_input, and skip_columns=False")
        check_at_most("passes", self.passes, 2)
        check_at_most("unroll", self.unroll, MAX_UNROLL)
        inputs = problem.forward.group_inputs
        if math.gcd(target.lanes, inputs, min(self.depth, inputs)) % self.pack:
            raise ValueError(
                f"pack={self.pack} must divide the lanes, the input channels and depth"
            )
        if self.pack > 1 and problem.outputs[0].layout in CHANNEL_BLOCKS:
            raise ValueError("pack must be 1 for blocked data, whose spare lanes are stored")
        if self.skip_columns:
            width = problem.window[-1].kernel
            check_at_most("with skip_columns, the kernel's width", width, MAX_SKIPPING_KERNEL)
            check_at_most("with skip_columns, the phases", problem.phases, MAX_SKIPPING_KERNEL)

    def estimate(self, problem: DataPass, target: Target) -> float:
        conv, factors = problem.forward, microkernel.factors_of(problem, target)
        rows = conv.batch * conv.groups * problem.phases * conv.window[0].out * _height(conv)
        steps = _steps(conv, factors) * windows.taps(conv.window)
        return rows * steps * self.passes * self._cost(conv, factors, target)

    @classmethod
    def default(cls, problem: DataPass, target: Target) -> Self:
        conv, factors = problem.forward, microkernel.factors_of(problem, target)
        tiles = microkernel.fitting(target.conv.tiles, target, factors.pack, problem.has_long_sums)
        candidates = [
            cls(tile.broadcasts, tile.vectors, pack=pack)._with_reduction(problem, factors, target)
            for pack in (_packs(conv, target) if problem.phases == factors.pack == 1 else [1])
            for tile in tiles
            if pack == 1 or tile.broadcasts * tile.vectors <= MAX_PACKED_SUMS
            if tile.broadcasts <= min(_width(conv), _unaliased_pixels(conv, factors))
            if tile.vectors
            <= ceil_div(max(conv.group_outputs, _out_block(conv)) * pack, target.lanes)
        ]
        best = min(candidates, key=lambda knobs: knobs._cost(conv, factors, target))
        return best._with_tasks(problem, factors, target)

    @classmethod
    def source(cls, problem: DataPass, target: Target) -> Self:
        conv, factors = problem.forward, microkernel.factors_of(problem, target)
        block, count = target.block, ceil_div(conv.group_outputs, target.block)
        blocks, pixels = max((b, p) for p, b in target.source_blocking().conv if count % b == 0)
        tile = cls(min(pixels, _width(conv)), blocks, passes=block // target.lanes)
        tile = tile._with_reduction(problem, factors, target)
        tile = tile._with_tasks(problem, factors, target)
        depth = min(block // factors.pack, _steps(conv, factors))
        return replace(tile, depth=depth, prefetch=False, prefetch_map=False)

    def _with_reduction(self, problem: DataPass, factors: Factors, target: Target) -> Self:
        conv, may_skip = problem.forward, _may_skip(problem)
        row, inputs = conv.window[-1], _steps(conv, factors)
        block = CHANNEL_BLOCKS.get(conv.layout, 0) // factors.pack
        # A first layer unrolls its channels and loops over kw.
        shallow = inputs < SHALLOW
        skip = may_skip and row.padded and not shallow and self._can_skip(conv)
        copy = ((row.padded or "ow" in conv.dynamic) and not skip) or bool(
            block and conv.groups > 1 and inputs % block
        )
        copy = copy or (conv.layout == "plain" and not (shallow and factors.pack == 1))
        copy = copy or not microkernel.is_factor(conv.dtype, conv.group_inputs, factors)
        # A block holds only a few packs, too few for a loop of their own.
        copy = copy or bool(block and factors.pack > 1)
        depth = min(block, inputs) if block and not copy else inputs
        if shallow or (depth == block and not skip):
            unroll = depth  # A loop over one block would be mostly overhead.
        elif skip and not block:
            unroll = largest_divisor(depth, target.conv.unroll // 2)  # Each tap has a loop.
        else:
            unroll = largest_divisor(depth, target.conv.unroll)
        # Halide may turn the packs of unrolled steps into gathers.
        unroll = 1 if conv.has_long_sums or self.pack > 1 else unroll
        unroll = self.tile(factors).unroll(unroll, target)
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

    def _spills_in_last_tile(self, conv: Conv, target: Target) -> bool:
        """Whether unrolling would make a row's last tile spill, and with it all the others.

        Where tasks cut a row, that tile leaves out its missing pixels by a branch in each step.
        LLVM sinks the other pixels' products below the branches, and holds all their operands.
        """
        is_cut = _height(conv) == 1 or self.columns * self.pixels < _width(conv)
        is_known = self.skip_columns or "ow" in conv.dynamic or not self.stores_tiles(conv, target)
        is_mostly_there = 2 * (_width(conv) % self.pixels) >= self.pixels
        return is_cut and not is_known and is_mostly_there and self.unroll < self.depth

    def _cost(self, conv: Conv, factors: Factors, target: Target) -> float:
        """Estimate the time for a row of output, for each tap and input channel."""
        steps = _steps(conv, factors) * windows.taps(conv.window)
        weight_bytes = 4 * self.channels(target) * steps
        fetch = target.l2_fetch if 2 * weight_bytes < target.l2_bytes else target.l3_fetch
        fetch *= weight_bytes > target.l1_bytes // 4

        def step(pixels: int) -> float:
            return cost.step(Tile(pixels, self.vectors), target, fetch)

        row = conv.window[-1]
        time = cost.sweep(self.tile(factors), row.out, target, fetch)
        if "ow" in conv.dynamic:
            # The last tile may have any length, and its guards make it cost as much as a whole one.
            time = (row.out / self.pixels + 1) * step(self.pixels)
        if self.skip_columns:
            for end in (self.pixels, row.out % self.pixels or self.pixels):
                time -= (step(end) - step(end - 1)) * row.before / row.kernel
        buffered = not self.stores_tiles(conv, target)
        ends = 1 + BUFFERED * buffered + HALVING * math.log2(self.pack)
        overhead = ends * self.pack / steps
        time *= 1 + overhead + COPY_SHARE * self.copy_input
        return time / self.pack * ceil_div(conv.group_outputs, self.channels(target))

    def _with_tasks(self, problem: DataPass, factors: Factors, target: Target) -> Self:
        """Size a task's band of pixels so that what it reuses stays in cache."""
        conv, phases = problem.forward, problem.phases
        depth, height, row = conv.window
        step = self.channel_step(conv, target)
        steps = ceil_div(conv.out_channels, step)
        tile_rows, tile_columns = _height(conv), ceil_div(_width(conv), self.pixels)
        filter_bytes = 4 * _steps(conv, factors) * windows.taps(conv.window)
        fresh = [min(axis.stride, axis.kernel) for axis in (height, row)]
        pixel_bytes = 4 * _steps(conv, factors) * depth.kernel * math.prod(fresh)
        if phases > 1 or not self.stores_tiles(conv, target):
            pixel_bytes += 4 * step * phases
        pixel_bytes //= row_period(problem)

        # If all the weights stay in L2, a small band can meet them all while it is in cache.
        # Rounding waits for memory unless it comes in short runs, between the products.
        is_short = not self.copy_input or (conv.rounded_to and windows.taps(conv.window) == 1)
        band_bytes = target.l1_bytes // 2 if is_short else target.l2_bytes // 4
        uses = math.prod(axis.out for axis in conv.window)
        is_resident = (
            filter_bytes * conv.out_channels <= target.l2_bytes // 2
            and conv.groups == 1
            and band_bytes >= 2 * self.pixels * pixel_bytes
            and target.memory_fetch < SLIGHT_WAIT * uses
        )
        pixels = (band_bytes if is_resident else target.l2_bytes // 2) // pixel_bytes
        if not is_resident and not self.copy_input:
            # Either the weights or the input must come from beyond L2. A weight is then used once
            # per pixel of the band, and an input once per tap and channel of the tile.
            reuse = self.channels(target) * windows.taps(conv.window) // math.prod(fresh)
            pixels = pixels if pixels > reuse else WIDE_BAND * reuse
        if is_resident and phases > 1 and conv.outputs[0].layout == "channels_last":
            # Each tile of channels stores a little to every pixel, and memory is then the limit.
            pixels = min(pixels, STREAMS * PAGE // (phases * min(4 * conv.out_channels, PAGE)))
        tiles = max(pixels // self.pixels, 1)
        columns = tile_columns if self.skip_columns else even_part(tile_columns, tiles)
        rows = even_part(tile_rows, tiles // columns)
        if problem.rounded_to and isinstance(problem, ConvBackwardData):
            rows = round_up(rows, problem.window[-2].stride)  # These read one rounded row.
        prefetch = cost.is_worth_prefetching(filter_bytes * conv.out_channels, target)
        prefetch = prefetch and not is_resident and rows * columns > 1
        widest = widest_map(problem) if is_resident else None
        is_far = bool(widest and widest.nbytes > conv.batch * target.l2_bytes // 2)
        knobs = replace(self, rows=rows, columns=columns, prefetch=prefetch, prefetch_map=is_far)
        unroll = self.tile(factors).unroll(self.unroll, target, prefetch or is_far)
        knobs = replace(knobs, unroll=1 if knobs._spills_in_last_tile(conv, target) else unroll)
        if conv.groups > 1:
            # Groups share no input, so a task gains nothing by taking many.
            bands = depth.out * ceil_div(tile_rows, rows) * ceil_div(tile_columns, columns)
            span = even_part(steps, steps // ceil_div(TASKS, bands))
            return replace(knobs, span=span)
        # The threads divide the larger of the weights and the input, and each reads the other.
        # One kernel serves every batch, so that does not count.
        pixels = math.prod(axis.size for axis in conv.window)
        is_small = conv.out_channels * windows.taps(conv.window) > pixels
        return replace(knobs, span=steps, channels_outer=is_small)


def packed_filters(
    problem: DataPass, layout: tuple[Digit, ...], target: Target, factors: Factors
) -> Packings:
    """Copy the weights into a layout of (G, O, I, *kernel), which is that of a forward pass."""
    filters = problem.filters("w")
    shape = (problem.groups, problem.group_outputs, *filters.shape[1:])
    digits = (Digit(0), *(Digit(digit.axis + 1) for digit in filters.digits))
    if isinstance(problem, ConvBackwardData):
        layout = tuple(replace(d, axis={1: 2, 2: 1}.get(d.axis, d.axis)) for d in layout)
    has_totals = types.has_offsets(problem.factors[0], factors)
    terms = 2 - problem.output_axis if has_totals or problem.rounded_to else None
    grouped = Tensor("w", shape, digits, filters.dtype)
    return {"w": packing(grouped, layout, target, factors.dtype, terms, has_totals)}


def widest_map(problem: DataPass) -> Tensor | None:
    """Of a 1x1 layer's input and residuals, return the largest that is one dense row of pixels."""
    if not problem.pointwise or _height(problem.forward) > 1:
        return None
    data, *others = problem.inputs
    maps = [data, *(t for t in others if t.name != "w" and t.shape == problem.outputs[0].shape)]
    dense = (each for each in maps if each.order[-1] == 1 and not each.has_gaps)
    return max(dense, key=lambda each: each.nbytes, default=None)


def row_period(problem: DataPass) -> int:
    """Return how far apart the rows lie that have sums. Backward, a stride may skip the others."""
    height = problem.window[-2]
    return height.stride if isinstance(problem, ConvBackwardData) and height.kernel == 1 else 1


def _steps(conv: Conv, factors: Factors) -> int:
    """Count the packs of a group's input channels. Each is as wide as one float32."""
    return ceil_div(conv.group_inputs, factors.pack)


def _unaliased_pixels(conv: Conv, factors: Factors) -> int:
    """Return how many pixels L1 can hold a line of. Those a page apart compete for one set."""
    is_blocked = conv.layout in CHANNEL_BLOCKS
    apart = 4 * _steps(conv, factors) * conv.groups * conv.window[-1].stride
    return (L1_WAYS - 1) * PAGE // (CACHE_LINE if is_blocked else math.gcd(apart, PAGE))


def _packs(conv: Conv, target: Target) -> list[int]:
    """Return 1, and the packs that leave fewer lanes idle, if the channels lie side by side."""
    inputs, outputs = conv.group_inputs, conv.group_outputs
    if conv.layout in CHANNEL_BLOCKS or _out_block(conv) > 1 or conv.has_long_sums:
        return [1]
    if inputs < SHALLOW or round_up(outputs, target.lanes) < (1 + IDLE_LANES) * outputs:
        return [1]
    # There is no more to gain once the output channels make whole vectors.
    most = min(math.gcd(target.lanes, inputs), target.lanes // math.gcd(target.lanes, outputs))
    if target.architecture.multiplies_by_lane:
        # A product reads one lane or a whole vector. Any other pack takes a pipe to broadcast.
        return [pack for pack in (1, target.lanes) if pack <= most]
    return [1 << power for power in range(most.bit_length())]


def _may_skip(problem: DataPass) -> bool:
    unrolled = max(problem.window[-1].kernel, problem.phases)
    is_known = "iw" not in problem.dynamic
    return is_known and unrolled <= MAX_SKIPPING_KERNEL and not problem.rounded_to


def _out_block(conv: Conv) -> int:
    return CHANNEL_BLOCKS.get(conv.out_layout or conv.layout, 1)


def _width(conv: Conv) -> int:
    return conv.window[-1].out


def _height(conv: Conv) -> int:
    return conv.window[-2].out
