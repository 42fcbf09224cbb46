"""The loop nest of the gradient for a convolution's weights.

parallel for each task: a span of input channels by one of output channels, and a split of the sum
    for each chunk of pixels in the split
        copy the chunk of the side that is broadcast, if asked
        for each tile of the side that is vectors
            copy that tile's chunk into a panel, if asked
            for each tile of the other side, and tap
                for each pixel: vectors x channels multiply-adds, in registers
                add the tile to the task's running sums
add up the splits, if there are several

With `stores_tiles`, a sum that is only one chunk goes from the registers straight to the result.
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, g, n, x, y, z
from hlprims.algorithms.conv_weights import BiasStages, WeightsStages, direct, i, kx, ky, kz, o
from hlprims.algorithms.forms.chunks import CHUNK, SPLIT, Chunked, Total, chunked
from hlprims.algorithms.forms.window import windowed
from hlprims.problems.conv import ConvBackwardWeights, ConvGeometry, channel_run
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div
from hlprims.schedules import loops, microkernel
from hlprims.schedules.conv.weights import ConvWeightsSchedule, WeightTiles
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import LINE
from hlprims.schedules.loops import GUARD, ROUND_UP, Output, axes_of
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

lane, vector, channel, wide_tile, narrow_tile = hl.vars("lane vector channel wide_tile narrow_tile")
i_span, o_span, tap = hl.vars("i_span o_span tap")


def read(
    inputs: Inputs, knobs: ConvWeightsSchedule, conv: ConvBackwardWeights, target: Target
) -> Chunked:
    # A tile of one tap skips the columns of padding, but a copy of whole rows still needs zeros.
    taps = knobs.columns_in_tile(conv)
    is_one_tap = taps == 1 and not knobs.along_taps
    zeros, skips = "x" if knobs.copy_input or not is_one_tap else "", "x" if is_one_tap else ""
    overhangs = knobs.along_taps or conv.window[-1].kernel % taps or _transposes(conv)
    overhang = "x" if overhangs and zeros else ""
    cuts = knobs.cuts(conv.window[-2].out)
    is_overread = _transposes(conv) and knobs.copy_errors
    window = windowed(inputs, conv, zeros, skips, overhang)
    return chunked(window, *cuts, is_overread=is_overread, has_shortcut=knobs.stores_tiles)


def nest(
    stages: WeightsStages,
    outputs: list[Output],
    knobs: ConvWeightsSchedule,
    conv: ConvBackwardWeights,
    target: Target,
) -> None:
    dw, db = outputs
    running, taps = stages.total.running, [kx, ky, kz]
    stored = [i, *taps] if conv.filter_layout == "channels_last" else [*taps, i]
    distribute(stages.total, dw, stored, knobs, conv, target)
    if knobs.stores_tiles:
        _store_tiles(stages, dw.func, knobs, conv, target)
    order = (
        [narrow_tile, wide_tile, ky, kz, i] if knobs.along_taps else [*taps, narrow_tile, wide_tile]
    )
    chunk = accumulate(stages, order, knobs.columns_in_tile(conv), knobs, target)

    (wide, panel, copy_wide), (narrow, rows, copy_narrow) = _operands(stages, knobs)
    if copy_wide and knobs.along_taps:
        panel.compute_at(running, i).reorder_storage(x, i).reorder(x, i).vectorize(
            x, target.lanes, GUARD
        )
    elif copy_wide:
        _copy(panel, wide, conv, target).compute_at(running, wide_tile)
    if copy_narrow:
        rows = _copy(rows, narrow, conv, target).compute_at(running, chunk)
        _spread(rows, narrow, knobs, conv, target)
    bias_gradient(stages.bias, db, conv, target)


def accumulate(
    stages: WeightsStages,
    order: list[hl.Var],
    taps: int,
    knobs: WeightTiles,
    target: Target,
) -> hl.RVar:
    """Add each chunk to the running sums, in tiles of `taps` columns that are visited in `order`.

    Return the innermost loop over chunks.
    """
    wide, narrow = _sides(knobs)
    other = i if wide is kx else kx
    running, chunks = stages.total.running, axes_of(stages.total.chunks)
    tile = (wide, knobs.vectors * target.lanes), (narrow, knobs.channels), (other, taps)
    loops.whole_tiles(running, *tile).reorder_storage(wide, narrow).reorder(wide, narrow)
    running.vectorize(wide, target.lanes, ROUND_UP)
    update = running.update().split(wide, wide_tile, vector, knobs.vectors * target.lanes, ROUND_UP)
    update.split(narrow, narrow_tile, channel, knobs.channels, ROUND_UP)
    update.split(vector, vector, lane, target.lanes).vectorize(lane).never_partition_all()
    update.split(other, other, tap, taps, ROUND_UP).reorder(
        lane, vector, channel, tap, *order, *chunks, g
    )
    loops.unroll(update, vector, channel, tap)

    microkernel.schedule(
        one_chunk(stages.accumulator).compute_at(running, order[0]).bound_extent(other, taps),
        Tile(knobs.channels * taps, knobs.vectors),
        target.lanes,
        vectors=wide,
        broadcasts=[narrow, other],
        steps=axes_of(stages.pixels),
    )
    return chunks[0]


def distribute(
    total: Total,
    dw: Output,
    order: list[hl.Var],
    knobs: WeightTiles,
    conv: ConvBackwardWeights,
    target: Target,
) -> None:
    """Give each task its running sums, and store each filter of them in `order`."""
    inputs, outputs = knobs.spans(conv, target)
    out = dw.func.split(i, i_span, i, inputs, GUARD).never_partition_all()
    out.split(o, o_span, o, conv.group_outputs if conv.groups > 1 else outputs, GUARD)
    along, length = (kx, conv.window[-1].kernel) if knobs.wide == "kx" else (i, conv.group_inputs)
    out.split(along, along, lane, min(target.lanes, length), GUARD).vectorize(lane)
    inner = [*order, o]
    if total.is_single is not None:
        out.split(i, wide_tile, vector, knobs.vectors, GUARD).unroll(vector)
        out.split(o, narrow_tile, channel, knobs.channels, GUARD).unroll(channel)
        # Tiles follow the rows of dw, so that the CPU fetches the lines that they store to.
        inner = [vector, channel, wide_tile, narrow_tile, kx, ky, kz]
    loops.parallelize(out, [lane, *inner], [i_span, o_span])
    if knobs.shares * knobs.lots == 1:
        total.running.compute_at(out, loops.task)
        return
    subtotal = total.subtotal.compute_root().never_partition_all()
    subtotal.split(i, i_span, i, inputs, GUARD).split(o, o_span, o, outputs, GUARD)
    wide, narrow = _sides(knobs)
    subtotal.reorder_storage(wide, narrow).split(wide, wide, lane, target.lanes, GUARD)
    loops.parallelize(
        subtotal, [lane, wide, narrow, i if wide is kx else kx, ky, kz], [i_span, o_span, g, *SPLIT]
    )
    total.running.compute_at(subtotal.vectorize(lane), loops.task)

    merged = total.merged.compute_at(out, loops.task).reorder_storage(wide, narrow)
    for stage in (merged, merged.update()):
        stage.reorder(wide, narrow).vectorize(wide, target.lanes, GUARD)


def _store_tiles(
    stages: WeightsStages,
    out: hl.Func,
    knobs: ConvWeightsSchedule,
    conv: ConvBackwardWeights,
    target: Target,
) -> None:
    """Give a single chunk a micro-kernel of its own, whose registers go straight to `dw`.

    Stores finish in order, so any other store would wait for those that miss the cache.
    """
    out.specialize(stages.total.is_single)
    sums = stages.accumulator.clone_in(stages.total.merged)
    loops.whole_tiles(sums, *zip((i, o), knobs.tile(target), strict=True))
    for axis, side, is_copied in _operands(stages, knobs):
        if is_copied:
            copy = _copy(side.clone_in(sums), axis, conv, target).compute_at(out, loops.task)
            _spread(copy, axis, knobs, conv, target)
    microkernel.schedule(
        sums.compute_at(out, wide_tile),
        knobs.register_tile(conv),
        target.lanes,
        vectors=i,
        broadcasts=[o],
        steps=axes_of(stages.pixels),
    )


def _operands(
    stages: WeightsStages, knobs: ConvWeightsSchedule
) -> list[tuple[hl.Var, hl.Func, bool]]:
    """Return each side's channels, its Func and whether it is copied, with the vectors' first."""
    sides = [(i, stages.source, knobs.copy_input), (o, stages.dy, knobs.copy_errors)]
    return sides[:: knobs.direction]


def _sides(knobs: WeightTiles) -> tuple[hl.Var, hl.Var]:
    """Return the axis that is loaded as vectors, and the one that is broadcast."""
    return {"i": (i, o), "o": (o, i), "kx": (kx, o)}[knobs.wide]


def copy_lanes(channels: int, conv: ConvGeometry, target: Target) -> int:
    """Return the most channels that can be read as one vector, wherever a tile starts."""
    lanes, run = _lanes(channels, conv, target), channel_run(channels)
    return min(lanes, run) if run > 1 else lanes


def _transposes(conv: ConvBackwardWeights) -> bool:
    """Whether the rows of plain data are long enough to be copied in squares."""
    return conv.layout == "plain" and conv.window[-1].out >= 16


def _copy(func: hl.Func, channels: hl.Var, conv: ConvBackwardWeights, target: Target) -> hl.Func:
    lanes = copy_lanes(conv.group_inputs if channels is i else conv.group_outputs, conv, target)
    if _transposes(conv) and lanes >= loops.square_side(target):
        return loops.transposed(func, channels, x, target).reorder(y, z, n, channels)
    func.split(channels, channels, lane, lanes, ROUND_UP).vectorize(lane)
    return func if conv.layout == "channels_last" else func.reorder(lane, x, y, z, n, channels)


def _spread(
    copy: hl.Func, channels: hl.Var, knobs: WeightTiles, conv: ConvBackwardWeights, target: Target
) -> None:
    """Lay a copy's pixels an odd number of lines apart, so that they fall on all of L1's sets."""
    if _lanes(conv.group_inputs if channels is i else conv.group_outputs, conv, target) > 3:
        span = knobs.spans(conv, target)[channels is o]
        copy.align_storage(channels, (ceil_div(span, LINE) | 1) * LINE)


def bias_gradient(
    stages: BiasStages, db: Output, conv: ConvBackwardWeights, target: Target
) -> None:
    lanes, total = _lanes(conv.out_channels, conv, target), stages.total
    along_rows = conv.layout == "plain" and conv.window[-1].out >= target.lanes
    lanes = 1 if along_rows else lanes
    funcs = (total.merged.compute_root(), total.running, one_chunk(stages.accumulator))
    for func in funcs:
        func.split(c, c, lane, loops.loaded_lanes(lanes), ROUND_UP).vectorize(lane)
    for stage in (db.func, total.subtotal.compute_root(), *(func.update() for func in funcs)):
        stage.split(c, c, lane, lanes, GUARD).vectorize(lane)
    loops.parallelize(total.subtotal, [lane, c], SPLIT)
    chunks, pixels = axes_of(total.chunks), axes_of(stages.pixels)
    total.running.compute_at(total.subtotal, loops.task).update().reorder(lane, c, *chunks)
    stages.accumulator.compute_at(total.running, chunks[0])
    if along_rows:
        column = hl.RVar("column")
        update = stages.accumulator.update().split(
            pixels[0], pixels[0], column, target.lanes, GUARD
        )
        by_lane = one_chunk(update.rfactor(column, vector)).compute_at(stages.accumulator, c)
        update.atomic().vectorize(column).reorder(column, lane, c)
        by_lane.reorder_storage(vector, c).vectorize(vector).update().vectorize(vector)
        by_lane.update().reorder(vector, *pixels)
        return
    # Follow the storage of dy.
    order = [c, *pixels] if conv.layout == "channels_last" else [*pixels, c]
    stages.accumulator.update().reorder(lane, *order)


def one_chunk(accumulator: hl.Func) -> hl.Func:
    """Tell Halide what it cannot infer where some splits have no chunk in the last iteration."""
    for axis in CHUNK:
        accumulator.bound_extent(axis, 1)
    return accumulator


def _lanes(channels: int, conv: ConvGeometry, target: Target) -> int:
    return min(target.lanes, CHANNEL_BLOCKS.get(conv.layout, target.lanes), channels)


DEFINITION = Definition(direct, nest, read)
