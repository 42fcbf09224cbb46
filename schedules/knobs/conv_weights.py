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
class ConvWeightsSchedule(Knobs):
    """A register tile of weights, the task that holds such tiles, and the cuts in their sum."""

    vectors: int
    """Vectors of input channels in a tile."""
    channels: int
    """Output channels in a tile."""
    swap: bool = False
    """Whether the vectors are of output channels, and input channels are broadcast."""
    whole_rows: bool = False
    """Whether a tile spans the kernel's width. If not, it leaves out columns of padding."""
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
    copy_input: bool = True
    """Whether a task first copies its chunk of `x`, padded and with channels innermost."""
    copy_errors: bool = True
    """Likewise for `dy`."""

    @property
    def direction(self) -> int:
        """The step that puts a pair (input, output) in the order (vectors, broadcast)."""
        return -1 if self.swap else 1

    def tile(self, target: Target) -> tuple[int, ...]:
        """The input and the output channels in a tile."""
        return (self.vectors * target.lanes, self.channels)[:: self.direction]

    def spans(self, conv: ConvBackwardWeights, target: Target) -> tuple[int, ...]:
        """The input and the output channels in a task."""
        asked = (min(self.inputs, conv.group_inputs), min(self.outputs, conv.group_outputs))
        return tuple(map(round_up, asked, self.tile(target)))

    def registers(self, conv: ConvBackwardWeights) -> int:
        taps = conv.window[-1].kernel if self.whole_rows else 1
        return self.vectors * self.channels * taps + min(self.vectors, self.channels) + 1

    def variant(self, problem: ConvBackwardWeights) -> dict[str, Any]:
        box = (self.columns, self.rows, 1, self.images)
        by_rows = problem.window[-2].out > self.rows
        shares = (1, self.shares, 1, self.lots) if by_rows else (self.shares, 1, 1, self.lots)
        return {"box": box, "shares": shares, "skip_columns": not self.whole_rows, "zeros": self.whole_rows or self.copy_input}

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        tile = f"{self.vectors} vectors by {self.channels} channels"
        check_registers(tile + " by kw" * self.whole_rows, self.registers(problem), target)
        check_at_most("shares x lots", self.shares * self.lots, MAX_SHARES)
        check_at_most("columns x rows x images", self.columns * self.rows * self.images, MAX_CHUNK)

    @classmethod
    def default(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        tiles = (
            cls(vectors, channels, swap)
            for swap in (False, True)
            for vectors in range(1, 7)
            for channels in range(1, 15)
        )
        spare = 3 * (not target.fma)
        fitting = (t for t in tiles if t.registers(problem) + spare <= target.registers)
        best = min(fitting, key=lambda tile: tile._cycles(problem, target))
        return best.with_tasks(problem, target)

    @classmethod
    def source(cls, problem: ConvBackwardWeights, target: Target) -> Self:
        """One vector of output channels, by the kernel's width, by a step of input channels."""
        sums, width = 3 * target.source.conv_weights_inputs, problem.window[-1].kernel
        whole_rows = width <= sums
        step = 1 << (sums // (width if whole_rows else 1)).bit_length() - 1
        step = min(step, target.source.channel_block, problem.group_inputs)
        return cls(1, step, swap=True, whole_rows=whole_rows).with_tasks(problem, target)

    def _cycles(self, conv: ConvBackwardWeights, target: Target) -> float:
        """Estimate the time for a pixel and tap, in half cycles."""
        products, loads = self.vectors * self.channels, self.vectors + self.channels
        step = max(products, loads, target.chains) + loads / 4
        step += self.channels * 2 / 3 * (not target.fma)
        tiles = map(ceil_div, (conv.group_inputs, conv.group_outputs), self.tile(target))
        # Swapped sums are stored a number at a time.
        return step * math.prod(tiles) * (1 + 0.2 * self.swap)

    def with_tasks(self, conv: ConvBackwardWeights, target: Target) -> Self:
        _, height, width = windows.out_shape(conv.window)
        columns = even_part(width, CHUNK_PIXELS)
        rows = even_part(height, CHUNK_PIXELS // columns)
        images = max(CHUNK_PIXELS // (width * height), 1)

        chunked = replace(self, columns=columns, rows=rows, images=images)._with_spans(conv, target)
        tasks = chunked._tasks(conv)
        wanted = ceil_div(TASKS // 2, tasks) if tasks < TASKS // 4 else 1
        chunks = max(ceil_div(width, columns), ceil_div(height, rows))
        shares = min(wanted, chunks, ceil_div(width * height, SHARE_PIXELS))
        return replace(chunked, shares=shares, lots=wanted // shares)

    def _with_spans(self, conv: ConvBackwardWeights, target: Target) -> Self:
        """Halve a task's channels until its sums fit L2, and further if tasks are too few."""
        taps, counts = windows.taps(conv.window), (conv.group_inputs, conv.group_outputs)
        wide, narrow = counts[:: self.direction]
        # Pixels that lie kilobytes apart fall on few of a cache's sets. Then a copy pays, if each
        # number in it is used often enough.
        apart, often = 32 * target.lanes // conv.window[-1].stride, 32 * target.lanes
        copy_wide = wide % target.lanes > 0 or (wide >= apart and narrow * taps >= often)
        copy_wide = copy_wide or conv.layout != "channels_last"
        copy_narrow = conv.layout in CHANNEL_BLOCKS or (narrow >= 512 and wide * taps >= often)
        copies = (copy_wide, copy_narrow)[:: self.direction]
        knobs = replace(self, copy_input=copies[0] or self.whole_rows, copy_errors=copies[1])

        # Each side's numbers are used once for each tap and channel of the other side.
        least = [ceil_div(REUSE * (4 if copy else 1), math.isqrt(taps)) for copy in copies[::-1]]
        steps = [math.lcm(step, target.lanes) for step in self.tile(target)]
        spans = list(map(round_up, counts, steps))
        while True:
            knobs = replace(knobs, inputs=spans[0], outputs=spans[1])
            large = 4 * taps * math.prod(map(min, spans, counts)) > target.l2_bytes // 2
            # Outputs go first, which keeps the rows of dw long.
            sides = [s for s in (1, 0) if spans[s] >= 2 * steps[s] and spans[s] > 1.5 * least[s]]
            if not sides or not (large or knobs._tasks(conv) < TASKS // 2):
                return knobs
            spans[sides[0]] = round_up(spans[sides[0]] // 2, steps[sides[0]])

    def _tasks(self, conv: ConvBackwardWeights) -> int:
        across = ceil_div(conv.group_inputs, self.inputs)
        return conv.groups * across * ceil_div(conv.group_outputs, self.outputs)
