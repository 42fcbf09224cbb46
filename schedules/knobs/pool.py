"""The knobs of pooling, forward and backward."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from hlprims.problems.pool import MaxPool, MaxPoolBackward, Pool, windows_per_cell
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div, round_up
from hlprims.problems.window import Axis
from hlprims.schedules.knobs.base import TASKS, Knobs, check_at_most, even_part, largest_divisor
from hlprims.schedules.targets import Target

MAX_TILE = 32
MAX_GROUP = 8
MAX_READS = 2048
"""The limit on the taps that are written out for one tile, which bounds the time to compile."""
TASK_VECTORS = 1024
"""The vectors to read and write that make a task worth handing out: about a microsecond."""


@dataclass(frozen=True)
class PoolSchedule(Knobs):
    """A tile of the result, and the task that loops over such tiles."""

    pixels: int
    """Cells along a row in a tile."""
    vectors: int = 1
    """Vectors of channels in a tile."""
    group: int = 3
    """Taps along an axis that are written out. A longer window loops over such groups."""
    span: int = 1
    """Tiles of channels in a task."""
    columns: int = 64
    """Tiles along a row in a task."""
    rows: int = 8
    """Rows in a task."""
    planes: int = 1
    """Planes in a task."""
    rings: bool = False
    """Whether rows and planes that several windows share are reduced once and kept."""
    along_rows: bool = False
    """Whether vectors lie along the rows of plain data. A tile is then `pixels` such vectors by
    `vectors` channels."""

    def lanes(self, pool: Pool, target: Target) -> int:
        if self.along_rows:
            return target.lanes
        return min(target.lanes, CHANNEL_BLOCKS.get(pool.layout, pool.channels))

    def box(self, pool: Pool, target: Target) -> tuple[int, int, int]:
        """Return the tiles along a row of the result, its rows and its planes."""
        depth, height, width = pool.outputs[0].shape[2:]
        return (
            ceil_div(width, self.pixels * (target.lanes if self.along_rows else 1)),
            height,
            depth,
        )

    def spans(self, pool: Pool, target: Target) -> int:
        return ceil_div(self._tiles(pool, target), self.span)

    def variant(self, problem: Pool) -> dict[str, Any]:
        return {"group": self.group}

    def check(self, problem: Pool, target: Target) -> None:
        check_at_most("pixels x vectors", self.pixels * self.vectors, MAX_TILE)
        check_at_most("group", self.group, MAX_GROUP)
        check_at_most("the taps written out for a tile", self._reads(problem), MAX_READS)
        check_at_most("span", self.span, self._tiles(problem, target))
        if self.along_rows and problem.layout != "plain":
            raise ValueError(f"along_rows needs plain data, not {problem.layout}")

    @classmethod
    def default(cls, problem: Pool, target: Target) -> Self:
        row, width = problem.window[-1], problem.outputs[0].shape[-1]
        phases = row.stride if problem.backward and row.stride <= 4 and width > row.stride else 1
        rings = any(ring_size(problem, axis) and axis.stride == 1 for axis in problem.window[:2])
        taps = [_taps(problem, axis) for axis in problem.window]
        group = max(taps) if max(taps) <= 5 else 4
        if problem.layout == "plain" and width >= 2 * target.lanes * phases:
            tile = cls(phases, group=group, rings=rings, along_rows=True)
        else:
            pixels = min(width, round_up(4, phases))
            tile = cls(pixels, group=group, rings=rings)
            if max(taps) > group:
                vectors = largest_divisor(tile._across(problem, target), 8 // pixels)
                tile = replace(tile, vectors=vectors)
        return tile._with_tasks(problem, target)

    @classmethod
    def source(cls, problem: Pool, target: Target) -> Self:
        """A row of accumulators for one block, which visit every tap of their windows."""
        blocking = target.source
        if isinstance(problem, MaxPool):
            pixels = blocking.max_pool[2 if problem.backward else bool(problem.indices)]
        else:
            pixels = blocking.avg_pool[problem.backward]
        pixels -= blocking.bfloat16_pool_fewer * (problem.dtype == "bfloat16")
        tile = cls(min(pixels, problem.outputs[0].shape[-1]), group=1, rows=1)
        span = 1
        if problem.layout == "channels_last":
            span = min(blocking.channel_block // target.lanes, tile._tiles(problem, target))
        return replace(tile, span=span, columns=ceil_div(problem.outputs[0].shape[-1], pixels))

    def _across(self, pool: Pool, target: Target) -> int:
        """Return how many whole vectors lie side by side."""
        channels = CHANNEL_BLOCKS.get(pool.layout, pool.channels)
        return channels if self.along_rows else channels // self.lanes(pool, target)

    def _tiles(self, pool: Pool, target: Target) -> int:
        if block := CHANNEL_BLOCKS.get(pool.layout):
            return ceil_div(pool.channels, block)
        return self._across(pool, target) // self.vectors

    def _reads(self, pool: Pool) -> int:
        groups = [min(_taps(pool, axis), self.group) for axis in pool.window]
        return self.pixels * self.vectors * math.prod(groups)

    def _with_tasks(self, pool: Pool, target: Target) -> Self:
        depth, height, width = pool.outputs[0].shape[2:]
        lanes = self.lanes(pool, target)
        tiles = self._tiles(pool, target)
        columns = ceil_div(width, self.pixels * (lanes if self.along_rows else 1))
        most = tiles if pool.layout == "channels_last" else 1
        if self.rings:
            most = min(most, max(64 // lanes // self.vectors, 1))
        span = even_part(tiles, most)
        parts = ceil_div(TASKS, ceil_div(tiles, span))
        planes = even_part(depth, max(depth // parts, 8 if self.rings else 1))
        parts = ceil_div(parts, ceil_div(depth, planes))
        rows = even_part(height, max(height // parts, 16 if self.rings else 1))
        return replace(self, span=span, columns=columns, rows=rows, planes=planes)


def ring_size(pool: Pool, axis: Axis) -> int:
    """Return how many rows or planes to keep for the next window: 0 if it shares none."""
    shared = axis.kernel > axis.stride and axis.dilation == 1 and axis.out > 1
    if not shared or isinstance(pool, MaxPoolBackward) or (pool.static and axis.kernel > axis.size):
        return 0
    return 1 << (_taps(pool, axis) - 1).bit_length()


def _taps(pool: Pool, axis: Axis) -> int:
    return min(windows_per_cell(axis), axis.out) if pool.backward else axis.kernel
