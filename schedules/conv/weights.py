"""The knobs of the gradient for a convolution's weights."""

import math
from dataclasses import dataclass, replace
from typing import Self

from hlprims.problems import window as windows
from hlprims.problems.conv import ConvBackwardWeights
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div, round_up
from hlprims.problems.window import Axis
from hlprims.schedules import cost, microkernel
from hlprims.schedules.knobs import (
    CACHE_LINE,
    FLOAT_BYTES,
    TASKS,
    Knobs,
    check_at_most,
    deferred,
    even_part,
)
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

MAX_SPLITS = 256
"""Each split holds a copy of the weights."""
MAX_CHUNK = 1 << 16
"""The pixels in a chunk, which is one float32 sum."""
MAX_COPY = 1 << 24
"""The numbers in a chunk's copy of the input."""
CHUNK_PIXELS = 224
"""Enough steps to hide the adding of a tile to the running sums."""
L1_SHARE = 7 / 8
"""The running sums that stream by take one of L1's ways."""
PENDING_STORES = 16
"""The stores that can wait for their cache lines while the next tile's loads go on."""
REUSE = 64
"""The multiply-adds per number that hide its fetch from beyond L2."""
COPY_REUSE = 4 * REUSE
"""Likewise for its copy, which runs beside no arithmetic."""
REUSING_TAPS = 8
"""The most taps that count as uses of a number, so that a large kernel's spans stay long."""
SHORTEST_HALVED = 1.5
"""A span is halved only if it is this many times what its reuse needs, to keep 3/4 of that."""
REPAYING_USES = 128
"""The multiply-adds per number that repay a copy which only suits the caches."""
FAR_BROADCASTS = 512
"""With so many channels, pixels lie 2 KiB apart, a stride that L1's prefetcher does not follow."""
FEW_INPUTS = 8
"""Fewer input channels than this leave a tile too few broadcasts to hide an FMA's latency."""
SCATTERED_STORES = 1.2
"""The cost of a tile whose vectors are of output channels, and are stored a number at a time."""
TRANSPOSE = 2
"""The time to turn a number of plain data into a lane. Broadcasts are read where they lie."""
ENOUGH_TASKS = TASKS // 2
"""A further task here costs reuse, or a copy of the weights, so the rules aim for fewer."""
SOURCE_WIDTH = 3
"""The kernel's width for which a target gives oneDNN's step of input channels."""
SPLIT_PIXELS = 512
"""The pixels that repay a split's clearing, storing and merging of its copy of the weights."""


@dataclass(frozen=True)
class WeightTiles(Knobs):
    """A register tile of weights, the task that holds such tiles, and the cuts in their sum."""

    vectors: int
    """Vectors of input channels in a tile."""
    channels: int
    """Output channels in a tile."""
    inputs: int = 64
    """Input channels in a task, which are rounded up to whole tiles."""
    outputs: int = 64
    """Likewise, output channels."""
    columns: int = 64
    """Outputs along ow in a chunk of the sum."""
    rows: int = 4
    images: int = 1
    shares: int = 1
    """Splits of the reduction over an image. Each is a task with its own copy of the weights."""
    lots: int = 1
    """Likewise, the most splits over the batch."""

    @property
    def direction(self) -> int:
        """The step that puts a pair (input, output) in the order (vectors, broadcast)."""
        return 1

    @property
    def wide(self) -> str:
        """The axis that is loaded as vectors."""
        return "i" if self.direction > 0 else "o"

    def tile(self, target: Target) -> tuple[int, ...]:
        """The input and the output channels in a tile."""
        return (self.vectors * target.lanes, self.channels)[:: self.direction]

    def steps(self, target: Target) -> list[int]:
        """The least spans that are both whole tiles and whole vectors."""
        return [math.lcm(side, target.lanes) for side in self.tile(target)]

    def spans(self, conv: ConvBackwardWeights, target: Target) -> tuple[int, ...]:
        """The input and the output channels in a task."""
        asked = (min(self.inputs, conv.group_inputs), min(self.outputs, conv.group_outputs))
        return tuple(map(round_up, asked, self.tile(target)))

    def tasks(self, conv: ConvBackwardWeights) -> int:
        across = ceil_div(conv.group_inputs, self.inputs)
        return conv.groups * across * ceil_div(conv.group_outputs, self.outputs)

    def register_tile(self, conv: ConvBackwardWeights) -> Tile:
        return Tile(self.channels, self.vectors)

    def cuts(self, height: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return a chunk's box and the most splits along each axis, for outputs of this height."""
        across, down = (1, self.shares) if height > self.rows else (self.shares, 1)
        return (self.columns, self.rows, 1, self.images), (across, down, 1, self.lots)

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        self.register_tile(problem).check(target, "channels")
        check_at_most("shares x lots", self.shares * self.lots, MAX_SPLITS)
        check_at_most("columns x rows x images", self.columns * self.rows * self.images, MAX_CHUNK)

    @classmethod
    def fitting(cls, target: Target) -> list[Self]:
        tiles = microkernel.fitting(target.conv_weights.tiles, target)
        return [cls(tile.vectors, tile.broadcasts) for tile in tiles]

    def pixel_cost(self, conv: ConvBackwardWeights, target: Target) -> float:
        """Estimate the time for one pixel and tap."""
        tiles = map(ceil_div, (conv.group_inputs, conv.group_outputs), self.tile(target))
        scatter = SCATTERED_STORES if self.direction < 0 else 1
        step = cost.step(self.register_tile(conv), target, target.l2_fetch)
        return step * math.prod(tiles) * scatter

    def with_chunks(self, height: int, width: int, pixels: int) -> Self:
        columns = even_part(width, pixels)
        rows, images = even_part(height, pixels // columns), max(pixels // (width * height), 1)
        return replace(self, columns=columns, rows=rows, images=images)

    def with_splits(self, conv: ConvBackwardWeights, height: int, width: int, pixels: int) -> Self:
        """Where channels make too few tasks, split the sum, with at least `pixels` in a split."""
        tasks = self.tasks(conv)
        wanted = ceil_div(ENOUGH_TASKS, tasks) if tasks < ENOUGH_TASKS // 2 else 1
        chunks = (
            ceil_div(height, self.rows) if height > self.rows else ceil_div(width, self.columns)
        )
        shares = min(wanted, chunks, ceil_div(width * height, pixels))
        return replace(
            self, shares=shares, lots=min(wanted // shares, ceil_div(conv.batch, self.images))
        )


@dataclass(frozen=True)
class ConvWeightsSchedule(WeightTiles):
    """The direct gradient's tiles, chunks and copies."""

    definition = deferred("conv.nests.weights:DEFINITION")

    swap: bool = False
    """Whether the vectors are of output channels, and input channels are broadcast."""
    whole_rows: bool = False
    """Whether a tile spans the kernel's width. If not, it leaves out columns of padding."""
    copy_input: bool = True
    """Whether a task first copies its chunk of `x`, padded and with channels innermost."""
    copy_errors: bool = True
    """Likewise for the output gradient `dy`."""
    taps: int = 1
    """Columns of the kernel in a tile that does not span them all."""
    along_taps: bool = False
    """Whether the vectors lie along the kernel's width, and a tile has one input channel."""
    stores_tiles: bool = False
    """Whether, in a call whose pixels make one chunk, a tile goes straight to the result. It is
    then stored behind the next one's arithmetic."""

    @property
    def direction(self) -> int:
        return -1 if self.swap and not self.along_taps else 1

    @property
    def wide(self) -> str:
        return "kx" if self.along_taps else super().wide

    def tile(self, target: Target) -> tuple[int, ...]:
        return (1, self.channels) if self.along_taps else super().tile(target)

    def columns_in_tile(self, conv: ConvBackwardWeights) -> int:
        if self.along_taps:
            return 1
        return conv.window[-1].kernel if self.whole_rows else min(self.taps, conv.window[-1].kernel)

    def register_tile(self, conv: ConvBackwardWeights) -> Tile:
        return Tile(self.channels * self.columns_in_tile(conv), self.vectors)

    def pixel_cost(self, conv: ConvBackwardWeights, target: Target) -> float:
        width = conv.window[-1].kernel
        columns = self.vectors * target.lanes if self.along_taps else self.columns_in_tile(conv)
        time = super().pixel_cost(conv, target) * ceil_div(width, columns) / width
        if conv.layout == "plain" and not self.along_taps:
            wide = conv.group_outputs if self.swap else conv.group_inputs
            time += TRANSPOSE * wide / windows.taps(conv.window)
        return time

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        super().check(problem, target)
        if self.stores_tiles and not self._may_store_tiles(problem):
            raise ValueError(
                "stores_tiles needs a kernel of one tap, one group, vectors of input channels, "
                "and shares and lots of 1"
            )

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        tiles = cls.fitting(target)
        tiles += [replace(tile, swap=True) for tile in tiles]
        # A tile of one vector loads a number for each product, which costs more than idle lanes.
        sides = (problem.group_inputs, problem.group_outputs)
        tiles = [tile for tile in tiles if tile.vectors > 1 or sides[tile.swap] <= target.lanes]
        if (few := problem.group_inputs) < FEW_INPUTS:
            # With so few input channels, the other broadcasts are neighbouring taps.
            tiles += [
                replace(tile, channels=channels, taps=tile.channels // channels)
                for tile in tiles
                for channels in {1, few}
                if tile.swap and 1 < tile.channels / channels <= problem.window[-1].kernel
                if tile.channels % channels == 0
            ]
        if problem.window[-1].dilation == 1 and (problem.layout == "plain" or few == 1):
            tiles += [replace(tile, along_taps=True) for tile in cls.fitting(target)]
        best = min(tiles, key=lambda t: t.pixel_cost(problem, target))._with_tasks(problem, target)
        if FLOAT_BYTES * problem.in_channels * problem.out_channels <= target.l2_bytes // 2:
            return best
        # With few pixels to sum, storing a large result takes as long as the arithmetic.
        small = (
            tile for tile in cls.fitting(target) if tile.vectors * tile.channels <= PENDING_STORES
        )
        tile = min(small, key=lambda t: t.pixel_cost(problem, target))
        knobs = replace(tile, stores_tiles=True)._with_tasks(problem, target)
        pixels = problem.batch * math.prod(windows.out_shape(problem.window))
        is_single = pixels <= knobs._chunk_pixels(problem, target)
        return knobs if is_single and knobs._may_store_tiles(problem) else best

    @classmethod
    def source(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        """One vector of output channels, by the kernel's width, by a step of input channels.

        A task is one block of input channels by one of output channels, over all the pixels.
        """
        source = target.source_blocking()
        sums, width = SOURCE_WIDTH * source.conv_weights_inputs, problem.window[-1].kernel
        whole_rows = width <= sums
        step = 1 << (sums // (width if whole_rows else 1)).bit_length() - 1
        step = min(step, target.block, problem.group_inputs)
        knobs = cls(1, step, swap=True, whole_rows=whole_rows)._with_tasks(problem, target)
        block = target.block
        return replace(knobs, inputs=block, outputs=block, shares=1, lots=1)

    def _may_store_tiles(self, conv: ConvBackwardWeights) -> bool:
        counts = (windows.taps(conv.window), conv.groups, self.shares, self.lots)
        return self.wide == "i" and max(counts) == 1

    def _chunk_pixels(self, conv: ConvBackwardWeights, target: Target) -> int:
        """L1 holds a tile's vectors for each, and the two lines that its broadcasts may lie in."""
        if self.along_taps or conv.layout == "plain":
            return CHUNK_PIXELS  # A chunk is read a channel at a time, and short runs are slow.
        pixel_bytes = FLOAT_BYTES * self.vectors * target.lanes + 2 * CACHE_LINE
        return min(int(L1_SHARE * target.l1_bytes) // pixel_bytes, CHUNK_PIXELS)

    def _with_tasks(self, conv: ConvBackwardWeights, target: Target) -> Self:
        _, height, width = windows.out_shape(conv.window)
        knobs = self.with_chunks(height, width, self._chunk_pixels(conv, target))._with_spans(
            conv, target
        )
        # A few outputs may have a vast window, whose copy would outgrow the input itself.
        reach = math.prod(map(Axis.reach, conv.window, (1, knobs.rows, knobs.columns)))
        if (images := MAX_COPY // (reach * knobs.spans(conv, target)[0])) < knobs.images:
            knobs = replace(knobs, images=images or 1, copy_input=knobs.copy_input and images > 0)
        return knobs.with_splits(conv, height, width, SPLIT_PIXELS)

    def _with_spans(self, conv: ConvBackwardWeights, target: Target) -> Self:
        """Halve a task's channels until its sums fit L2, and further if tasks are too few."""
        taps, counts = windows.taps(conv.window), (conv.group_inputs, conv.group_outputs)
        wide, narrow = counts[:: self.direction]
        # Where pixels lie further apart than a tile reads, they fill L1 unevenly, and with lines
        # that are half used. Then a copy pays, if each number in it is used often enough.
        is_sparse = wide * conv.groups * conv.window[-1].stride > self.vectors * target.lanes
        pays = is_sparse and narrow * taps >= REPAYING_USES
        copy_wide = pays or wide % target.lanes > 0 or conv.layout != "channels_last"
        pays = narrow >= FAR_BROADCASTS and wide * taps >= REPAYING_USES and conv.layout != "plain"
        copy_narrow = pays or self.stores_tiles or conv.layout in CHANNEL_BLOCKS
        copies = (copy_wide, copy_narrow)[:: self.direction]
        copies = (True, conv.layout != "plain" and copy_narrow) if self.along_taps else copies
        knobs = replace(
            self, copy_input=copies[0] or self.columns_in_tile(conv) > 1, copy_errors=copies[1]
        )

        # Each side's numbers are used once for each tap and channel of the other side.
        uses = [COPY_REUSE if copy else REUSE for copy in copies[::-1]]
        if conv.layout == "channels_last" and not self.stores_tiles:
            uses[self.swap] = min(uses[self.swap], REPAYING_USES)  # That copy moves whole rows.
        least = [ceil_div(count, min(taps, REUSING_TAPS)) for count in uses]
        steps = list(self.tile(target)) if self.along_taps else self.steps(target)
        spans = list(map(round_up, counts, steps))
        # A batch comes from memory, so it is better split than read by several tasks.
        lots = ceil_div(conv.batch, self.images)
        while True:
            knobs = replace(knobs, inputs=spans[0], outputs=spans[1])
            large = FLOAT_BYTES * taps * math.prod(map(min, spans, counts)) > target.l2_bytes // 2
            # Output channels are halved first, which keeps the rows of dw long.
            sides = [s for s in (1, 0) if spans[s] >= 2 * steps[s]]
            sides = [s for s in sides if spans[s] > SHORTEST_HALVED * least[s]]
            if not sides or not (large or knobs.tasks(conv) * lots < ENOUGH_TASKS):
                return knobs
            spans[sides[0]] = round_up(spans[sides[0]] // 2, steps[sides[0]])
