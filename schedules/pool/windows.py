"""The knobs of pooling one axis at a time, forward and backward."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hlprims.problems.pool import MaxPool, MaxPoolBackward, Pool
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div, round_up
from hlprims.problems.window import Axis
from hlprims.schedules.knobs import (
    FLOAT_BYTES,
    TASKS,
    Knobs,
    check_at_most,
    even_part,
    largest_divisor,
)
from hlprims.schedules.targets import Target

if TYPE_CHECKING:
    from hlprims.schedules.definition import AnyDefinition

MAX_TILE = 32
"""The vectors in a tile. No target has more registers."""
MAX_GROUP = 8
"""A group of so many taps is already one independent chain for each cycle of two adders."""
USUAL_GROUP = 4
"""The taps that hide a loop's overhead, or a long sum's conversion to float64."""
LONGEST_FORMULA = 5
"""The most taps along an axis that the rule writes out in full."""
MAX_RING = 64
"""The rows or planes in a ring. More would leave each too short a part of the cache."""
MAX_READS = 1024
"""The limit on the taps that are written out for one tile, which bounds the time to compile."""
USUAL_READS = MAX_READS // 4
"""The rule stays well below that limit, so that a default compiles in a second or two."""
UNROLLED_ROWS = 4
"""With more rows, the tap numbers that a maximum's gradient compares with do not fit registers."""
REPAYING_USES = 3
"""Keeping a row costs a store and a load, so it pays from its third use."""
STRIDED_TILE = 2
"""Through a stride, memory is the limit. Two vectors in a tile are enough to keep it busy."""
SHARING_PIXELS = 3
"""A narrower tile shares too few columns to be worth dividing the row evenly."""
RING_COLUMNS = 4
"""The fewest tiles along a ring's row, whose ends are loaded by its neighbours too."""
TASK_COLUMNS = 8
"""The fewest tiles along a row in a task, so that prefetching still works."""
RINGS_DOWN = 4
"""A task starts its ring with rows that its neighbour reduces too, so it takes so many ringfuls."""
RINGS_DEEP = 2
"""Likewise for planes, of which there are fewer to share out."""
RUN_BYTES = 256
"""The least of each channels-last pixel that a task takes, so that prefetching still works."""
TASK_VECTORS = 1024
"""The vectors to read and write that make a task worth handing out: about a microsecond."""


@dataclass(frozen=True)
class PoolSchedule(Knobs):
    """A tile of the result, and the task that loops over such tiles."""

    is_general: ClassVar[bool] = False

    pixels: int
    """Elements along a row in a tile."""
    vectors: int = 1
    """Vectors of channels in a tile."""
    group: int = 3
    """Taps along an axis that are written out. A longer window loops over such groups."""
    span: int = 1
    """Tiles of channels in a task, or blocks of blocked data."""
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
        is_narrow = isinstance(pool, MaxPool) and pool.by_rank
        lanes = target.lanes * (
            FLOAT_BYTES // pool.inputs[0].numpy_dtype.itemsize if is_narrow else 1
        )
        if self.along_rows:
            return lanes
        return min(lanes, CHANNEL_BLOCKS.get(pool.layout, pool.channels))

    def block_channels(self, pool: Pool, target: Target) -> int:
        """Return the channels that go through a task's box together."""
        tile = self.vectors * (1 if self.along_rows else self.lanes(pool, target))
        if pool.layout == "channels_last":
            return self.span * tile
        return CHANNEL_BLOCKS.get(pool.layout, tile)

    def box(self, pool: Pool, target: Target) -> tuple[int, int, int]:
        """Return the tiles along a row of the result, its rows and its planes."""
        depth, height, width = pool.outputs[0].shape[2:]
        return ceil_div(width, self.tile_width(pool, target)), height, depth

    def tile_width(self, pool: Pool, target: Target) -> int:
        return self.pixels * (self.lanes(pool, target) if self.along_rows else 1)

    def spans(self, pool: Pool, target: Target) -> int:
        return ceil_div(self._tiles(pool, target), self.span)

    def unrolls_rows(self, pool: Pool) -> bool:
        """Whether the gather of a maximum's gradient is written out down the window too."""
        planes, rows, _ = map(pool.visits, pool.window)
        fits = rows <= self.group and planes * rows <= UNROLLED_ROWS
        return isinstance(pool, MaxPoolBackward) and fits

    @classmethod
    def definition(cls, problem: Any) -> "AnyDefinition":
        from hlprims.schedules.pool.nests import windows

        return windows.DEFINITIONS[type(problem)]

    def check(self, problem: Pool, target: Target) -> None:
        check_at_most("pixels x vectors", self.pixels * self.vectors, MAX_TILE)
        check_at_most("group", self.group, MAX_GROUP)
        check_at_most("the taps written out for a tile", self._reads(problem), MAX_READS)
        check_at_most("vectors", self.vectors, self._across(problem, target))
        check_at_most("span", self.span, self._tiles(problem, target))
        if problem.layout in CHANNEL_BLOCKS and self._across(problem, target) % self.vectors:
            raise ValueError(f"vectors={self.vectors} must divide a block of {problem.layout}")
        if self.along_rows and problem.layout != "plain":
            raise ValueError(f"along_rows needs plain data, not {problem.layout}")

    @classmethod
    def default(cls, problem: Pool, target: Target) -> Self:
        row, width = problem.window[-1], problem.outputs[0].shape[-1]
        visits = list(map(problem.visits, problem.window))
        # Backward, the windows that hold an element repeat with the stride. A tile that starts
        # in step with the stride knows them when it is compiled.
        period = row.stride if problem.backward and row.stride <= min(width, MAX_GROUP) else 1
        ringed = (axis for axis in problem.window[:2] if ring_size(problem, axis))
        rings = any(ceil_div(axis.kernel, axis.stride) >= REPAYING_USES for axis in ringed)
        looped = max(visits) > LONGEST_FORMULA
        tile = cls(period, group=USUAL_GROUP if looped else max(visits), rings=rings)

        wide = replace(tile, along_rows=True)
        if problem.layout == "plain" and width >= period * wide.lanes(problem, target):
            tile = wide
        elif problem.layout == "channels_last" and row.stride > 1 and not rings:
            # Memory is the limit, so go through it in the order in which it lies.
            vectors = largest_divisor(tile._across(problem, target), STRIDED_TILE // period)
            tile = replace(tile, vectors=vectors)
        else:
            # Neighbouring windows overlap, so a tile along the row loads each column once.
            most = target.pool.pixels
            even = (p for p in range(SHARING_PIXELS, most + 1) if width % p == 0)
            pixels = max(even, default=most - 1)
            tile = replace(tile, pixels=min(round_up(pixels, period), width))
        if looped and not tile.along_rows:
            # A loop over taps needs independent chains: from channels, or else within a group.
            # A sum in float64, or a maximum with its index, takes two registers.
            chains = target.chains // tile.pixels // (len(problem.outputs) + problem.has_long_sums)
            vectors = largest_divisor(tile._across(problem, target), chains)
            # A maximum needs a group of two, since one comparison looks for NaN in two values.
            group = max(chains // vectors, 2 if isinstance(problem, MaxPool) else 1)
            # A long sum is converted to float64 once for each group.
            group = max(group, USUAL_GROUP) if problem.has_long_sums else group
            tile = replace(tile, vectors=vectors, group=min(group, MAX_GROUP))
        if tile.along_rows and row.dilation > 1 and "iw" in problem.dynamic:
            # Each tap is then a gather with clamps of its own, which takes long to compile.
            tile = replace(tile, group=1)
        while tile._reads(problem) > USUAL_READS and tile.group > 1:
            tile = replace(tile, group=tile.group - 1)
        return tile._with_tasks(problem, target)

    def _across(self, pool: Pool, target: Target) -> int:
        """Return how many whole vectors lie side by side."""
        channels = CHANNEL_BLOCKS.get(pool.layout, pool.channels)
        return channels if self.along_rows else channels // self.lanes(pool, target)

    def _tiles(self, pool: Pool, target: Target) -> int:
        if block := CHANNEL_BLOCKS.get(pool.layout):
            return ceil_div(pool.channels, block)
        return self._across(pool, target) // self.vectors

    def _reads(self, pool: Pool) -> int:
        groups = [min(pool.visits(axis), self.group) for axis in pool.window]
        return self.pixels * self.vectors * math.prod(groups)

    def _with_tasks(self, pool: Pool, target: Target) -> Self:
        """Size a task so that its rings stay in cache, and then cut it for the threads."""
        (columns, height, depth), tiles = self.box(pool, target), self._tiles(pool, target)
        lanes, interleaved = self.lanes(pool, target), pool.layout == "channels_last"
        deep, down = (ring_size(pool, axis) * self.rings for axis in pool.window[:2])
        tile_bytes = FLOAT_BYTES * self.pixels * self.vectors * lanes
        span, rows = tiles if interleaved else 1, height
        if self.rings:
            span = even_part(tiles, RUN_BYTES * self.pixels // tile_bytes) if interleaved else 1
            tile_bytes *= span * len(pool.outputs)
            fitting = target.l1_bytes // (tile_bytes * max(down, 1))
            columns = even_part(columns, max(fitting, RING_COLUMNS))
            if deep:
                fitting = target.l2_bytes // 2 // (tile_bytes * columns * deep)
                rows = even_part(height, max(fitting, RINGS_DOWN * down))
        elif pool.backward and pool.window[1].kernel > pool.window[1].stride:
            # The next row reads the same gradients, so writing this one must not evict them.
            fitting = target.l1_bytes // 2 // (tile_bytes * span)
            columns = even_part(columns, max(fitting, TASK_COLUMNS))
        task = replace(self, span=span, columns=columns, rows=rows, planes=depth)

        cuts = {"planes": RINGS_DEEP * deep, "rows": RINGS_DOWN * down, "columns": TASK_COLUMNS}
        if interleaved:
            cuts["span"] = ceil_div(RUN_BYTES, FLOAT_BYTES * self.vectors * lanes)
        else:
            task, cuts = replace(task, span=tiles), {"span": 1} | cuts
        moved = sum(math.prod(t.shape[1:]) for t in pool.inputs + pool.outputs) // lanes
        wanted = min(TASKS, ceil_div(moved, TASK_VECTORS))
        for knob, least in cuts.items():
            size, parts = getattr(task, knob), max(wanted // task._tasks(pool, target), 1)
            part: dict[str, Any] = {knob: even_part(size, max(ceil_div(size, parts), least))}
            task = replace(task, **part)
        return task

    def _tasks(self, pool: Pool, target: Target) -> int:
        bands = map(ceil_div, self.box(pool, target), (self.columns, self.rows, self.planes))
        return self.spans(pool, target) * math.prod(bands)


def ring_size(pool: Pool, axis: Axis) -> int:
    """Return how many rows or planes to keep for the next window: 0 if it shares none."""
    visits = pool.visits(axis)
    slides = axis.dilation == 1 and axis.out > 1 and visits >= ceil_div(axis.kernel, axis.stride)
    shared = axis.kernel > axis.stride and (pool.backward or visits == axis.kernel)
    if not (slides and shared) or visits > MAX_RING or isinstance(pool, MaxPoolBackward):
        return 0
    # Where a plane may have no real tap, Halide skips its rows and loses count of the ring.
    deep = pool.window[0]
    has_gaps = (deep.stride > 1 or deep.dilation > 1) and not isinstance(pool, MaxPool)
    if axis is not deep and (has_gaps or pool.may_be_empty(deep)):
        return 0
    # Halide may start a ring one row early, so it must hold more than a window.
    return 1 << visits.bit_length()
