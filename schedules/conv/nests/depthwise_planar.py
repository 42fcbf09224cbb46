"""Depthwise convolution with vectors along a row, which needs no transposes for plain data.

    parallel for each task: a band of pixels by a span of channels
        copy the band's input, padded
        for each channel, and tile of rows
            for each column of taps
                kh x rows x vectors multiply-adds, in registers
            post-ops and store

A column of taps is unrolled, so an unaligned load serves all the rows of the tile that read it.
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, n, phase, x, y, z
from hlprims.algorithms.depthwise import DepthwiseStages, depthwise
from hlprims.algorithms.forms.window import Windowed, windowed
from hlprims.problems import window as windows
from hlprims.problems.conv import DataPass
from hlprims.problems.scalar import is_light
from hlprims.schedules import loops
from hlprims.schedules.conv.depthwise import factors_of, operands
from hlprims.schedules.conv.depthwise_planar import MAX_UNROLLED_COPY, DepthwisePlanarSchedule
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_STEPS
from hlprims.schedules.loops import GUARD, Cut, Output
from hlprims.schedules.targets import Target

x_tile, y_tile, row, lane, vector = hl.vars("x_tile y_tile row lane vector")


def read(
    inputs: Inputs, knobs: DepthwisePlanarSchedule, problem: DataPass, target: Target
) -> Windowed:
    return windowed(inputs, problem, zeros="xy", overhang="xy", factors=factors_of(problem))


def nest(
    stages: DepthwiseStages,
    outputs: list[Output],
    knobs: DepthwisePlanarSchedule,
    problem: DataPass,
    target: Target,
) -> None:
    (out,) = outputs
    lanes = knobs.lanes * problem.phases
    func = out.func.never_partition_all()
    func.split(x, x_tile, vector, lanes * knobs.vectors, GUARD).split(vector, vector, lane, lanes)
    func.split(y, y_tile, row, knobs.rows, GUARD).vectorize(lane)
    if is_light(problem.post):
        loops.unroll(func, vector, row)

    across = loops.static_extent(out.tensor, 4, problem.dynamic, lanes * knobs.vectors)
    cuts = [
        Cut(c, out.extent(1), knobs.span),
        Cut(y_tile, out.extent(3, knobs.rows), knobs.band),
        Cut(x_tile, out.extent(4, lanes * knobs.vectors), knobs.columns, knobs.columns),
    ]
    grain = TASK_STEPS // (knobs.vectors * knobs.rows * (windows.taps(problem.window) + 2))
    spans, y_bands, x_bands = loops.split_tasks(func, cuts, out.threads, out.count(0, 2), grain)
    bands = [*x_bands, *y_bands, z]
    loops.parallelize(func, [lane, vector, row, x_tile, y_tile, c], [*bands, *spans, n])
    loops.separate_ends(func, x_tile, None if x_bands else across)

    tile = (x, knobs.lanes * knobs.vectors), (y, knobs.rows)
    accumulator = loops.whole_tiles(stages.accumulator, *tile)
    for stored in (stages.sums, accumulator):
        stored.compute_at(func, x_tile).bound(phase, 0, problem.phases)
        stored.bound_extent(x, knobs.lanes * knobs.vectors).bound_extent(y, knobs.rows)
    update = accumulator.update()
    for stage in (stages.sums, accumulator, update):
        loops.unroll(stage.split(x, vector, lane, knobs.lanes).vectorize(lane), vector, phase, y)
    kx, ky, kz, member = loops.axes_of(stages.taps)
    by_tap, by_row = operands(problem, -2, knobs.rows)
    column = [ky, y] if knobs.unroll_rows and by_row <= by_tap else [y, ky]
    update.reorder(lane, phase, vector, *column, kx, kz, member)
    loops.unroll(update, *[ky] * knobs.unroll_rows, *[kx] * knobs.unroll_columns)

    whole_rows = across is not None and not x_bands
    reach = problem.forward.window[-1].reach(knobs.lanes * knobs.vectors * (across or 1))
    source = stages.source.compute_at(func, loops.task)
    copy_rows(source, knobs.lanes, reach if whole_rows else None)


def copy_rows(source: hl.Func, lanes: int, length: int | None) -> None:
    """Schedule a padded copy, in vectors that start where the rows do. `length` may be unknown."""
    source.align_bounds(x, lanes).split(x, vector, lane, lanes).vectorize(lane)
    if length and length <= MAX_UNROLLED_COPY * lanes:
        source.unroll(vector)


DEFINITION = Definition(depthwise, nest, read)
