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
from hlprims.algorithms.gemm import GemmStages, gemm
from hlprims.algorithms.panels import Paneled, half, line, paneled, step, strip
from hlprims.problems.gemm import Gemm
from hlprims.schedules import loops, microkernel
from hlprims.schedules.definition import Definition
from hlprims.schedules.gemm.dots import DotSchedule, long_and_short
from hlprims.schedules.gemm.nests.tiles import sum_columns
from hlprims.schedules.gemm.tiles import SHORT_SUM, full_lanes, pack_of, sides_of
from hlprims.schedules.loops import GUARD, ROUND_UP, Output
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target


def read(inputs: Inputs, knobs: DotSchedule, problem: Gemm, target: Target) -> Paneled:
    is_tall = long_and_short(problem)[0].operand == "a"
    widths = (knobs.long, knobs.short)[:: 1 if is_tall else -1]
    return paneled(inputs, problem, microkernel.factors_of(problem, target), widths)


def nest(
    stages: GemmStages, outputs: list[Output], knobs: DotSchedule, problem: Gemm, target: Target
) -> None:
    (out,) = outputs
    lane, block, long_tile, short_tile = hl.vars("lane block long_tile short_tile")
    k, k_lane, lanes = stages.terms, hl.RVar("k_lane"), full_lanes(problem, target)
    long_side, short_side = long_and_short(problem)
    long, short = hl.Var(long_side.coordinate), hl.Var(short_side.coordinate)
    down, across = (hl.Var(side.coordinate) for side in sides_of(problem))

    out.func.split(long, block, long, knobs.long * knobs.tiles, GUARD)
    out.func.split(across, across, lane, lanes, GUARD).vectorize(lane)
    loops.parallelize(out.func, [lane, across, down], [block, *stages.batch])

    sums = stages.sums.compute_at(out.func, loops.task).reorder_storage(across, down)
    sums.align_bounds(long, knobs.long).align_bounds(short, knobs.short)
    tile = sums.update().split(k.y, k.y, k_lane, lanes, GUARD).rfactor(k_lane, lane)
    total = sums.update().atomic().vectorize(k_lane)
    total.split(long, long_tile, long, knobs.long, ROUND_UP)
    total.split(short, short_tile, short, knobs.short, ROUND_UP)
    total.reorder(k_lane, short, long, short_tile, long_tile)
    loops.unroll(total, short, long)

    # A long sum is taken in blocks, and in blocks of those.
    levels = [(tile.compute_at(sums, short_tile), k.y)]
    for size in (SHORT_SUM * SHORT_SUM // 4, SHORT_SUM // 2) * problem.has_long_sums:
        outer, blocks = levels.pop()[0], hl.RVar(f"k{size}")
        inner = (
            outer.update().split(k.y, blocks, k.y, size, GUARD).rfactor(blocks, hl.Var(f"b{size}"))
        )
        levels += [(outer, blocks), (inner.compute_at(outer, blocks), k.y)]
    for func, along in levels:
        microkernel.schedule_dots(
            func,
            Tile(knobs.long, knobs.short, pack_of(problem, target)),
            lanes=lane,
            vectors=short,
            broadcasts=long,
            steps=along,
            pack=k.x if func is levels[-1][0] else None,
        )

    if short_side.dense:
        copy = stages.strips[short_side.operand].compute_root()
        copy.reorder_storage(half, step, line, strip).unroll(half).unroll(line)
    sum_columns(stages, problem, target)


DEFINITION = Definition(gemm, nest, read)
