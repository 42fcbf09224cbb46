"""The knobs of the gradient for a convolution's weights."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from hlprims.problems import window as windows
from hlprims.problems.conv import ConvBackwardWeights
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.schedules.knobs.base import TASKS, Knobs, check_at_most, check_registers, even_part
from hlprims.schedules.targets import Target

MAX_SHARES = 256
MAX_CHUNK = 1 << 16
CHUNK_PIXELS = 224
"""Enough steps to hide the adding of a tile to the running sums, and few enough that the cache
lines that they broadcast from stay in L1."""
REUSE = 256
"""The multiply-adds per number that make the cost of fetching it vanish."""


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
    """The most tasks that sum for the same weights. Each has its own copy of them."""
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
        return {"box": box, "shares": self.shares, "skip_columns": not self.whole_rows}

    def check(self, problem: ConvBackwardWeights, target: Target) -> None:
        tile = f"{self.vectors} vectors by {self.channels} channels"
        check_registers(tile + " by kw" * self.whole_rows, self.registers(problem), target)
        check_at_most("shares", self.shares, MAX_SHARES)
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

        taps, tile = windows.taps(conv.window), self.tile(target)
        side = max(REUSE // math.isqrt(taps), 1)
        inputs, outputs = (
            step * even_part(ceil_div(count, step), ceil_div(side, step))
            for count, step in zip((conv.group_inputs, conv.group_outputs), tile, strict=True)
        )
        tasks = ceil_div(conv.group_inputs, inputs) * ceil_div(conv.group_outputs, outputs)
        tasks *= conv.groups
        shares = ceil_div(TASKS // 2, tasks) if tasks < TASKS // 4 else 1

        def must_copy(count: int, step: int) -> bool:
            # Rows of a kilobyte or more fall on too few of the cache's sets.
            return conv.layout != "channels_last" or count % step > 0 or count * conv.groups >= 256

        return replace(
            self,
            inputs=inputs,
            outputs=outputs,
            columns=columns,
            rows=rows,
            images=images,
            shares=shares,
            copy_input=must_copy(conv.group_inputs, tile[0]) or conv.window[-1].padded,
            copy_errors=must_copy(conv.group_outputs, tile[1]),
        )
