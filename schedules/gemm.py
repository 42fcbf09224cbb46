"""The loop nest of the matrix product, for every target, type and storage.

    copy the rows, if asked
    parallel for each panel, and the blocks that `order` puts outside K
        for each work item along K, in order
            for the blocks that `order` puts inside K
                copy the item's columns, if asked
                for each tile of the block
                    for each k: rows x columns multiply-adds, in registers
                    add the tile to the task's sums
        alpha, beta, post-ops and store

If one work item takes all of K, a tile goes straight from its registers to the result. Panels along
K each fill a result of their own, and those are added up in order. So no sum needs a lock, and none
depends on the number of threads.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import halide as hl

from hlprims.algorithms.base import Size
from hlprims.algorithms.gemm import GemmStages, half, line, step, strip
from hlprims.problems.gemm import Gemm
from hlprims.problems.post import is_light
from hlprims.problems.tensor import round_up
from hlprims.schedules import loops
from hlprims.schedules.knobs.gemm import GemmSchedule, Side
from hlprims.schedules.loops import GUARD, ROUND_UP, Loop, Output, task
from hlprims.schedules.targets import Target

lane, vector, row, item, part, run = hl.vars("lane vector row item part run")
row_tile, column_tile = hl.vars("row_tile column_tile")
k_item, k_panel, k_block, k_turn, k_step = map(
    hl.RVar, ("k_item", "k_panel", "k_block", "k_turn", "k_step")
)

Blocks: TypeAlias = dict[str, list[hl.Var]]
"""The loops over the blocks along "I" and "J", innermost first."""


@dataclass(frozen=True)
class _Nest:
    stages: GemmStages
    knobs: GemmSchedule
    problem: Gemm
    target: Target
    rows: Side
    """The side whose numbers are broadcast."""
    columns: Side
    """The side that is dense in the result, and so is loaded as vectors."""

    @property
    def lanes(self) -> int:
        return self.knobs.lanes(self.problem, self.target)

    def var(self, side: Side) -> hl.Var:
        return hl.Var(side.coordinate)

    def stack_of(self, side: Side) -> hl.Var | None:
        """Return the batch axis that counts this side's blocks, if the storage is blocked."""
        return self.stages.batch["IJ".index(side.letter)] if self.problem.block_k else None


def gemm(
    stages: GemmStages, outputs: list[Output], knobs: GemmSchedule, problem: Gemm, target: Target
) -> None:
    (out,) = outputs
    nest = _Nest(stages, knobs, problem, target, *knobs.sides(problem))
    store, sums, k = out.func, stages.sums, stages.terms.y
    batch = [] if problem.block_k else list(stages.batch)
    depth = knobs.depth(problem) // problem.pair
    steps = stages.sizes["step"]

    if knobs.panels_k > 1:
        unit = (
            round_up(min(knobs.block_k, knobs.depth(problem)), knobs.k_unit(problem))
            // problem.pair
        )
        steps = _share((steps + unit - 1) // unit, knobs.panels_k) * unit
        sums = sums.update().split(k, k_panel, k, steps, GUARD).rfactor(k_panel, part)
        _add_panels(nest, store, stages.sums)
        store, batch = sums.in_().compute_root(), [*batch, part]
        _keep_dense(nest, store)

    outer, inner = (letters[::-1] for letters in knobs.order.split("K"))
    whole = knobs.takes_all_of_k(problem)
    if whole and not outer:
        outer, inner = inner, ""
    blocks = _cut(nest, store, GUARD if store is out.func else ROUND_UP, "IJ")
    panels = _group(nest, store, blocks)
    within = [lane, vector, row, column_tile, row_tile, *_pick(blocks, inner)]
    loops.parallelize(store, within, [*_pick(blocks, outer), *panels, *batch])

    if whole:
        tile, host, each_item = sums, store, hl.LoopLevel(store, task)
        level = hl.LoopLevel(store, column_tile)
        if knobs.panels_k > 1 or (
            nest.columns.is_multiple_of(nest.lanes) and is_light(problem.post)
        ):
            loops.unroll(store, vector, row)
        else:
            # A loop over the tile needs it in memory, where the sum itself must not be.
            _registers(nest, sums.in_().compute_at(level))
    else:
        tile = sums.update().split(k, k_item, k, depth, GUARD).rfactor(k_item, item)
        host, blocks = _add_items(nest, sums.compute_at(store, task), inner, bool(outer))
        each_item, level = hl.LoopLevel(sums, k_item), hl.LoopLevel(sums, column_tile)
        steps = math.gcd(steps, depth) if isinstance(steps, int) else steps

    # Tiles on the edges get code of their own, so that the others test nothing.
    for loop in (row_tile, column_tile):
        host.partition(loop, hl.Partition.Auto)
    _multiply(nest, tile.compute_at(level), steps)
    if nest.rows.copied:
        _copy_rows(nest)
    if nest.columns.copied:
        letter, owner = nest.columns.letter, store if whole else sums
        _copy_columns(
            nest, hl.LoopLevel(owner, blocks[letter][0]) if letter in inner else each_item
        )


def _cut(nest: _Nest, stage: hl.Func | hl.Stage, tail: hl.TailStrategy, letters: str) -> Blocks:
    """Cut a stage into tiles, and the sides that `letters` names into blocks."""
    stage.split(nest.var(nest.columns), column_tile, vector, nest.columns.tile, tail)
    stage.split(vector, vector, lane, nest.lanes).vectorize(lane)
    stage.split(nest.var(nest.rows), row_tile, row, nest.rows.tile, tail)
    blocks = {}
    for side, tiles in ((nest.columns, column_tile), (nest.rows, row_tile)):
        if side.letter not in letters:
            continue
        block, stack = hl.Var(f"{side.letter}_block"), nest.stack_of(side)
        stage.split(tiles, block, tiles, side.block // side.tile, GUARD)
        blocks[side.letter] = [block] if stack is None else [block, stack]
    stage.never_partition_all()
    return blocks


def _group(nest: _Nest, func: hl.Func, blocks: Blocks) -> list[hl.Var]:
    """Group the blocks into panels, and return the loops over those."""
    panels = []
    for side in (nest.columns, nest.rows):
        if side.panels > 1 or nest.knobs.order.startswith("K"):
            last, stack = blocks[side.letter][-1], nest.stack_of(side)
            size = nest.stages.sizes[(nest.var(side) if stack is None else stack).name()]
            count = (size + side.block - 1) // side.block if stack is None else size
            panels.append(hl.Var(f"{side.letter}_panel"))
            func.split(last, panels[-1], last, _share(count, side.panels), GUARD)
    return panels


def _pick(blocks: Blocks, letters: str) -> list[hl.Var]:
    return [loop for letter in letters for loop in blocks[letter]]


def _share(count: Size, parts: int) -> Size:
    share = (count + parts - 1) // parts
    return max(share, 1) if isinstance(share, int) else hl.max(share, 1)


def _keep_dense(nest: _Nest, func: hl.Func) -> hl.Func:
    return func.reorder_storage(nest.var(nest.columns), nest.var(nest.rows))


def _add_items(nest: _Nest, sums: hl.Func, inner: str, has_tasks: bool) -> tuple[hl.Stage, Blocks]:
    """Schedule a task's sums, which gain a tile from each work item in turn."""
    for side in (nest.rows, nest.columns):
        sums.align_bounds(nest.var(side), side.tile)
    _keep_dense(nest, sums).reorder(nest.var(nest.columns), nest.var(nest.rows))
    sums.vectorize(nest.var(nest.columns), nest.lanes, ROUND_UP)
    update = sums.update()
    blocks = _cut(nest, update, ROUND_UP, inner)
    update.reorder(lane, vector, row, column_tile, row_tile, *_pick(blocks, inner), k_item)
    loops.unroll(update, vector, row)
    if not has_tasks:
        # With K outermost, the blocks of one step along it run side by side.
        update.parallel(blocks[inner[-1]][-1])
    return update, blocks


def _add_panels(nest: _Nest, out: hl.Func, sums: hl.Func) -> None:
    across, down = nest.var(nest.columns), nest.var(nest.rows)
    out.split(across, across, lane, nest.lanes, GUARD).vectorize(lane).reorder(lane, across, down)
    if math.prod(nest.problem.y.shape) * nest.knobs.panels_k > 1 << 16:
        out.parallel(down)
    _keep_dense(nest, sums).compute_at(out, across).bound_extent(across, nest.lanes)
    for stage in (sums, sums.update()):
        stage.vectorize(across)


def _registers(nest: _Nest, func: hl.Func) -> hl.Func:
    """Give a Func the size of a tile, and a register for each of its vectors."""
    for side in (nest.rows, nest.columns):
        func.bound_extent(nest.var(side), side.tile)
    _unroll_tile(nest, _keep_dense(nest, func)).reorder(lane, vector, row)
    return func


def _unroll_tile(nest: _Nest, stage: hl.Func | hl.Stage) -> hl.Func | hl.Stage:
    stage.split(nest.var(nest.columns), vector, lane, nest.lanes).rename(nest.var(nest.rows), row)
    loops.unroll(stage.vectorize(lane), vector, row)
    return stage


def _multiply(nest: _Nest, tile: hl.Func, steps: Size) -> None:
    """Schedule the innermost loop. `steps` divides its length, if that is known."""
    knobs, problem, terms = nest.knobs, nest.problem, nest.stages.terms
    update = _unroll_tile(nest, _registers(nest, tile).update())
    total = nest.stages.sizes["step"]
    turns = math.gcd(steps, total) if isinstance(total, int) else 1
    along: list[Loop] = [terms.y]
    if problem.block_k and not nest.rows.copied and problem.block_k % problem.pair == 0:
        turns = problem.block_k // problem.pair
        update.split(terms.y, k_block, terms.y, turns, GUARD)
        along.append(k_block)
    update.split(terms.y, terms.y, k_step, math.gcd(knobs.unroll, turns)).unroll(k_step)
    # The inner side of the outer product is the one that stays in registers.
    vectors = nest.columns.tile // nest.lanes
    outer_product = (vector, row) if vectors <= nest.rows.tile else (row, vector)
    update.reorder(terms.x, lane, *outer_product, k_step, *along)
    if problem.pair > 1:
        update.atomic().vectorize(terms.x)


def _copy_of(nest: _Nest, side: Side) -> hl.Func:
    copy = nest.stages.strips[side.operand].in_()
    return copy.bound(line, 0, side.tile).bound(half, 0, nest.problem.pair).unroll(half)


def _copy_columns(nest: _Nest, level: hl.LoopLevel) -> None:
    """Copy a work item's strips, in the order in which their source lies."""
    copy = _copy_of(nest, nest.columns).compute_at(level)
    if nest.columns.dense:
        copy.split(line, vector, lane, nest.lanes).vectorize(lane).unroll(vector)
        copy.reorder(half, lane, vector, strip, step)
        return
    # Transpose squares in registers. LLVM finds good shuffles for up to 256 bits.
    size = math.gcd(nest.lanes, 32 // nest.problem.y.numpy_dtype.itemsize)
    copy.split(line, vector, lane, size).split(step, run, step, size, GUARD)
    copy.reorder(half, lane, step, run, vector, strip).vectorize(lane).unroll(step)
    if nest.problem.pair == 1:
        square = nest.stages.strips[nest.columns.operand].compute_at(copy, run)
        square.bound_storage(step, size).vectorize(step, size, GUARD).unroll(line)


def _copy_rows(nest: _Nest) -> None:
    """Copy them all beforehand, since every block of columns reads the same ones."""
    band = hl.Var("band")
    copy = _copy_of(nest, nest.rows).compute_root().vectorize(line)
    copy.split(strip, band, strip, 32, GUARD).split(step, run, step, 8, GUARD)
    loops.parallelize(copy, [half, line, step, strip, run], [band, *nest.stages.batch])
