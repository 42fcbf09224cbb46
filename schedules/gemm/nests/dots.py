"""The loop nest of a matrix product whose operands both run along K, such as matrix times vector.

copy the shorter side, if it does not run along K
parallel for each task
    for each tile of the longer side, and of the shorter
        for each vector along K: a multiply-add for each result, in registers
        add up each result's lanes, in a fixed order
    alpha, beta, post-ops and store
"""

import halide as hl

from hlprims.algorithms.base import Inputs
from hlprims.algorithms.forms.panels import Paneled, half, line, micropanel, paneled, step
from hlprims.algorithms.gemm import GemmStages, gemm
from hlprims.problems.gemm import Gemm
from hlprims.problems.problem import MAX_RUN
from hlprims.problems.tensor import ceil_div
from hlprims.schedules import loops, microkernel
from hlprims.schedules.definition import Definition
from hlprims.schedules.gemm.dots import DotSchedule, long_and_short
from hlprims.schedules.gemm.nests.tiles import sum_columns
from hlprims.schedules.gemm.tiles import MAX_DEPTH, full_lanes, pack_of, sides_of
from hlprims.schedules.knobs import TASK_STEPS
from hlprims.schedules.loops import GUARD, ROUND_UP, Cut, Output
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

lane, k_lane = hl.Var("lane"), hl.RVar("k_lane")


def read(inputs: Inputs, knobs: DotSchedule, problem: Gemm, target: Target) -> Paneled:
    is_tall = long_and_short(problem)[0].operand == "a"
    widths = (knobs.long, knobs.short)[:: 1 if is_tall else -1]
    factors = microkernel.factors_of(problem, target)
    # Part of a vector would be multiplied a number at a time, which for bfloat16 Halide emulates.
    together = target.lanes if factors.dtype == "bfloat16" else 1
    return paneled(inputs, problem, factors, widths, together=together)


def nest(
    stages: GemmStages, outputs: list[Output], knobs: DotSchedule, problem: Gemm, target: Target
) -> None:
    (out,) = outputs
    long_tile, short_tile = hl.vars("long_tile short_tile")
    k, lanes = stages.terms, full_lanes(problem, target)
    long_side, short_side = long_and_short(problem)
    long, short = hl.Var(long_side.coordinate), hl.Var(short_side.coordinate)
    down, across = (hl.Var(side.coordinate) for side in sides_of(problem))

    stack = range(len(out.tensor.shape) - 2)
    tiles = out.extent(len(stack) + "IJ".index(long_side.letter), knobs.long)
    grain = TASK_STEPS // (knobs.long * short_side.size * ceil_div(problem.k or 1, lanes))
    cut = Cut(long, tiles, knobs.tiles, unit=knobs.long)
    (blocks,) = loops.split_tasks(out.func, [cut], out.threads, out.count(*stack), grain)
    out.func.split(across, across, lane, lanes, GUARD).vectorize(lane)
    loops.parallelize(out.func, [lane, across, down], [*blocks, *stages.batch])

    sums = stages.sums.compute_at(out.func, loops.task).reorder_storage(across, down)
    sums.align_bounds(long, knobs.long).align_bounds(short, knobs.short)
    sums.update().split(k.y, k.y, k_lane, lanes, GUARD)
    levels, tile = _levels(sums, k.y, problem.has_long_sums)

    total = sums.update().split(long, long_tile, long, knobs.long, ROUND_UP)
    total.split(short, short_tile, short, knobs.short, ROUND_UP)
    level, outer = hl.LoopLevel(sums, short_tile), [short_tile, long_tile]
    for func, parts in levels:
        if func is not sums:
            func.compute_at(level).bound_extent(long, knobs.long).bound_extent(short, knobs.short)
            loops.unroll(func, short, long)
        order = [k_lane, short, long] if parts is k_lane else [short, long, parts]
        loops.unroll(func.update().reorder(*order, *outer), short, long)
        level, outer = level if parts is k_lane else hl.LoopLevel(func, parts), []
    microkernel.schedule_dots(
        tile.compute_at(level),
        Tile(knobs.long, knobs.short, pack_of(problem, target)),
        lanes=lane,
        vectors=short,
        broadcasts=long,
        steps=k.y,
        pack=k.x,
        target=target,
    )

    if short_side.dense:
        copy = stages.panels[short_side.operand].compute_root()
        copy.reorder_storage(half, step, line, micropanel).unroll(half).unroll(line)
    sum_columns(stages, problem, target)


def _levels(
    sums: hl.Func, k: hl.RVar, is_long: bool
) -> tuple[list[tuple[hl.Func, hl.RVar]], hl.Func]:
    """Return the stages that each add up the next one's parts, with that loop, and the tile.

    The last parts are lanes. Above them a long sum has blocks, and runs of blocks.
    """
    levels = []
    for size in (MAX_RUN * MAX_DEPTH, MAX_DEPTH) * is_long:
        parts, part = hl.RVar(f"k{size}"), hl.Var(f"part{size}")
        levels.append((sums, parts))
        update = sums.update().split(k, parts, k, size, GUARD)
        sums = update.rfactor(parts, part).bound_extent(part, 1)
        update.never_partition([parts])
    tile = sums.update().rfactor(k_lane, lane)
    sums.update().atomic().vectorize(k_lane)
    if is_long:
        # Halide would rather give the last block its own code, with a test at every step.
        tile.update().partition(k, hl.Partition.Always)
    return [*levels, (sums, k_lane)], tile


DEFINITION = Definition(gemm, nest, read)
