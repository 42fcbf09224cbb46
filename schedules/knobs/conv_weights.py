"""The knobs of the gradient for a convolution's weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import ConvBackwardWeights
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div, round_up
from hlprims.schedules.knobs.base import TASKS, Knobs, check_at_most, check_registers, even_part
from hlprims.schedules.targets import Target

MAX_SHARES = 256
MAX_CHUNK = 1 << 16
CHUNK_PIXELS = 224
"""Enough steps to hide the adding of a tile to the running sums, and few enough that the cache
lines that they broadcast from stay in L1."""
REUSE = 64
"""The multiply-adds per number that hide its fetch from beyond L2. A copy, which runs beside
nothing, takes four times as many to vanish."""
SHARE_PIXELS = 512
"""The pixels that repay a share's clearing, storing and merging of its copy of the weights."""


@dataclass(frozen=True)
class ChunkedTiles(Knobs):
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
    """The tasks that an image's chunks are dealt to. Each sums into its own copy of the weights."""
    lots: int = 1
    """Likewise, the most that the batch is dealt to."""

    @property
    def direction(self) -> int:
        """The step that puts a pair (input, output) in the order (vectors, broadcast)."""
        return 1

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

    def registers(self, conv: ConvBackwardWeights) -> int:
        return self.vectors * self.channels + min(self.vectors, self.channels) + 1

    def cuts(self, conv: ConvBackwardWeights, height: int) -> dict[str, Any]:
        """Return the algorithm's arguments that cut up a sum over maps of this height."""
        across, down = (1, self.shares) if height > self.rows else (self.shares, 1)
        box = (self.columns, self.rows, 1, self.images)
        runs = (channel_run(conv.group_inputs), channel_run(conv.group_outputs))
        return {"box": box, "shares": (across, down, 1, self.lots), "runs": runs}

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        tile = f"{self.vectors} vectors by {self.channels} channels"
        check_registers(tile, self.registers(problem), target)
        check_at_most("shares x lots", self.shares * self.lots, MAX_SHARES)
        check_at_most("columns x rows x images", self.columns * self.rows * self.images, MAX_CHUNK)

    @classmethod
    def fitting(cls, conv: ConvBackwardWeights, target: Target) -> list[Self]:
        """Return the tiles that fit the registers. Without FMA, products need a few too."""
        tiles = (cls(vectors, channels) for vectors in range(1, 7) for channels in range(1, 15))
        return [t for t in tiles if t.registers(conv) + 3 * (not target.fma) <= target.registers]

    def cycles(self, conv: ConvBackwardWeights, target: Target) -> float:
        """Estimate the time for a pixel and tap, in half cycles."""
        products, loads = self.vectors * self.channels, self.vectors + self.channels
        step = max(products, loads, target.chains) + loads / 4
        step += self.channels * 2 / 3 * (not target.fma)
        tiles = map(ceil_div, (conv.group_inputs, conv.group_outputs), self.tile(target))
        # Vectors of output channels are stored a number at a time.
        return step * math.prod(tiles) * (1.2 if self.direction < 0 else 1)

    def with_chunks(self, height: int, width: int, cells: int) -> Self:
        columns = even_part(width, cells)
        rows, images = even_part(height, cells // columns), max(cells // (width * height), 1)
        return replace(self, columns=columns, rows=rows, images=images)

    def with_shares(self, conv: ConvBackwardWeights, height: int, width: int, cells: int) -> Self:
        """Where channels make too few tasks, deal out the sum, at least `cells` to a share."""
        tasks = self.tasks(conv)
        wanted = ceil_div(TASKS // 2, tasks) if tasks < TASKS // 4 else 1
        chunks = (
            ceil_div(height, self.rows) if height > self.rows else ceil_div(width, self.columns)
        )
        shares = min(wanted, chunks, ceil_div(width * height, cells))
        return replace(
            self, shares=shares, lots=min(wanted // shares, ceil_div(conv.batch, self.images))
        )


@dataclass(frozen=True)
class ConvWeightsSchedule(ChunkedTiles):
    """The direct gradient's tiles, chunks and copies."""

    swap: bool = False
    """Whether the vectors are of output channels, and input channels are broadcast."""
    whole_rows: bool = False
    """Whether a tile spans the kernel's width. If not, it leaves out columns of padding."""
    copy_input: bool = True
    """Whether a task first copies its chunk of `x`, padded and with channels innermost."""
    copy_errors: bool = True
    """Likewise for `dy`."""

    @property
    def direction(self) -> int:
        return -1 if self.swap else 1

    def registers(self, conv: ConvBackwardWeights) -> int:
        more_taps = conv.window[-1].kernel - 1 if self.whole_rows else 0
        return super().registers(conv) + self.vectors * self.channels * more_taps

    def variant(self, problem: ConvBackwardWeights) -> dict[str, Any]:
        padding = {"skip_columns": not self.whole_rows, "zeros": self.whole_rows or self.copy_input}
        return self.cuts(problem, problem.window[-2].out) | padding

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        tiles = cls.fitting(problem, target)
        tiles += [replace(tile, swap=True) for tile in tiles]
        return min(tiles, key=lambda t: t.cycles(problem, target))._with_tasks(problem, target)

    @classmethod
    def source(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        """One vector of output channels, by the kernel's width, by a step of input channels."""
        sums, width = 3 * target.source.conv_weights_inputs, problem.window[-1].kernel
        whole_rows = width <= sums
        step = 1 << (sums // (width if whole_rows else 1)).bit_length() - 1
        step = min(step, target.source.channel_block, problem.group_inputs)
        return cls(1, step, swap=True, whole_rows=whole_rows)._with_tasks(problem, target)

    def _with_tasks(self, conv: ConvBackwardWeights, target: Target) -> Self:
        _, height, width = windows.out_shape(conv.window)
        knobs = self.with_chunks(height, width, CHUNK_PIXELS)._with_spans(conv, target)
        return knobs.with_shares(conv, height, width, SHARE_PIXELS)

    def _with_spans(self, conv: ConvBackwardWeights, target: Target) -> Self:
        """Halve a task's channels until its sums fit L2, and further if tasks are too few."""
        taps, counts = windows.taps(conv.window), (conv.group_inputs, conv.group_outputs)
        wide, narrow = counts[:: self.direction]
        # Pixels that lie kilobytes apart fall on few of a cache's sets. Then a copy pays, if each
        # number in it is used often enough.
        # Wider vectors take whole lines, and give each load longer to arrive.
        apart, often = (1024 if target.lanes >= 16 else 256), 32 * target.lanes
        aliased = wide * conv.window[-1].stride >= apart and narrow * taps >= often
        copy_wide = aliased or wide % target.lanes > 0 or conv.layout != "channels_last"
        copy_narrow = conv.layout in CHANNEL_BLOCKS or (narrow >= 1024 and wide * taps >= often)
        copies = (copy_wide, copy_narrow)[:: self.direction]
        knobs = replace(self, copy_input=copies[0] or self.whole_rows, copy_errors=copies[1])

        # Each side's numbers are used once for each tap and channel of the other side.
        least = [ceil_div(REUSE * (4 if copy else 1), min(taps, 8)) for copy in copies[::-1]]
        steps = self.steps(target)
        spans = list(map(round_up, counts, steps))
        # A batch comes from memory, so it is better dealt out than read by several tasks.
        lots = ceil_div(conv.batch, self.images)
        while True:
            knobs = replace(knobs, inputs=spans[0], outputs=spans[1])
            large = 4 * taps * math.prod(map(min, spans, counts)) > target.l2_bytes // 2
            # Outputs go first, which keeps the rows of dw long.
            sides = [s for s in (1, 0) if spans[s] >= 2 * steps[s] and spans[s] > 1.5 * least[s]]
            if not sides or not (large or knobs.tasks(conv) * lots < TASKS // 2):
                return knobs
            spans[sides[0]] = round_up(spans[sides[0]] // 2, steps[sides[0]])


def channel_run(channels: int) -> int:
    """Return the channels that stay together past the end of a group, so that they load as one."""
    return math.gcd(channels, 16) if channels % 4 == 0 else 1
