"""The loop nests of Winograd convolution.

    parallel for each band of tiles
        copy the band's input, if asked, and transform its patches
        for each tile of output channels
            for each point, block of input channels, and run of tiles
                for each input channel: tiles x vectors multiply-adds, in registers
            for each tile: transform back, bias, post-ops and store

Weights that stay small in memory are transformed into L1: for each block of input channels, a row
of points at a time.

Where bands are too few for the threads, the two inner steps are the parallel ones.
"""

import math

import halide as hl

from hlprims.algorithms.base import Inputs, c, n, x, y, z
from hlprims.algorithms.conv_weights import i, kx, ky, kz, o
from hlprims.algorithms.forms.chunks import chunked
from hlprims.algorithms.forms.tiling import ChunkedTiles, Tiled, Transform, a, b, t
from hlprims.algorithms.forms.window import windowed
from hlprims.algorithms.winograd import (
    FilterStages,
    WinogradStages,
    WinogradWeightsStages,
    filters,
    weights,
    winograd,
)
from hlprims.problems.conv import Conv, ConvBackwardWeights, DataPass
from hlprims.problems.scalar import is_light
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.problems.winograd import FilterTransform, by_phase, factors_for
from hlprims.schedules import loops, microkernel
from hlprims.schedules.conv.nests import weights as conv_weights
from hlprims.schedules.conv.nests import winograd_fallback
from hlprims.schedules.conv.nests.direct import store_from_buffer
from hlprims.schedules.conv.winograd import (
    FilterSchedule,
    WinogradSchedule,
)
from hlprims.schedules.conv.winograd_weights import WinogradWeightsSchedule
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import largest_divisor
from hlprims.schedules.loops import GUARD, ROUND_UP, Output
from hlprims.schedules.targets import Target

lane, vector, x_in, y_in, t_run, t_in = hl.vars("lane vector x_in y_in t_run t_in")


def read(inputs: Inputs, knobs: WinogradSchedule, problem: DataPass, target: Target) -> Tiled:
    padded = windowed(inputs, problem, "xy", overhang="xy", factors=factors_for(problem.dtype))
    transform = knobs.filter_transform(problem)
    weights = filters(transform, inputs) if knobs.transform_weights else None
    return Tiled(
        **vars(padded),
        tile=(knobs.width, knobs.height),
        most_columns=knobs.columns,
        depth=knobs.depth,
        is_copied=knobs.copy_input,
        filter=weights.filter if weights else None,
        filter_taps=weights.taps if weights else None,
        matrices=transform.matrices,
        falls_back=knobs.fallback,
    )


def read_weights(
    inputs: Inputs, knobs: WinogradWeightsSchedule, conv: ConvBackwardWeights, target: Target
) -> ChunkedTiles:
    padded, tile = windowed(inputs, conv, zeros="xy", overhang="xy"), (knobs.width, knobs.height)
    return ChunkedTiles(
        **vars(chunked(padded, *knobs.cuts(knobs.grid(conv)[0]), tile=tile)), tile=tile
    )


def nest(
    stages: WinogradStages,
    outputs: list[Output],
    knobs: WinogradSchedule,
    problem: DataPass,
    target: Target,
) -> None:
    (out,), conv = outputs, problem.forward
    func, step = out.func.never_partition_all(), knobs.channel_step(conv, target)
    x_band, y_band, n_band = hl.vars("x_band y_band n_band")
    func.split(x, x_band, x, stages.columns * knobs.width, GUARD)
    func.split(y, y_band, y, knobs.rows * knobs.height, GUARD)
    func.split(n, n_band, n, knobs.images, GUARD)

    if knobs.stores_tiles(conv, target) and is_light(problem.post):
        channels, c_tile = loops.tile_channels(out, step, target.lanes)
        inner = _tile_by_tile(func, stages.tile, channels, GUARD, target)
    else:
        inner, c_tile = store_from_buffer(out, step, conv, target)
        sums = stages.sums.compute_at(func, n).reorder_storage(c, x, y).never_partition_all()
        sums.align_bounds(x, knobs.width).align_bounds(y, knobs.height)
        sums.split(c, vector, lane, target.lanes, ROUND_UP).vectorize(lane)
        sums.reorder(*_tile_by_tile(sums, stages.tile, [lane, vector], ROUND_UP, target))
    loops.parallelize(func, [*inner, z, n, c_tile], [x_band, y_band, n_band])
    func.parallel(c_tile)
    if knobs.shared:
        func.serial(loops.task)

    pack = factors_for(conv.dtype).pack
    _multiply(stages, func, c_tile, knobs, conv, target)
    patch = stages.patch.whole.compute_at(func, loops.task).parallel(t, 2, GUARD)
    patch.align_storage(c, pack * _odd_lines(ceil_div(by_phase(conv).in_channels, pack)))
    band, lanes = hl.LoopLevel(func, loops.task), target.lanes
    if knobs.copy_input:
        _in_registers(stages.patch, c, lanes, ROUND_UP)
        _copy_input(stages.source, band, conv, target)
    else:
        lanes = conv_weights.copy_lanes(conv.in_channels, conv, target)
        is_long = conv.layout == "channels_last" and conv.in_channels % (lanes * pack) == 0
        _in_registers(stages.patch, c, lanes * pack if is_long else lanes, GUARD)
    if stages.fallback:
        count = by_phase(conv).in_channels
        lanes = lanes if count >= lanes else math.gcd(count, lanes)
        winograd_fallback.screen(stages.fallback.screen, band, lanes, knobs.shared)
        winograd_fallback.direct(stages.fallback, stages.product, lanes, knobs, target)


def filters_nest(
    stages: FilterStages,
    outputs: list[Output],
    _: FilterSchedule,
    problem: FilterTransform,
    target: Target,
) -> None:
    (out,) = outputs
    func, (_, o_tile), i_run = out.func.never_partition_all(), out.digits[o.name()], hl.Var("i_run")
    *pack, step = out.digits[i.name()]
    func.split(o, o, lane, target.lanes).split(step, i_run, step, 32, GUARD).vectorize(lane)
    loops.unroll(func, *pack, a, b)
    loops.parallelize(func, [lane, *pack, a, b, o, step], [i_run, o_tile])
    _half(stages.filter, func, o, o, target.lanes)


def weights_nest(
    stages: WinogradWeightsStages,
    outputs: list[Output],
    knobs: WinogradWeightsSchedule,
    conv: ConvBackwardWeights,
    target: Target,
) -> None:
    """The direct nest, in which the transforms take the place of the copies."""
    dw, db = outputs
    conv_weights.distribute(stages.total, dw, [kx, ky, kz, i], knobs, conv, target)
    loops.unroll(dw.func, kx, ky)
    _half(stages.filter, dw.func, i, i, min(target.lanes, conv.in_channels))

    # Points go outside the tiles of channels, so that one point's panel stays in L1.
    order = [conv_weights.narrow_tile, kx, ky, kz, conv_weights.wide_tile]
    chunk = conv_weights.accumulate(stages, order, 1, knobs, target)
    sides = [
        (stages.patch, i, conv.in_channels, conv_weights.wide_tile, knobs.tile(target)[0]),
        (stages.tile, o, conv.out_channels, chunk, knobs.spans(conv, target)[1]),
    ]
    for transform, axis, count, level, held in sides:
        transform.whole.compute_at(stages.total.running, level)
        _in_registers(transform, axis, conv_weights.copy_lanes(count, conv, target), ROUND_UP)
        transform.whole.align_storage(axis, _odd_lines(held))
    conv_weights.bias_gradient(stages.bias, db, conv, target)


def _multiply(
    stages: WinogradStages,
    out: hl.Func,
    c_tile: hl.Var,
    knobs: WinogradSchedule,
    conv: Conv,
    target: Target,
) -> None:
    """At each point, a matrix product of the band's patches with the weights."""
    product, c_run = stages.product.compute_at(out, c_tile), hl.Var("c_run")
    product.align_storage(c, _odd_lines(knobs.channels(target)))
    loops.whole_tiles(product, (c, knobs.channels(target)), (t, knobs.tiles))
    last, blocks = product, []
    if by_phase(conv).in_channels > knobs.depth:
        product.vectorize(c, target.lanes, ROUND_UP)
        last, blocks = product.update(), [stages.blocks.x]
    last.split(c, c_run, vector, knobs.channels(target), ROUND_UP).never_partition_all()
    last.split(vector, vector, lane, target.lanes).split(t, t_run, t_in, knobs.tiles, ROUND_UP)
    last.reorder(
        lane, vector, t_in, t_run, *([a, b, *blocks] if stages.filter else [*blocks, a, b]), c_run
    )
    if stages.filter:
        last.unroll(b)
        row = stages.filter.whole.compute_at(product, b).reorder_storage(o, i, a, b)
        row.split(o, vector, lane, target.lanes).reorder(lane, a, vector, i).never_partition_all()
        loops.unroll(row.bound_extent(o, knobs.channels(target)).vectorize(lane), a, vector)
        half = stages.filter.half.compute_at(row, vector).bound_extent(o, target.lanes)
        half.vectorize(o).unroll(a)
    loops.unroll(last.vectorize(lane), vector, t_in)

    tile, pack = knobs.tile(conv), hl.RVar("pack")
    stages.accumulator.update().split(stages.channels.x, stages.channels.x, pack, tile.pack)
    microkernel.schedule(
        stages.accumulator.compute_at(product, t_run),
        tile,
        target.lanes,
        vectors=c,
        broadcasts=[t],
        steps=[stages.channels.x],
        unroll=knobs.unroll,
        pack=pack,
        prefetch=(stages.weights, 2 * knobs.depth // tile.pack)
        if knobs.prefetch and not stages.filter
        else None,
    )


def _copy_input(source: hl.Func, level: hl.LoopLevel, conv: Conv, target: Target) -> None:
    channels = round_up(by_phase(conv).in_channels, target.lanes)
    if conv.layout == "plain" and conv.in_channels >= target.lanes:
        copy = loops.transposed(source, c, x, target)
    else:
        # A first layer has so few channels that they are moved one at a time.
        lanes = math.gcd(conv.in_channels, target.lanes)
        copy = source.split(c, c, lane, lanes).vectorize(lane)
        copy.unroll(c, largest_divisor(channels // lanes, 64), ROUND_UP)
    copy.compute_at(level).bound(c, 0, channels)


def _tile_by_tile(
    func: hl.Func, tile: Transform, channels: list[hl.Var], tail: hl.TailStrategy, target: Target
) -> list[hl.Var]:
    """Finish one vector of channels for a whole tile at a time. Return the loops."""
    width, height = tile.size
    func.split(x, x, x_in, width, tail).split(y, y, y_in, height, tail)
    _half(tile, func.unroll(x_in).unroll(y_in), channels[1], c, target.lanes)
    return [channels[0], x_in, y_in, *channels[1:], x, y]


def _in_registers(transform: Transform, axis: hl.Var, lanes: int, tail: hl.TailStrategy) -> None:
    """Transform one vector of channels for a whole grid at a time."""
    whole = transform.whole.split(axis, vector, lane, lanes, tail).reorder(lane, a, b, vector)
    whole.bound(a, 0, transform.size[0]).bound(b, 0, transform.size[1])
    loops.unroll(whole.vectorize(lane).never_partition_all(), a, b)
    _half(transform, whole, vector, axis, lanes)


def _half(transform: Transform, host: hl.Func, level: hl.Var, axis: hl.Var, lanes: int) -> None:
    half = transform.half.compute_at(host, level).bound(b, 0, transform.size[1])
    half.reorder(axis, b, a).vectorize(axis, lanes, GUARD).never_partition_all()
    loops.unroll(half, a, b)


def _odd_lines(channels: int) -> int:
    """Return a row of an odd number of cache lines, so that rows fall on all of a cache's sets."""
    return round_up(channels, 16) | 16


DEFINITION = Definition(winograd, nest, read)
FILTERS = Definition(filters, filters_nest)
WEIGHTS = Definition(weights, weights_nest, read_weights)
