"""The loop nests of Winograd convolution.

    parallel for each band of tiles
        copy the band's input, if asked, and transform its patches
        for each tile of output channels
            for each point, block of input channels, and run of tiles
                for each input channel: tiles x vectors multiply-adds, in registers
            for each tile: transform back, bias, post-ops and store

Weights that stay small in memory are transformed into L1: for each block of input channels, a row
of points at a time.

Where bands may be too few to go round, the threads can share one. They divide its patches, and
then its tiles of channels. If those do not go round either, they divide the products of all the
channels by their points, and then the tiles that are transformed back. The count of threads
chooses among the three at run time, by the lengths of nested parallel loops.
"""

import math

import halide as hl

from hlprims.algorithms.base import Inputs, Size, c, ceil_div, n, x, y, z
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
from hlprims.problems.tensor import round_up
from hlprims.problems.winograd import FilterTransform, by_phase, factors_for
from hlprims.schedules import loops, microkernel, row_scales
from hlprims.schedules.conv.nests import weights as conv_weights
from hlprims.schedules.conv.nests import winograd_fallback
from hlprims.schedules.conv.nests.direct import channels_from_buffer, pixels_from_buffer
from hlprims.schedules.conv.nests.prefetch import next_block
from hlprims.schedules.conv.winograd import (
    BAND_TILES,
    MAX_BAND,
    FilterSchedule,
    WinogradSchedule,
)
from hlprims.schedules.conv.winograd_weights import WinogradWeightsSchedule
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import LINE, largest_divisor
from hlprims.schedules.loops import GUARD, ROUND_UP, Cut, Output
from hlprims.schedules.targets import Target

lane, vector, x_in, y_in, t_run, t_in = hl.vars("lane vector x_in y_in t_run t_in")
c_span, turns, finish, part, share, one_patch = hl.vars("c_span turns finish part share one_patch")

FILTER_RUN = 32
"""The input channels in a task that transforms weights."""
MAX_MOVES = 64
"""Unrolling more of a pixel's copy only lengthens the compile."""
FEW_TASKS = 32
"""Fewer than so many do not go round many threads."""
PATCH_VECTORS = 8
"""The vectors of a patch whose transform is worth handing out."""
FALLBACK_PAIRS = 128 * 128
"""The pairs of channels from which the threads divide the unsafe tiles of a shared band."""


def read(inputs: Inputs, knobs: WinogradSchedule, problem: DataPass, target: Target) -> Tiled:
    factors = factors_for(problem.dtype, problem.rounded_to)
    padded = windowed(inputs, problem, "xy", overhang="xy", factors=factors)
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
    is_direct = knobs.stores_tiles(conv, target) and is_light(problem.post)
    if is_direct:
        channels, c_tile = loops.tile_channels(out, step, target.lanes)
    else:
        channels, c_tile = channels_from_buffer(out, step, conv, target)
    bands, in_turn = _split_tasks(out, stages, c_tile, knobs, conv, target)

    # The threads finish a shared band in rows of tiles, or in parts of those if they are few.
    parts = ceil_div(FEW_TASKS, knobs.rows * ceil_div(conv.out_channels, step)) * knobs.shared
    tiles = max(ceil_div(knobs.columns, max(parts, 1)), PATCH_VECTORS // knobs.vectors)
    x_parts = [part] if tiles < knobs.columns else []
    for each in x_parts:
        func.split(x, each, x, tiles * knobs.width, GUARD)
    if is_direct:
        *inner, y_tile = _tile_by_tile(func, stages.tile, channels, GUARD, target)
    else:
        inner, y_tile = pixels_from_buffer(out, channels, conv, target), hl.Var("y_tile")
        func.split(y, y_tile, y, knobs.height, GUARD)
        sums = stages.sums.compute_at(func, finish if knobs.shared else y_tile)
        sums.reorder_storage(c, x, y).bound_storage(c, step).bound_storage(y, knobs.height)
        sums.never_partition_all()
        sums.align_bounds(x, knobs.width).align_bounds(y, knobs.height)
        sums.split(c, vector, lane, target.lanes, ROUND_UP).vectorize(lane)
        sums.reorder(*_tile_by_tile(sums, stages.tile, [lane, vector], ROUND_UP, target))
    if knobs.shared:
        loops.parallelize(func, [*inner, *x_parts, y_tile, c_tile, z, n, c_span], bands)
        func.serial(loops.task).split(loops.task, turns, loops.task, in_turn, GUARD).parallel(turns)
        loops.side_by_side(func.parallel(c_span), [*x_parts, y_tile, c_tile], finish)
    else:
        loops.parallelize(func, [*inner, y_tile, z, n, c_tile], [c_span, *bands])

    _multiply(
        stages,
        hl.LoopLevel(func, c_span if knobs.shared else c_tile),
        out.threads,
        knobs,
        conv,
        target,
    )
    patch, pack = stages.patch.whole, factors_for(conv.dtype).pack
    patch.align_storage(c, pack * _odd_lines(ceil_div(by_phase(conv).in_channels, pack)))
    held = _round_patches(stages, target) if stages.rows else patch
    held.compute_at(func, loops.task)
    band, lanes = hl.LoopLevel(func, loops.task), target.lanes
    if knobs.copy_input:
        _in_registers(stages.patch, c, lanes, ROUND_UP)
        copy = _copy_input(stages.source, band, conv, target)
        if knobs.shared:
            copy.parallel(y)
    else:
        lanes = conv_weights.copy_lanes(conv.in_channels, conv, target)
        is_long = conv.layout == "channels_last" and conv.in_channels % (lanes * pack) == 0
        _in_registers(stages.patch, c, lanes * pack if is_long else lanes, GUARD)
    if knobs.shared:
        # A task is a few tiles of few channels, or some of the channels where the tiles are few.
        count = ceil_div(by_phase(conv).in_channels, target.lanes * pack)
        if held is patch and knobs.columns * knobs.rows < FEW_TASKS and count >= 2 * PATCH_VECTORS:
            patch.split(vector, part, vector, PATCH_VECTORS, GUARD)
            loops.side_by_side(patch, [part, t], share)
        else:
            held.parallel(t, ceil_div(PATCH_VECTORS, count), GUARD)
    if stages.rows:
        patch.compute_at(held, one_patch)
    if stages.fallback:
        count = by_phase(conv).in_channels
        lanes = lanes if count >= lanes else math.gcd(count, lanes)
        winograd_fallback.screen(stages.fallback.screen, band, lanes, knobs.shared)
        # Waiting for all the threads costs a small layer more than its rare unsafe tiles do.
        is_long_run = knobs.shared and count * conv.out_channels >= FALLBACK_PAIRS
        winograd_fallback.direct(stages.fallback, stages.product, lanes, is_long_run, knobs, target)


def _round_patches(stages: WinogradStages, target: Target) -> hl.Func:
    """Round the points of each patch just after its transform, while they are in cache."""
    assert stages.rows
    integers, (width, height) = row_scales.round_along(stages.rows, target), stages.patch.size
    integers.bound(a, 0, width).bound(b, 0, height).split(t, t, one_patch, 1)
    row_scales.along(stages.rows, hl.LoopLevel(integers, one_patch), a, target, width)
    return integers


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
    func.split(o, o, lane, target.lanes).vectorize(lane)
    if stages.rows:
        # A scale needs all the input channels, so those of a vector are transformed first.
        loops.parallelize(func.unroll(*pack), [lane, *pack, step, a, b, o], [o_tile])
        stages.filter.whole.compute_at(func, o)
        _in_registers(stages.filter, o, target.lanes, ROUND_UP)
        row_scales.across(stages.rows, hl.LoopLevel(func, o), o, target)
        return
    loops.unroll(func.split(step, i_run, step, FILTER_RUN, GUARD), *pack, a, b)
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


def _split_tasks(
    out: Output,
    stages: WinogradStages,
    c_tile: hl.Var,
    knobs: WinogradSchedule,
    conv: Conv,
    target: Target,
) -> tuple[list[hl.Var], Size]:
    """Cut the channels into `c_span`s, and the pixels into bands.

    Return the loops over the bands, and how many of them take their turns within one task.
    """
    func, threads, x_band = out.func, out.threads, hl.Var("x_band")
    tiles = ceil_div(conv.out_channels, knobs.channel_step(conv, target))
    func.split(x, x_band, x, stages.columns * knobs.width, GUARD)
    strips, rows = out.extent(4, knobs.columns * knobs.width), out.extent(3, knobs.height)
    if not knobs.shared:
        # Each band reads all the weights, and fills up its last register tile, so bands stay few.
        cuts = [Cut(n, out.extent(0), knobs.images), Cut(y, rows, knobs.rows, unit=knobs.height)]
        images, bands = loops.split_tasks(func, cuts, threads, strips, each=3)
        # Each span transforms the patches again, which is worth it only to threads that would idle.
        parts = loops.larger(threads // (strips * rows * out.extent(0)), 1)
        func.split(c_tile, c_span, c_tile, ceil_div(tiles, parts) if tiles > 1 else 1, GUARD)
        return [x_band, *bands, *images], 1

    # A parallel loop of one task leaves the threads to the loops inside it.
    bands_down = ceil_div(rows, knobs.rows)
    count = strips * bands_down * out.extent(0, knobs.images)
    # A thread that has bands of its own fetches all the weights, which takes tiles to repay.
    repays = 3 * count * knobs.band() > BAND_TILES * threads
    by_bands = (threads < 2) | (_go_round(count, threads) & repays)
    by_spans = by_bands | _go_round(tiles, threads)
    # Each step of a shared band ends with a wait for all the threads, so small bands become one.
    held = 4 * math.prod(stages.patch.size) * (by_phase(conv).in_channels + conv.out_channels)
    height = knobs.rows * loops.smaller(
        bands_down, max(target.l2_bytes // (held * knobs.band()), 1)
    )
    is_apart, in_turn = by_spans, count
    if knobs.images == 1 and 2 * knobs.band() > BAND_TILES:
        # Shared patches and products pass between cores, so a few threads had better cut the rows.
        even = loops.smaller(ceil_div(rows, threads), knobs.rows)
        by_rows = _go_round(rows, threads) & (2 * even * knobs.columns >= BAND_TILES)
        height, is_apart = loops.choose(by_rows, even, height), by_spans | by_rows
        in_turn = loops.choose(by_rows, 1, count)
    y_band, n_band = hl.vars("y_band n_band")
    func.split(c_tile, c_span, c_tile, loops.choose(is_apart, 1, tiles), GUARD)
    func.split(y, y_band, y, loops.choose(by_spans, knobs.rows, height) * knobs.height, GUARD)
    func.split(n, n_band, n, knobs.images, GUARD)
    return [x_band, y_band, n_band], loops.choose(
        by_bands, 1, loops.choose(by_spans, count, in_turn)
    )


def _go_round(tasks: Size, threads: Size) -> bool | hl.Expr:
    """Whether so many equal tasks leave the threads idle for under a fifth of the time."""
    return 4 * ceil_div(tasks, threads) * threads < 5 * tasks


def _multiply(
    stages: WinogradStages,
    level: hl.LoopLevel,
    threads: Size,
    knobs: WinogradSchedule,
    conv: Conv,
    target: Target,
) -> None:
    """At each point, a matrix product of the band's patches with the weights."""
    product, c_run = stages.product.compute_at(level), hl.Var("c_run")
    product.align_storage(c, _odd_lines(knobs.channels(target)))
    loops.whole_tiles(product, (c, knobs.channels(target)), (t, knobs.tiles))
    product.bound(a, 0, stages.patch.size[0]).bound(b, 0, stages.patch.size[1])
    last, blocks = product, []
    if by_phase(conv).in_channels > knobs.depth:
        if knobs.shared:
            # The thread that clears a point is as a rule the one that adds to it.
            product.split(c, c_run, c, knobs.channels(target), ROUND_UP).reorder(c, t, a, b, c_run)
            loops.side_by_side(product, [a, b, c_run], share)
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
    if knobs.shared:
        if stages.filter:
            # Points share the transform of their weights, so tiles are divided, and repeat it.
            runs = ceil_div(knobs.columns * knobs.rows, knobs.tiles)
            parts = loops.larger(threads // ceil_div(conv.out_channels, knobs.channels(target)), 1)
            size = loops.choose(parts > 1, ceil_div(runs, parts), MAX_BAND)
            last.split(t_run, part, t_run, size, GUARD).reorder(t_run, a, b, *blocks, part, c_run)
        loops.side_by_side(last, [*([part] if stages.filter else [a, b]), c_run], share)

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
        target=target,
        prefetch=stages.prefetch,
    )


def _copy_input(source: hl.Func, level: hl.LoopLevel, conv: Conv, target: Target) -> hl.Func:
    channels = round_up(by_phase(conv).in_channels, target.lanes)
    if conv.layout == "plain" and conv.in_channels >= target.lanes:
        copy = loops.transposed(source, c, x, target)
    else:
        # A first layer has so few channels that they are moved one at a time.
        lanes = math.gcd(conv.in_channels, target.lanes)
        copy = source.split(c, c, lane, lanes).vectorize(lane)
        copy.unroll(c, largest_divisor(channels // lanes, MAX_MOVES), ROUND_UP)
    return copy.compute_at(level).bound(c, 0, channels)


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
    return round_up(channels, LINE) | LINE


DEFINITION = Definition(winograd, nest, read, next_block)
FILTERS = Definition(filters, filters_nest)
WEIGHTS = Definition(weights, weights_nest, read_weights)
