"""The loop nest of depthwise convolution with vectors across the channels.

    parallel for each task: a band of pixels by a span of channels
        for each group of `passes` tiles of channels
            copy the band's input, if asked
            for each tile of pixels, along the rows or down the columns, and each pass
                with a ring, copy the rows of input that the tile above did not need
                for each row of taps that is not on padding
                    kw x pixels x vectors multiply-adds, in registers
                post-ops and store

A row of taps is unrolled, so an element is loaded once for all the tile's windows that hold it.
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, n, phase, x, y, z
from hlprims.algorithms.depthwise import DepthwiseStages, depthwise
from hlprims.algorithms.forms import tap_packs
from hlprims.algorithms.forms.window import Windowed, windowed
from hlprims.problems import window as windows
from hlprims.problems.conv import DataPass
from hlprims.problems.scalar import is_light
from hlprims.problems.tensor import ceil_div
from hlprims.schedules import loops
from hlprims.schedules.conv.depthwise import ChannelTile, DepthwiseSchedule, operands
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_STEPS, largest_divisor
from hlprims.schedules.loops import GUARD, ROUND_UP, SHIFT, Cut, Output
from hlprims.schedules.targets import Target

x_tile, pixel, lane, vector, each_pass = hl.vars("x_tile pixel lane vector pass")


def read(inputs: Inputs, knobs: DepthwiseSchedule, problem: DataPass, target: Target) -> Windowed:
    # Where a row ends only at run time, a test at each tap would cost more than a zero does.
    zeros = "xy" if knobs.copy_input else "x" if "ow" in problem.dynamic else ""
    zeros, overhang = ("xyz", "x") if knobs.ring else (zeros, zeros)
    return windowed(inputs, problem, zeros, "", overhang, knobs.factors(problem, target))


def nest(
    stages: DepthwiseStages,
    outputs: list[Output],
    knobs: DepthwiseSchedule,
    problem: DataPass,
    target: Target,
) -> None:
    (out,) = outputs
    tile, width = knobs.tile(problem, target), knobs.pixels * problem.phases
    # A ring is filled for all its passes, so the last group must be whole.
    passes = (largest_divisor if knobs.ring else min)(tile.count, knobs.passes)
    func = out.func.never_partition_all()
    channels, c_tile = loops.tile_channels(out, tile.channels, tile.lanes)
    func.split(c_tile, c_tile, each_pass, passes, GUARD).split(x, x_tile, pixel, width, GUARD)
    if is_light(problem.post):
        loops.unroll(func, *channels[1:], pixel)

    tiles = loops.static_extent(out.tensor, 4, problem.dynamic, width)
    # A task's copy holds rows that its neighbour's does too.
    least = problem.forward.window[1].extent if knobs.copy_input or knobs.ring else 1
    cuts = [
        Cut(y, out.extent(3), knobs.rows, least),
        Cut(c_tile, ceil_div(tile.count, passes), knobs.span),
        Cut(x_tile, out.extent(4, width), knobs.columns, knobs.columns),
    ]
    # An element's load and store count as two more taps.
    grain = TASK_STEPS // (width * tile.vectors * passes * (windows.taps(problem.window) + 2))
    y_bands, spans, x_bands = loops.split_tasks(func, cuts, out.threads, out.count(0, 2), grain)
    bands = [*x_bands, *y_bands, z]
    walk = [y, x_tile] if knobs.walk_down or knobs.ring else [x_tile, y]
    tasks = spans + bands if problem.layout == "channels_last" else bands + spans
    loops.parallelize(func, [*channels, pixel, each_pass, *walk, c_tile], [*tasks, n])

    # Give the ends of a row their own code: a smaller tile, and no taps on padding.
    loops.separate_ends(func, x_tile, None if x_bands else tiles)
    stages.sums.compute_at(func, each_pass)
    pack = knobs.factors(problem, target).pack
    _accumulate(stages, tile, knobs, problem, pack)
    if knobs.ring:
        _fill_ring(stages, func, tile, knobs, problem, pack)
    elif knobs.copy_input:
        tail = SHIFT if tile.ragged else ROUND_UP
        if problem.layout == "plain" and tile.lanes % loops.square_side(target) == 0:
            source = loops.transposed(stages.source, c, x, target, tail)
        else:
            source = _by_vectors(stages.source, tile).reorder(lane, vector, c, x, y, z)
        source.compute_at(func, c_tile).reorder_storage(c, x, y, z)


def _by_vectors(func: hl.Func, tile: ChannelTile, pack: int = 1) -> hl.Func:
    """The last tile of channels may be short. It then starts early, and repeats a few."""
    func.split(c, c, vector, tile.channels * pack, SHIFT if tile.ragged else ROUND_UP)
    return func.split(vector, vector, lane, tile.lanes * pack).vectorize(lane)


def _fill_ring(
    stages: DepthwiseStages,
    out: hl.Func,
    tile: ChannelTile,
    knobs: DepthwiseSchedule,
    problem: DataPass,
    pack: int,
) -> None:
    _, height, row = problem.window
    columns = (
        tap_packs.words_under(row, pack, knobs.pixels) if pack > 1 else row.reach(knobs.pixels)
    )
    ring = stages.source.compute_at(out, y).reorder_storage(c, x, y, z).never_partition_all()
    if height.extent > height.stride:  # Otherwise no row serves two windows.
        ring.store_at(out, x_tile).fold_storage(y, height.extent)
    ring.align_bounds(c, pack).bound_extent(x, columns)
    _by_vectors(ring, tile, pack).reorder(lane, x, vector, c, y, z)
    if knobs.unroll_columns:
        ring.unroll(x)
    if stages.offsets:
        offsets, term = stages.offsets.compute_root(), stages.taps.w
        for stage in (offsets, offsets.update()):
            stage.split(c, c, lane, tile.lanes, GUARD).vectorize(lane)
        offsets.update().reorder(term, lane, stages.taps.x).atomic().vectorize(term)


def _accumulate(
    stages: DepthwiseStages,
    tile: ChannelTile,
    knobs: DepthwiseSchedule,
    problem: DataPass,
    pack: int,
) -> None:
    sums = _by_vectors(stages.sums, tile)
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

    kx, ky, kz, m = loops.axes_of(stages.taps)
    if knobs.unroll_columns:
        by_tap, by_pixel = operands(problem, -1, knobs.pixels)
        row = [phase, pixel, kx, vector] if by_tap < by_pixel else [phase, kx, pixel, vector]
        update.unroll(kx)
    else:
        row = [phase, pixel, vector, kx]
    if pack > 1:
        update.reorder(m, lane, *row, ky, kz, x).atomic().vectorize(m)
    else:
        update.reorder(lane, *row, ky, kz, m, x)
    if knobs.unroll_rows:
        update.unroll(ky)


DEFINITION = Definition(depthwise, nest, read)
