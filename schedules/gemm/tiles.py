"""The knobs of the matrix product."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from hlprims.problems import types
from hlprims.problems.checks import one_of
from hlprims.problems.gemm import Gemm, dense_axis
from hlprims.problems.problem import LONG_SUM
from hlprims.problems.tensor import Digit, ceil_div, round_up
from hlprims.schedules import cost, microkernel
from hlprims.schedules.knobs import (
    CACHE_LINE,
    MAX_UNROLL,
    PAGE,
    TASK_STEPS,
    TASKS,
    Knobs,
    Packings,
    check_at_most,
    deferred,
    even_part,
    power_of_two,
)
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.reorder.knobs import packing
from hlprims.schedules.targets import Target

ORDERS = ("JIK", "IJK", "JKI", "IKJ", "KJI", "KIJ")
MAX_PANELS_K = 64
"""Each has a whole result of its own."""
MAX_BLOCK = 1 << 20
MAX_PANELS = 1 << 10
"""Larger blocks and panel counts act like these, so that their products stay in 32 bits."""
MAX_DEPTH = 512
"""The terms that a register takes of a sum that may be long. They lose under one part in 10^5."""
SOURCE_BLOCK = 32
WIDTH = 64
"""Columns in a block. The other operand then arrives at about a byte a cycle, as memory can do."""
NARROWEST_BYTES = 16
"""Of a vector."""

# A tile's time, over that of a whole one on packed panels.
BRANCHING = 1.25
"""If it leaves out rows by branching."""
GATHERING = 2
SKIPPING = 1.03
"""If it reads a stored block in place, and takes part of a vector; or only part of a row."""

# A wide operand that few rows share is streamed, and not copied.
LONG_RUN = 4 * CACHE_LINE
"""The bytes that a tile must take of each of its rows, for the prefetcher to keep up."""
VERY_FEW_ROWS, FEW_ROWS, MOST_STREAMED_ROWS = 4, 32, 128
"""A copy pays from the last of these on, or from the second if the runs are short."""
STREAMS = 32
"""The rows that the prefetcher can follow at once."""
ITEMS_IN_PANEL = 8
"""With fewer work items, a panel along K is not worth a result of its own."""
SMALL = 8
"""An operand of under one part in so many of the cache is read in place at no cost."""

# Any other is kept in L2, a block at a time.
COPY_ROWS = 1024
"""The rows that make a band's own copy of the columns a small part of its time."""
SHORT_SUM = 128
"""With no more terms, a tile's stores take as long as its arithmetic."""
MAX_BAND = 2048
"""The rows whose sums a task can keep between its work items."""
FAR = 8
"""An operand of so many times L2 comes from memory, and not from L3."""


@dataclass(frozen=True)
class Side:
    """M or N, with the knobs that cut it."""

    letter: str
    """"I" for M and "J" for N, as in an order."""
    operand: str
    size: int
    static: bool
    dense: bool
    """Whether the operand's neighbours in memory lie along this side, and not along K."""
    tile: int = 1
    block: int = 1
    """Whole tiles."""
    panels: int = 1
    copied: bool = False

    @property
    def coordinate(self) -> str:
        return self.letter.lower()

    def is_multiple_of(self, number: int) -> bool:
        return self.static and self.size % number == 0


def sides_of(problem: Gemm) -> tuple[Side, Side]:
    """Return a tile's rows, and its columns: the side that is dense in the result."""

    def side(letter: str, name: str, axis: int) -> Side:
        y, operand = problem.y, getattr(problem, name)
        static = y.label(axis % len(y.shape)) not in problem.dynamic
        return Side(
            letter,
            name,
            max(y.shape[axis], 1),
            static,
            dense_axis(operand, problem.dynamic) == axis,
        )

    m, n = side("I", "a", -2), side("J", "b", -1)
    return (n, m) if dense_axis(problem.y, problem.dynamic) == -2 else (m, n)


def full_lanes(problem: Gemm, target: Target) -> int:
    return target.lanes * 4 // sum_bytes(problem)


def sum_bytes(problem: Gemm) -> int:
    return 8 if problem.a.dtype == "float64" else 4


def pack_of(problem: Gemm, target: Target) -> int:
    return microkernel.factors_of(problem, target).pack


@dataclass(frozen=True)
class GemmSchedule(Knobs):
    """A register tile, and LIBXSMM's blocks, panels and work items around it."""

    algorithm: ClassVar[str] = "gemm"
    definition = deferred("gemm.nests.tiles:DEFINITION")

    rows: int
    """Numbers that a tile broadcasts: along M, or along N if the result is column-major."""
    columns: int
    """Numbers that a tile loads as vectors, along the other of the two."""
    block_m: int = SOURCE_BLOCK
    """LIBXSMM's bm. It is rounded up to whole tiles, as is the next."""
    block_n: int = SOURCE_BLOCK
    """bn."""
    block_k: int = SOURCE_BLOCK
    """bk."""
    panels_m: int = 1
    """b_m1: the panels into which the blocks along M are grouped."""
    panels_n: int = 1
    """b_n1."""
    panels_k: int = 1
    """b_k1. These are summed side by side, and then added up in order."""
    k_blocks: int = 1
    """b_k2: the blocks along K in a work item, for which a tile stays in its registers."""
    order: str = "JIK"
    """How a panel's work items nest, outermost first. I is along M, and J along N."""
    copy_a: bool = False
    """Whether a is copied into the order in which tiles read it. The side that is loaded as vectors
    is copied by each work item, and the other before them all."""
    copy_b: bool = False
    unroll: int = 2
    """Steps along K per iteration of the inner loop, as far as they divide its length."""
    prefetch: bool = False
    """Whether the tiles of a work item share the fetch of the next one's part of a constant b."""

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("order", self.order, ORDERS)

    def lanes(self, problem: Gemm, target: Target) -> int:
        """The widest vectors that make up a row of the tile."""
        return math.gcd(self.columns, full_lanes(problem, target))

    def sides(self, problem: Gemm) -> tuple[Side, Side]:
        def cut(side: Side, tile: int) -> Side:
            block, panels, copied = {
                "I": (self.block_m, self.panels_m, self.copy_a),
                "J": (self.block_n, self.panels_n, self.copy_b and not self.packs_b(problem)),
            }[side.letter]
            block = round_up(min(block, side.size if side.static else MAX_BLOCK) or 1, tile)
            return replace(
                side, tile=tile, block=block, panels=min(panels, MAX_PANELS), copied=copied
            )

        rows, columns = sides_of(problem)
        return cut(rows, self.rows), cut(columns, self.columns)

    def k_unit(self, problem: Gemm) -> int:
        """K is cut only between the blocks of its storage, and between packs."""
        size = np.dtype(problem.rounded_to or problem.a.dtype).itemsize
        return math.lcm(problem.block_k or 1, ceil_div(4, size))

    def k_block(self, problem: Gemm) -> int:
        return round_up(min(self.block_k, MAX_BLOCK), self.k_unit(problem))

    def depth(self, problem: Gemm) -> int:
        """The terms in a work item, which are few where the sum may be long."""
        block = self.k_block(problem)
        terms = block * min(self.k_blocks, ceil_div(MAX_BLOCK, block))
        most = round_up(MAX_DEPTH, self.k_unit(problem))
        return min(terms, most) if problem.has_long_sums else terms

    def takes_all_of_k(self, problem: Gemm) -> bool:
        """Whether a panel is only one work item deep."""
        return "k" not in problem.dynamic and self.depth(problem) * self.panels_k >= problem.k

    def packs_b(self, problem: Gemm) -> bool:
        return problem.constant_b and problem.b.nbytes > 0

    def loads_packed_b(self, problem: Gemm) -> bool:
        """Whether the tile's vectors come from a constant."""
        return self.packs_b(problem) and sides_of(problem)[1].operand == "b"

    def b_layout(self, problem: Gemm, target: Target) -> tuple[Digit, ...]:
        """Lay a constant b out in the order in which the tiles read it."""
        *stack, k, n = range(len(problem.b.shape))
        width, pack = self.widths(problem)[1], pack_of(problem, target)
        panels = (Digit(n, step=width), Digit(k, step=pack), Digit(n, size=width))
        return (*map(Digit, stack), *panels, *[Digit(k, size=pack)] * (pack > 1))

    def widths(self, problem: Gemm) -> tuple[int, int]:
        """The lines in a panel of a, and in one of b."""
        is_by_rows = sides_of(problem)[0].operand == "a"
        return (self.rows, self.columns) if is_by_rows else (self.columns, self.rows)

    def tile(self, problem: Gemm, target: Target) -> Tile:
        return Tile(
            self.rows, self.columns // self.lanes(problem, target), pack_of(problem, target)
        )

    def packings(self, problem: Gemm, target: Target) -> Packings:
        if not self.packs_b(problem):
            return {}
        factors, layout = microkernel.factors_of(problem, target), self.b_layout(problem, target)
        has_totals = types.has_offsets(problem.a, factors)
        terms = len(problem.b.shape) - 2 if has_totals or problem.rounded_to else None
        return {"b": packing(problem.b, layout, target, factors.dtype, terms, has_totals)}

    def check(self, problem: Gemm, target: Target) -> None:
        self.tile(problem, target).check(target, "rows")
        check_at_most("unroll", self.unroll, MAX_UNROLL)
        check_at_most("panels_k", self.panels_k, MAX_PANELS_K)

    def band_unit(self, problem: Gemm) -> int:
        return 0 if self.copy_a or self.panels_k > 1 or problem.rounded_to else self.rows

    def estimate(self, problem: Gemm, target: Target) -> float:
        steps = math.prod(problem.y.shape[:-2]) * ceil_div(problem.k, pack_of(problem, target))
        return steps * self._step_time(problem, target, *(side.size for side in sides_of(problem)))

    @classmethod
    def default(cls, problem: Gemm, target: Target) -> Self:
        tile = cls._best_tile(problem, target, *(side.size for side in sides_of(problem)))
        knobs = replace(tile, block_k=max(problem.k, 1))
        if problem.block_k:
            return knobs._for_blocks(problem, target, problem.block_k)
        if knobs._streams(problem, target):
            return knobs._streamed(problem, target)
        return knobs._cached(problem, target)

    @classmethod
    def source(cls, problem: Gemm, target: Target) -> Self:
        """Blocks of 32, or those of the storage, in order JIK. A work item is one block deep."""
        stored = [side.size for side in sides_of(problem)]
        rows, columns = (size if problem.block_k else min(size, SOURCE_BLOCK) for size in stored)
        tile = cls._best_tile(problem, target, rows, columns)
        return replace(tile, block_k=problem.block_k or SOURCE_BLOCK)._with_sides(
            problem, block=(rows, columns), copied=tile._must_copy(problem, target)
        )

    @classmethod
    def _best_tile(cls, problem: Gemm, target: Target, height: int, width: int) -> Self:
        """Return the tile that covers this many rows and columns in the least time."""
        full, pack = full_lanes(problem, target), pack_of(problem, target)
        candidates = [
            cls(tile.broadcasts, tile.vectors * lanes)
            for lanes in (full, full // 2, full // 4)
            if lanes * sum_bytes(problem) >= NARROWEST_BYTES
            for tile in microkernel.fitting(target.gemm.tiles, target, pack)
            if tile.broadcasts <= height
        ]
        best = min(candidates, key=lambda knobs: knobs._step_time(problem, target, height, width))
        return replace(best, unroll=best.tile(problem, target).unroll(target.gemm.unroll, target))

    def _step_time(self, problem: Gemm, target: Target, height: int, width: int) -> float:
        """Return the time of one step along K, for this many rows and columns."""
        pack, branches = pack_of(problem, target), 1 if sides_of(problem)[0].static else BRANCHING
        # A dot product in two instructions fills every port, so no slack hides a late vector.
        fetch = target.l2_fetch if pack > 1 and pack not in target.fused_packs else 0
        # A last tile leaves out the rows that it lacks, by branching if their count may vary.
        column = cost.sweep(self.tile(problem, target), height, target, fetch, branches)
        if problem.block_k:
            # Blocks are read in place: part of a vector is gathered, and part of a row skips.
            is_gathered = width % self.lanes(problem, target)
            column *= GATHERING if is_gathered else SKIPPING if self.columns < width else 1
        return column * ceil_div(width, self.columns)

    def _with_sides(self, problem: Gemm, **pairs: tuple[Any, Any]) -> Self:
        """Set knobs that are given for a tile's rows and columns, whichever of them is M."""
        names = {
            "block": ("block_m", "block_n"),
            "panels": ("panels_m", "panels_n"),
            "copied": ("copy_a", "copy_b"),
        }
        step = 1 if sides_of(problem)[0].letter == "I" else -1
        knobs = (zip(names[kind], pair[::step], strict=True) for kind, pair in pairs.items())
        return replace(self, **{name: value for pair in knobs for name, value in pair})

    def _must_copy(self, problem: Gemm, target: Target) -> tuple[bool, bool]:
        """Whether the rows, and the columns, lie so that a tile would have to gather them."""
        rows, columns = sides_of(problem)
        factors = microkernel.factors_of(problem, target)
        terms = 1 if "k" in problem.dynamic else problem.block_k or problem.k
        is_ready = microkernel.is_factor(problem.a.dtype, terms, factors)
        is_ready |= bool(problem.rounded_to) and terms % factors.pack == 0
        if factors.pack > 1:
            return rows.dense or not is_ready, True
        return not is_ready, (not columns.dense and columns.size > 1) or not is_ready

    def _streams(self, problem: Gemm, target: Target) -> bool:
        """Whether so few rows share a wide operand that a copy of it would not pay."""
        rows, columns = self.sides(problem)
        if (
            problem.constant_b
            or self._must_copy(problem, target)[1]
            or columns.size <= 2 * self.columns
        ):
            return False
        size = problem.a.numpy_dtype.itemsize
        # Read in place, a tile takes a short run from each of many rows. Longer runs cost less.
        few = MOST_STREAMED_ROWS if self.columns * size >= LONG_RUN else FEW_ROWS
        return rows.size <= few and columns.size * problem.k * size > target.l2_bytes // SMALL

    def _streamed(self, problem: Gemm, target: Target) -> Self:
        """Sweep along a few rows of the wide operand at a time, which the prefetcher can follow."""
        rows, columns = self.sides(problem)
        size = problem.y.numpy_dtype.itemsize
        # With more rows, arithmetic hides more of the wait for memory, but the sums grow.
        depth, run = (STREAMS // 2, 4 * PAGE) if rows.size < VERY_FEW_ROWS else (STREAMS, PAGE)
        if rows.size > FEW_ROWS:
            # Rows that are whole pages apart compete for a few sets of the cache.
            depth, run = SHORT_SUM // (1 if columns.size * size % PAGE else 2), PAGE // 4
        width = even_part(columns.size, run // size)
        tasks = ceil_div(self._tasks(problem, target) // 2, ceil_div(columns.size, width))
        panels = power_of_two(min(tasks, problem.k // (ITEMS_IN_PANEL * depth)))
        knobs = replace(self, block_k=depth, panels_k=panels)
        if rows.size == 1:
            # Tiles this shallow overlap in time, and a narrow one wastes least at the edge.
            knobs = replace(knobs, columns=min(self.columns, 2 * CACHE_LINE // size))
        return knobs._with_sides(problem, block=(MOST_STREAMED_ROWS, width))

    def _cached(self, problem: Gemm, target: Target) -> Self:
        """Keep a block of the vector operand in L2, and pass the other's rows by it."""
        rows, columns = self.sides(problem)
        k, room = max(problem.k, 1), target.l2_bytes // 2 // sum_bytes(problem)
        room *= pack_of(problem, target)
        copy_rows, copy_columns = self._must_copy(problem, target)
        copy_rows |= rows.dense and columns.size > self.columns and rows.size * k > room // SMALL
        # An operand that is narrow or small is as good in place, unless a row ends within a vector.
        near = columns.size <= self.columns or columns.size * k <= room // 2
        whole_vectors = columns.is_multiple_of(self.lanes(problem, target))
        copy_columns |= not (near and whole_vectors) and rows.size > self.rows

        # The rows are read once for each block, which must be wide enough to hide that.
        # Dot products end a tile sooner, and its stores then need longer runs of a row.
        pack = pack_of(problem, target)
        width, band = WIDTH * min(ceil_div(3 * SHORT_SUM * pack, k), pack), COPY_ROWS
        if k <= SHORT_SUM and problem.y.nbytes > 4 * target.l2_bytes:
            # With sums this short it is the stores that wait, so write a page at a time.
            width, band = min(PAGE // problem.y.numpy_dtype.itemsize, room // k), COPY_ROWS // 4
        width = max(round(min(width, columns.size) / self.columns), 1) * self.columns
        bands = ceil_div(self._tasks(problem, target), ceil_div(columns.size, width))
        # Where the result is small and K is long, the tasks that are missing come from K.
        deep = (not problem.constant_b or k > LONG_SUM) and k >= 4 * max(rows.size, columns.size)
        panels = power_of_two(min(bands, k // MAX_DEPTH)) if deep else 1
        bands //= panels
        if copy_columns and not self.packs_b(problem):
            # Each band makes its own copy.
            alone = columns.size <= width and panels == 1
            bands = min(bands, max(rows.size // band, 1 + alone))
        height = min(ceil_div(rows.size, bands), MAX_BAND)
        terms = MAX_DEPTH if problem.has_long_sums else ceil_div(k, panels)
        # A constant comes from memory, and the next item's block of it then shares the room.
        prefetch = self.loads_packed_b(problem) and rows.size > self.rows
        prefetch = prefetch and cost.is_worth_prefetching(problem.b.nbytes, target)
        depth = round_up(even_part(terms, room // width * 3 // (3 + prefetch)), 4)
        order = f"{columns.letter}{rows.letter}K"
        knobs = replace(self, block_k=depth, panels_k=panels, order=order, prefetch=prefetch)
        return knobs._with_sides(problem, block=(height, width), copied=(copy_rows, copy_columns))

    def _for_blocks(self, problem: Gemm, target: Target, block_k: int) -> Self:
        """A work item is a block of the result, and all of K if its operands then stay in L2."""
        rows, columns = self.sides(problem)
        size, k = problem.a.numpy_dtype.itemsize, max(problem.k, 1)
        knobs = replace(self, block_k=block_k, k_blocks=ceil_div(k, block_k))._with_sides(
            problem, block=(rows.size, columns.size), copied=self._must_copy(problem, target)
        )
        if (rows.size + columns.size) * k * size <= target.l2_bytes // 4:
            return knobs
        # Otherwise a run of b's blocks stays in cache, while a's pass by it.
        order, depth, group = "JKI", max(target.l1_bytes // size // columns.size, SHORT_SUM), 1
        if problem.a.nbytes > FAR * target.l2_bytes:
            # From that far away, each of a's blocks must serve several of b's.
            order, depth = "KIJ", PAGE // 2 // size
            group = max(target.l2_bytes // 4 // (rows.size * depth * size), 1)
        panels_n = ceil_div(max(problem.y.shape[0], 1), group)
        return replace(
            knobs,
            order=order,
            k_blocks=ceil_div(depth, block_k),
            panels_m=ceil_div(TASKS, panels_n),
            panels_n=panels_n if order == "KIJ" else 1,
        )

    def _tasks(self, problem: Gemm, target: Target) -> int:
        """Return how many tasks one matrix of the stack should make."""
        steps = problem.flops // 2 // full_lanes(problem, target)
        matrices = math.prod(problem.y.shape[:-2]) or 1
        return ceil_div(max(min(TASKS, steps // (2 * TASK_STEPS)), 1), matrices)
