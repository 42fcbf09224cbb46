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
"""

import halide as hl

from hlprims.algorithms.base import Inputs, c, g, n, x, y, z
from hlprims.algorithms.chunks import CHUNK, SHARE, Chunked, Total, chunked
from hlprims.algorithms.conv_weights import BiasStages, WeightsStages, direct, i, kx, ky, kz, o
from hlprims.algorithms.window import windowed
from hlprims.problems.conv import ConvBackwardWeights, ConvGeometry, channel_run
from hlprims.problems.tensor import CHANNEL_BLOCKS
from hlprims.schedules import loops, microkernel
from hlprims.schedules.conv.weights import ConvWeightsSchedule, WeightTiles
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import GUARD, ROUND_UP, Output, axes_of
from hlprims.schedules.microkernel import Tile
from hlprims.schedules.targets import Target

lane, vector, channel, wide_tile, narrow_tile = hl.vars("lane vector channel wide_tile narrow_tile")
i_span, o_span = hl.vars("i_span o_span")

ODD_ROW = 48
"""Three cache lines. Rows that are a power of two apart would fall on a few of the cache's sets."""


def read(inputs: Inputs, knobs: ConvWeightsSchedule, conv: ConvBackwardWeights) -> Chunked:
    # A tile of one tap skips the columns of padding, but a copy of whole rows still needs zeros.
    zeros = "x" if knobs.whole_rows or knobs.copy_input else ""
    skips = "" if knobs.whole_rows else "x"
    return chunked(windowed(inputs, conv, zeros, skips), *knobs.cuts(conv.window[-2].out))


def nest(
    stages: WeightsStages,
    outputs: list[Output],
    knobs: ConvWeightsSchedule,
    conv: ConvBackwardWeights,
    target: Target,
) -> None:
    dw, db = outputs
    # The wide side of the outer product is loaded as vectors, and the narrow one is broadcast.
    sides = [(i, stages.source, knobs.copy_input), (o, stages.errors, knobs.copy_errors)]
    (wide, panel, copy_wide), (narrow, rows, copy_narrow) = sides[:: knobs.direction]
    running, taps = stages.total.running, [kx, ky, kz]

    stored = [i, *taps] if conv.filter_layout == "channels_last" else [*taps, i]
    distribute(stages.total, dw, stored, knobs, conv, target)
    in_tile, between = taps[: knobs.whole_rows], taps[knobs.whole_rows :]
    order = [*between, narrow_tile, wide_tile]
    chunk = accumulate(stages, order, in_tile, knobs, target)
    if copy_wide:
        _copy(panel.compute_at(running, wide_tile), wide, conv, target)
    if copy_narrow:
        _copy(rows.compute_at(running, chunk).align_storage(narrow, ODD_ROW), narrow, conv, target)
    bias_gradient(stages.bias, db, conv, target)


def accumulate(
    stages: WeightsStages,
    order: list[hl.Var],
    taps: list[hl.Var],
    knobs: WeightTiles,
    target: Target,
) -> hl.RVar:
    """Add each chunk to the running sums, in tiles that span `taps` and are visited in `order`.

    Return the innermost loop over chunks.
    """
    wide, narrow = (i, o)[:: knobs.direction]
    running, chunks = stages.total.running, axes_of(stages.total.turns)
    running.reorder_storage(wide, narrow).reorder(wide, narrow)
    running.vectorize(wide, target.lanes, ROUND_UP)
    update = running.update().split(wide, wide_tile, vector, knobs.vectors * target.lanes, ROUND_UP)
    update.split(narrow, narrow_tile, channel, knobs.channels, ROUND_UP)
    update.split(vector, vector, lane, target.lanes).vectorize(lane).never_partition_all()
    update.reorder(lane, vector, channel, *taps, *order, *chunks, g)
    loops.unroll(update, vector, channel, *taps)

    microkernel.schedule(
        one_chunk(stages.accumulator).compute_at(running, order[0]),
        Tile(knobs.channels, knobs.vectors),
        target.lanes,
        vectors=wide,
        broadcasts=[narrow, *taps],
        steps=axes_of(stages.cells),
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
    out.split(i, i, lane, min(target.lanes, conv.group_inputs), GUARD).vectorize(lane)
    loops.parallelize(out, [lane, *order, o], [i_span, o_span])
    if knobs.shares * knobs.lots == 1:
        total.running.compute_at(out, loops.task)
        return
    subtotal = total.subtotal.compute_root().never_partition_all()
    subtotal.split(i, i_span, i, inputs, GUARD).split(o, o_span, o, outputs, GUARD)
    wide, narrow = (i, o)[:: knobs.direction]
    subtotal.reorder_storage(wide, narrow).split(wide, wide, lane, target.lanes, GUARD)
    loops.parallelize(subtotal, [lane, wide, narrow, kx, ky, kz], [i_span, o_span, g, *SHARE])
    total.running.compute_at(subtotal.vectorize(lane), loops.task)

    merged = total.merged.compute_at(out, loops.task).reorder_storage(wide, narrow)
    for stage in (merged, merged.update()):
        stage.reorder(wide, narrow).vectorize(wide, target.lanes, GUARD)


def copy_lanes(channels: int, conv: ConvGeometry, target: Target) -> int:
    """Return the most channels that can be read as one vector, wherever a tile starts."""
    lanes, run = _lanes(channels, conv, target), channel_run(channels)
    return min(lanes, run) if run > 1 else lanes


def _copy(func: hl.Func, channels: hl.Var, conv: ConvBackwardWeights, target: Target) -> None:
    lanes = copy_lanes(conv.group_inputs if channels is i else conv.group_outputs, conv, target)
    func.split(channels, channels, lane, lanes, ROUND_UP).vectorize(lane)
    if conv.layout != "channels_last":
        func.reorder(lane, x, y, z, n, channels)


def bias_gradient(
    stages: BiasStages, db: Output, conv: ConvBackwardWeights, target: Target
) -> None:
    lanes, total = _lanes(conv.out_channels, conv, target), stages.total
    funcs = (total.merged.compute_root(), total.running, one_chunk(stages.accumulator))
    for stage in (db.func, total.subtotal.compute_root(), *funcs, *(f.update() for f in funcs)):
        stage.split(c, c, lane, lanes, GUARD).vectorize(lane)
    loops.parallelize(total.subtotal, [lane, c], SHARE)
    chunks, pixels = axes_of(total.turns), axes_of(stages.cells)
    total.running.compute_at(total.subtotal, loops.task).update().reorder(lane, c, *chunks)
    stages.accumulator.compute_at(total.running, chunks[0])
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
