"""The loop nest of depthwise convolution with vectors across the channels.

    parallel for each task: a band of pixels by a span of channels
        for each group of `passes` tiles of channels
            copy the band's input, if asked
            for each tile of pixels, along the rows or down the columns, and each pass
                for each row of taps that is not on padding
                    kw x pixels x vectors multiply-adds, in registers
                post-ops and store

A row of taps is unrolled, so an element is loaded once for all the tile's windows that hold it.
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, n, phase, x, y, z
from hlprims.algorithms.depthwise import DepthwiseStages, depthwise
from hlprims.algorithms.forms.window import Windowed, windowed
from hlprims.problems import window as windows
from hlprims.problems.conv import DataPass
from hlprims.problems.scalar import is_light
from hlprims.problems.tensor import ceil_div
from hlprims.schedules import loops
from hlprims.schedules.conv.depthwise import ChannelTile, DepthwiseSchedule, factors_of, operands
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_STEPS
from hlprims.schedules.loops import GUARD, ROUND_UP, SHIFT, Cut, Output
from hlprims.schedules.targets import Target

x_tile, pixel, lane, vector, each_pass = hl.vars("x_tile pixel lane vector pass")


def read(inputs: Inputs, knobs: DepthwiseSchedule, problem: DataPass, target: Target) -> Windowed:
    # Where a row ends only at run time, a test at each tap would cost more than a zero does.
    zeros = "xy" if knobs.copy_input else "x" if "ow" in problem.dynamic else ""
    return windowed(inputs, problem, zeros, overhang=zeros, factors=factors_of(problem))


def nest(
    stages: DepthwiseStages,
    outputs: list[Output],
    knobs: DepthwiseSchedule,
    problem: DataPass,
    target: Target,
) -> None:
    (out,) = outputs
    tile, width = knobs.tile(problem, target), knobs.pixels * problem.phases
    passes = min(knobs.passes, tile.count)
    func = out.func.never_partition_all()
    channels, c_tile = loops.tile_channels(out, tile.channels, tile.lanes)
    func.split(c_tile, c_tile, each_pass, passes, GUARD).split(x, x_tile, pixel, width, GUARD)
    if is_light(problem.post):
        loops.unroll(func, *channels[1:], pixel)

    tiles = loops.static_extent(out.tensor, 4, problem.dynamic, width)
    # A task's copy holds rows that its neighbour's does too.
    least = problem.forward.window[1].extent if knobs.copy_input else 1
    cuts = [
        Cut(y, out.extent(3), knobs.rows, least),
        Cut(c_tile, ceil_div(tile.count, passes), knobs.span),
        Cut(x_tile, out.extent(4, width), knobs.columns, knobs.columns),
    ]
    # An element's load and store count as two more taps.
    grain = TASK_STEPS // (width * tile.vectors * passes * (windows.taps(problem.window) + 2))
    y_bands, spans, x_bands = loops.split_tasks(func, cuts, out.threads, out.count(0, 2), grain)
    bands = [*x_bands, *y_bands, z]
    walk = [y, x_tile] if knobs.walk_down else [x_tile, y]
    tasks = spans + bands if problem.layout == "channels_last" else bands + spans
    loops.parallelize(func, [*channels, pixel, each_pass, *walk, c_tile], [*tasks, n])

    # Give the ends of a row their own code: a smaller tile, and no taps on padding.
    loops.separate_ends(func, x_tile, None if x_bands else tiles)
    stages.sums.compute_at(func, each_pass)
    _accumulate(stages, tile, knobs, problem)
    if knobs.copy_input:
        tail = SHIFT if tile.ragged else ROUND_UP
        if problem.layout == "plain" and tile.lanes % loops.square_side(target) == 0:
            source = loops.transposed(stages.source, c, x, target, tail)
        else:
            source = stages.source.split(c, c, lane, tile.lanes, tail)
            source.reorder(lane, c, x, y, z).vectorize(lane)
        source.compute_at(func, c_tile).reorder_storage(c, x, y, z)


def _accumulate(
    stages: DepthwiseStages, tile: ChannelTile, knobs: DepthwiseSchedule, problem: DataPass
) -> None:
    # The last tile of channels may be short. Its sums then start early, and repeat a few.
    sums = stages.sums.split(c, c, vector, tile.channels, SHIFT if tile.ragged else ROUND_UP)
    sums.split(vector, vector, lane, tile.lanes)
    accumulator = stages.accumulator.compute_at(sums, x)
    update = accumulator.update()
    for stage in (accumulator, update):
        stage.split(c, vector, lane, tile.lanes)
    tail = ROUND_UP if "ow" in problem.dynamic else GUARD
    if tail == ROUND_UP:
        loops.whole_tiles(accumulator, (x, knobs.pixels))
    for stage in (sums, accumulator, update):
        stage.split(x, x, pixel, knobs.pixels, tail).never_partition_all()
        loops.unroll(stage.vectorize(lane), vector, phase, pixel)
    for func in (sums, accumulator):
        func.reorder_storage(c, phase, x, y, z, n).reorder(lane, vector, phase, pixel, x)
        func.bound(phase, 0, problem.phases).bound_storage(x, knobs.pixels)

    kx, ky, kz, member = loops.axes_of(stages.taps)
    if knobs.unroll_columns:
        by_tap, by_pixel = operands(problem, -1, knobs.pixels)
        row = [phase, pixel, kx, vector] if by_tap < by_pixel else [phase, kx, pixel, vector]
        update.unroll(kx)
    else:
        row = [phase, pixel, vector, kx]
    update.reorder(lane, *row, ky, kz, member, x)
    if knobs.unroll_rows:
        update.unroll(ky)


DEFINITION = Definition(depthwise, nest, read)
