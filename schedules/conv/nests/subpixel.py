"""The loop nest of the sub-pixel convolution.

lay the weights out by phase
parallel for each task: a band of pixels by a span of channels
    for each channel
        copy the band's gradient, padded
        for each tile of phases, row, and tile of pixels
            for each window and channel of the gradient
                pixels x vectors multiply-adds, in registers
        bias, post-ops and store
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, g, n, phase, x, y, z
from hlprims.algorithms.subpixel import (
    ByWindow,
    SubpixelStages,
    by_window,
    ky,
    kz,
    o,
    subpixel,
    tap,
)
from hlprims.problems.conv import ConvBackwardData
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.schedules import loops, microkernel
from hlprims.schedules.conv.subpixel import MAX_UNROLLED_TAPS, SubpixelSchedule, goes_down, phases
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import LINE
from hlprims.schedules.loops import GUARD, ROUND_UP, Cut, Output
from hlprims.schedules.targets import Target

lane, vector, pixel, phase_tile = hl.vars("lane vector pixel phase_tile")


def read(
    inputs: Inputs, knobs: SubpixelSchedule, problem: ConvBackwardData, target: Target
) -> ByWindow:
    return by_window(inputs, problem, zeros="xy" if goes_down(problem) else "x")


def nest(
    stages: SubpixelStages,
    outputs: list[Output],
    knobs: SubpixelSchedule,
    problem: ConvBackwardData,
    target: Target,
) -> None:
    (out,), row, width = outputs, problem.widest_row, knobs.vectors * target.lanes
    func, stored = out.func.never_partition_all(), round_up(phases(problem), width)
    func.split(x, x, phase, row.stride, GUARD)
    func.split(phase, phase, lane, min(target.lanes, phases(problem)), GUARD).vectorize(lane)
    func.partition(phase, hl.Partition.Auto).partition(x, hl.Partition.Auto)
    # A tile of sums is computed whole, along whichever axis it runs.
    tall, wide = (knobs.pixels, knobs.columns) if goes_down(problem) else (1, knobs.pixels)
    cuts = [
        Cut(y, out.extent(3), knobs.rows, 4 * tall),
        Cut(c, problem.in_channels, knobs.span),
        Cut(x, out.extent(4, row.stride), knobs.columns, 8 * wide),
    ]
    y_bands, spans, x_bands = loops.split_tasks(func, cuts, out.threads, out.count(0, 2), each=4)
    bands = [*x_bands, *y_bands]
    loops.parallelize(func, [lane, phase, x, y, c], [*bands, z, *spans, n])

    along, other = (y, x) if goes_down(problem) else (x, y)
    sums = stages.sums.compute_at(func, c).reorder_storage(phase, x, y).bound(phase, 0, stored)
    loops.whole_tiles(sums, (along, knobs.pixels))
    sums.split(phase, phase_tile, vector, width).split(vector, vector, lane, target.lanes)
    sums.split(along, along, pixel, knobs.pixels, ROUND_UP).never_partition_all()
    sums.reorder(lane, vector, pixel, along, other, phase_tile)
    loops.unroll(sums.vectorize(lane), vector, pixel)

    microkernel.schedule(
        stages.accumulator.compute_at(sums, along),
        knobs.tile,
        target.lanes,
        vectors=phase,
        broadcasts=[along],
        steps=loops.axes_of(stages.taps),
    )
    if len(problem.row_windows) <= MAX_UNROLLED_TAPS:
        # The windows in the middle hold every phase, and then need no mask.
        stages.accumulator.update().unroll(stages.taps.y)

    level = hl.LoopLevel(func, c if problem.groups > 1 else loops.task)
    stages.source.compute_at(level).vectorize(x, 1 if goes_down(problem) else target.lanes, GUARD)
    weights = stages.weights.compute_root().bound(phase, 0, stored)
    # Rows of an odd number of lines fall on all of a cache's sets.
    weights.align_storage(phase, (ceil_div(stored, LINE) | 1) * LINE).vectorize(phase, target.lanes)
    loops.parallelize(weights, [phase, o], [tap, ky, kz, c, g])


DEFINITION = Definition(subpixel, nest, read)
