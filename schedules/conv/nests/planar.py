"""Direct convolution with vectors along a row, which needs no transposes for plain data.

parallel for each task: a stretch of one row by a span of channels
    copy the stretch's input into a panel, padded
    for each tile of channels, and tile of pixels
        for each tap and input channel
            vectors x channels multiply-adds, in registers
        bias, post-ops and store
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, g, n, phase, x, y, z
from hlprims.algorithms.conv import DirectStages, direct
from hlprims.algorithms.forms.window import Windowed, windowed
from hlprims.problems.conv import DataPass
from hlprims.problems.scalar import is_light
from hlprims.problems.tensor import ceil_div
from hlprims.schedules import loops, microkernel
from hlprims.schedules.conv.direct import COPY_USES
from hlprims.schedules.conv.planar import PlanarSchedule
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_STEPS
from hlprims.schedules.loops import GUARD, ROUND_UP, Cut, Output
from hlprims.schedules.targets import Target


def read(inputs: Inputs, knobs: PlanarSchedule, problem: DataPass, target: Target) -> Windowed:
    return windowed(inputs, problem, zeros="x", overhang="x")


def nest(
    stages: DirectStages,
    outputs: list[Output],
    knobs: PlanarSchedule,
    problem: DataPass,
    target: Target,
) -> None:
    (out,), conv = outputs, problem.forward
    lane, vector, x_tile, channel, c_tile = hl.vars("lane vector x_tile channel c_tile")
    lanes = target.lanes * problem.phases
    width = knobs.vectors * lanes

    func = out.func.never_partition_all()
    func.split(x, x_tile, vector, width, GUARD).split(vector, vector, lane, lanes)
    func.split(c, c_tile, channel, knobs.channels, GUARD)
    least = 1 if conv.groups > 1 else ceil_div(COPY_USES // 4, knobs.channels)
    cuts = [
        Cut(x_tile, out.extent(4, width), knobs.columns),
        Cut(c_tile, ceil_div(conv.out_channels, knobs.channels), knobs.span, least),
    ]
    grain = TASK_STEPS // (knobs.vectors * knobs.channels * conv.terms)
    bands, spans = loops.split_tasks(func, cuts, out.threads, out.count(0, 2, 3), grain)
    # A loop of length 1 stays out of the fused one, where Halide would think that it varies.
    lengths = {axis: loops.static_extent(out.tensor, axis, conv.dynamic) for axis in (3, 2)}
    single = [loop for loop, axis in ((y, 3), (z, 2)) if lengths[axis] == 1]
    long = [loop for loop, axis in ((y, 3), (z, 2)) if lengths[axis] != 1]
    inner = [lane, vector, channel, x_tile, c_tile, *single]
    loops.parallelize(func, inner, [*bands, *long, *spans, n])
    func.vectorize(lane)
    level = hl.LoopLevel(func, x_tile)
    loops.whole_tiles(stages.accumulator, (x, knobs.vectors * target.lanes))
    if problem.phases == 1 and is_light(problem.post):
        loops.unroll(func, vector, channel)
    else:
        # Each phase is a tile of its own, and the store interleaves them.
        sums = stages.sums.compute_at(level).bound(phase, 0, problem.phases)
        sums.bound_extent(x, knobs.vectors * target.lanes).bound_extent(c, knobs.channels)
        sums.bound_extent(g, 1)
        loops.unroll(sums.reorder(x, c, phase).vectorize(x, target.lanes), x, c, phase)
        level = hl.LoopLevel(sums, phase)

    microkernel.schedule(
        stages.accumulator.compute_at(level).bound_extent(g, 1),
        knobs.tile,
        target.lanes,
        vectors=x,
        broadcasts=[c],
        steps=loops.axes_of(stages.taps),
        unroll=min(knobs.unroll, conv.group_inputs),
    )
    if problem.phases > 1:
        stages.accumulator.update().unroll(stages.taps.y)

    panel = stages.source.compute_at(func, loops.task).align_storage(x, target.lanes)
    panel.split(x, vector, lane, target.lanes, ROUND_UP).vectorize(lane)
    panel.reorder(lane, vector, y, z, c)


DEFINITION = Definition(direct, nest, read)
