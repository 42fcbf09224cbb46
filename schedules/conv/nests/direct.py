"""The loop nest of direct convolution, for every target and layout.

    parallel for each task: a band of pixels by a span of channels
        copy the band's input, if asked
        for each tile of channels, row, and tile of pixels
            for each `depth` of input channels, tap, and input channel
                pixels x vectors multiply-adds, in registers
            bias, post-ops and store

A tile that is not whole vectors of the output goes to a buffer, and is stored from there. So do
those of a strided backward pass, which hold every stride-th pixel, one phase after the other.
"""

import math

import halide as hl

from hlprims.algorithms.base import Inputs, c, g, n, phase, x, y, z
from hlprims.algorithms.conv import DirectStages, direct
from hlprims.algorithms.forms.operands import ByTap
from hlprims.algorithms.forms.row_scales import ScaledRows
from hlprims.algorithms.forms.window import Windowed, windowed
from hlprims.problems.conv import Conv, DataPass
from hlprims.problems.scalar import is_light
from hlprims.problems.tensor import CHANNEL_BLOCKS, ceil_div, round_up
from hlprims.problems.types import Factors
from hlprims.schedules import loops, microkernel, row_scales
from hlprims.schedules.conv.direct import SHALLOW, ConvSchedule
from hlprims.schedules.conv.nests.prefetch import next_panel
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_STEPS
from hlprims.schedules.loops import FILL, GUARD, ROUND_UP, Cut, Output
from hlprims.schedules.targets import Target

x_tile, pixel = hl.vars("x_tile pixel")

WIDE_ROW = 32
"""In a shorter row, too much of the last transposed square is wasted."""
MAX_UNROLLED_PHASES = 4
"""A phase that is a constant has known taps, and a tile of known size."""


def read(inputs: Inputs, knobs: ConvSchedule, problem: DataPass, target: Target) -> Windowed:
    zeros, factors = "" if knobs.skip_columns else "x", microkernel.factors_of(problem, target)
    if _transposes(knobs, problem.forward):
        return windowed(inputs, problem, "x", "" if zeros else "x", "x", factors)
    overhangs = "ow" in problem.dynamic or _copies_whole_tiles(knobs, problem, target)
    return windowed(inputs, problem, zeros, "", "x" * overhangs, factors)


def nest(
    stages: DirectStages,
    outputs: list[Output],
    knobs: ConvSchedule,
    problem: DataPass,
    target: Target,
) -> None:
    (out,), conv = outputs, problem.forward
    step = knobs.channel_step(conv, target)
    width = knobs.pixels * problem.phases
    out.func.never_partition_all()

    if not _is_buffered(knobs, problem, target):
        channels, c_tile = loops.tile_channels(out, step, knobs.lanes(target))
        out.func.split(x, x_tile, pixel, width, GUARD)
        x_bands, tasks = _split_tasks(out, x_tile, 1, c_tile, knobs, problem, target)
        inner = [*channels, pixel, x_tile, y]
        loops.unroll(out.func, *channels[1:], pixel)
        host = out.func
    else:
        channels, c_tile = channels_from_buffer(out, step, conv, target)
        x_bands, tasks = _split_tasks(out, x, width, c_tile, knobs, problem, target)
        inner = pixels_from_buffer(out, channels, conv, target)
        # Only a whole row ends at a known place. A part of one computes a few pixels twice.
        tail = loops.SHIFT if x_bands else GUARD
        host = _buffer_sums(stages.sums.compute_at(out.func, c_tile), tail, knobs, target)
        if knobs.skip_columns or problem.phases <= MAX_UNROLLED_PHASES:
            host.unroll(phase)
        if x_bands and _copies_whole_tiles(knobs, problem, target):
            loops.whole_tiles(host, (x, knobs.pixels))
        if round_up(conv.out_channels, knobs.channels(target)) % (out.channel_block or 1):
            _fill_last_block(host, out, step, target)
    loops.parallelize(out.func, [*inner, c_tile], tasks)

    # Give the ends of a row their own code: a smaller tile, and no taps on padding.
    tiles = loops.static_extent(out.tensor, 4, conv.dynamic, width)
    is_whole = host is out.func and _sums_whole_tiles(knobs, problem)
    if not is_whole:
        loops.separate_ends(host, x_tile, None if x_bands else tiles)
    factors = microkernel.factors_of(problem, target)
    _accumulate(stages, host, knobs, conv, factors, target, is_whole)
    if problem.phases > 1 and host is out.func:
        sums = stages.by_tap.total if stages.by_tap else stages.accumulator
        sums.bound(phase, 0, problem.phases).unroll(phase).update().unroll(phase)
    if stages.by_tap:
        _round_pixels(stages.by_tap.pixels, target).compute_at(out.func, loops.task)
    if knobs.copy_input and not (stages.by_tap and _lies_in_rows(conv, factors)):
        _copy_input(stages.source, knobs, conv, factors, target).compute_at(out.func, loops.task)
    if stages.offsets:
        loops.whole_tiles(stages.offsets, (c, knobs.channels(target)))
        stages.offsets.compute_root().reorder_storage(c, phase, x, y, z, g)
        for stage in (stages.offsets, stages.offsets.update()):
            stage.reorder(c, x).vectorize(c, target.lanes, GUARD)


def _split_tasks(
    out: Output,
    along: hl.Var,
    unit: int,
    c_tile: hl.Var,
    knobs: ConvSchedule,
    problem: DataPass,
    target: Target,
) -> tuple[list[hl.Var], list[hl.Var]]:
    """Return the loop over the bands of a row, if any, and all the loops over tasks.

    A tile is `unit` iterations `along` the row.
    """
    conv = problem.forward
    step, factors = knobs.channel_step(conv, target), microkernel.factors_of(problem, target)
    tiles, height = out.extent(4, knobs.pixels * problem.phases), out.extent(3)
    rows = Cut(y, height, knobs.rows)
    # A row that stays whole has ends that are known, so it is cut only where it is all there is.
    is_alone = isinstance(height, int) and height == 1 and not knobs.skip_columns
    columns = Cut(along, tiles, knobs.columns, 1 if is_alone else knobs.columns, unit)
    span = Cut(
        c_tile, ceil_div(conv.out_channels, step), knobs.span, knobs.least_span(conv, target)
    )
    work = knobs.pixels * ceil_div(step, target.lanes) * ceil_div(conv.terms, factors.pack)
    cuts = [span, rows, columns] if knobs.channels_outer else [rows, columns, span]
    found = loops.split_tasks(out.func, cuts, out.threads, out.count(0, 2), TASK_STEPS // work)
    if knobs.channels_outer:
        spans, y_bands, x_bands = found
        return x_bands, [*x_bands, *y_bands, z, n, *spans]
    y_bands, x_bands, spans = found
    return x_bands, [*spans, *x_bands, *y_bands, z, n]


def _accumulate(
    stages: DirectStages,
    host: hl.Func,
    knobs: ConvSchedule,
    conv: Conv,
    factors: Factors,
    target: Target,
    is_whole: bool,
) -> None:
    (ic, kx, ky, kz), block, pack = loops.axes_of(stages.taps), hl.RVar("block"), hl.RVar("pack")
    if stages.by_tap:
        accumulator = _add_taps(stages.by_tap, host, knobs, target, is_whole)
        steps = [ic, block]
    else:
        accumulator, steps = stages.accumulator.compute_at(host, x_tile), [ic, kx, ky, kz, block]
    if is_whole:
        loops.whole_tiles(accumulator, (x, knobs.pixels))
    depth = min(knobs.depth, ceil_div(conv.group_inputs, factors.pack))
    update = accumulator.update().split(ic, ic, pack, knobs.pack * factors.pack)
    update.split(ic, block, ic, depth // knobs.pack, GUARD)
    sums = microkernel.schedule(
        accumulator,
        knobs.tile(factors),
        knobs.lanes(target),
        vectors=c,
        broadcasts=[x],
        steps=steps,
        unroll=min(knobs.unroll, depth // knobs.pack),
        pack=pack,
        target=target,
        apart=knobs.pack,
        passes=knobs.passes,
        ragged=not is_whole,
        prefetch=stages.prefetch,
    )
    if knobs.skip_columns:
        sums.update().unroll(kx)


def _add_taps(
    stages: ByTap, host: hl.Func, knobs: ConvSchedule, target: Target, is_whole: bool
) -> hl.Func:
    """Keep a tile of floats that gains the sums of each tap in turn. Return those."""
    total, (vector, lane, row) = stages.total.compute_at(host, x_tile), hl.vars("vector lane row")
    total.reorder_storage(c, x).bound_extent(c, knobs.channels(target))
    if is_whole:
        loops.whole_tiles(total, (x, knobs.pixels)).bound_extent(x, knobs.pixels)
    else:
        total.bound_storage(x, knobs.pixels)
    for stage, taps in ((total, []), (total.update(), loops.axes_of(stages.taps))):
        stage.split(c, vector, lane, target.lanes).split(x, x, row, knobs.pixels, GUARD)
        stage.reorder(lane, vector, row, *taps, x).never_partition_all()
        loops.unroll(stage.vectorize(lane), vector, row)
    return stages.sums.compute_at(total, stages.taps.x)


def _round_pixels(rows: ScaledRows, target: Target) -> hl.Func:
    integers, group = row_scales.round_along(rows, target), hl.Var("group")
    integers.split(x, group, x, 2 * row_scales.GROUP, GUARD).never_partition([x, group])
    loops.whole_tiles(rows.peak, (x, row_scales.GROUP))
    row_scales.along(rows, hl.LoopLevel(integers, group), x, target, row_scales.GROUP)
    return integers


def _lies_in_rows(conv: Conv, factors: Factors) -> bool:
    """Whether a pixel's channels can be rounded from where they are."""
    return conv.layout == "channels_last" and conv.group_inputs % factors.pack == 0


def _buffer_sums(
    sums: hl.Func, tail: hl.TailStrategy, knobs: ConvSchedule, target: Target
) -> hl.Func:
    c_tile, vector, lane = hl.vars("c_tile vector lane")
    sums.reorder_storage(c, phase, x, y, z, g, n).never_partition_all()
    sums.split(c, c_tile, vector, knobs.channels(target), ROUND_UP)
    sums.split(vector, vector, lane, knobs.lanes(target)).split(
        x, x_tile, pixel, knobs.pixels, tail
    )
    sums.reorder(lane, vector, pixel, x_tile, phase, y, z, c_tile, g)
    return sums.vectorize(lane).unroll(vector).unroll(pixel)


def _fill_last_block(sums: hl.Func, out: Output, step: int, target: Target) -> None:
    """Give zeros to the post-ops of the vectors that lie past the last tile of channels."""
    assert out.channel_block
    block, vector, lane = hl.vars("block vector lane")
    lanes = min(target.lanes, out.channel_block)
    filled = sums.in_().compute_at(out.func, x).reorder_storage(c, x).bound_storage(c, step)
    filled.split(c, vector, lane, lanes, ROUND_UP).vectorize(lane)
    filled.split(vector, block, vector, out.channel_block // lanes, FILL).unroll(vector)


def channels_from_buffer(
    out: Output, step: int, conv: Conv, target: Target
) -> tuple[list[hl.Var], hl.Var]:
    """Return the loops that store `step` channels of a pixel, and the loop over such steps."""
    if out.tensor.layout == "plain":
        c_tile = hl.Var("c_tile")
        out.func.split(c, c_tile, c, step, GUARD)
        return [c], c_tile
    # A vector must not straddle two groups, or it would have to be gathered.
    lanes = math.gcd(conv.group_outputs if conv.groups > 1 else step, target.lanes)
    return loops.tile_channels(out, step, lanes)


def pixels_from_buffer(
    out: Output, channels: list[hl.Var], conv: Conv, target: Target
) -> list[hl.Var]:
    """Return the loops that store those channels of a band, in the order of the memory."""
    if out.tensor.layout != "plain":
        return [*channels, x, y]
    width, lane = loops.static_extent(out.tensor, 4, conv.dynamic) or target.lanes, hl.Var("lane")
    out.func.split(x, x, lane, min(width, target.lanes), GUARD).vectorize(lane)
    return [lane, x, y, *channels]


def _is_buffered(knobs: ConvSchedule, problem: DataPass, target: Target) -> bool:
    # Of a kernel one wide only one phase has sums. The zeros between them need no registers.
    is_one_phase = problem.window[-1].kernel == 1 and problem.phases <= MAX_UNROLLED_PHASES
    is_plain = is_light(problem.post) and (problem.phases == 1 or is_one_phase)
    return not (is_plain and knobs.stores_tiles(problem.forward, target))


def _copies_whole_tiles(knobs: ConvSchedule, problem: DataPass, target: Target) -> bool:
    """Whether a band that is narrower than a tile needs a copy that runs past the row's end."""
    return knobs.copy_input and not knobs.skip_columns and _is_buffered(knobs, problem, target)


def _sums_whole_tiles(knobs: ConvSchedule, problem: DataPass) -> bool:
    """Whether a row's last tile runs on into the copy's zeros, so that only its stores have guards.

    Halide cannot always split such a tile off a band whose size follows the threads. Every tile
    would then keep its guards, and its sums in memory.
    """
    return knobs.copy_input and not knobs.skip_columns and "ow" in problem.forward.dynamic


def _transposes(knobs: ConvSchedule, conv: Conv) -> bool:
    """Whether plain data has the channels and the pixels to be copied in squares."""
    is_large = (
        conv.group_inputs >= SHALLOW and conv.groups == 1 and conv.window[-1].size >= WIDE_ROW
    )
    return knobs.copy_input and conv.layout == "plain" and is_large


def _copy_input(
    source: hl.Func, knobs: ConvSchedule, conv: Conv, factors: Factors, target: Target
) -> hl.Func:
    if _transposes(knobs, conv):
        copy = loops.transposed(source, c, x, target, loops.SHIFT)
        return copy.reorder_storage(c, x, y, z, n).reorder(y, c)
    if conv.layout == "plain" and conv.group_inputs < SHALLOW and factors.pack == 1:
        return source.vectorize(x, target.lanes, GUARD)
    lane, channels = hl.Var("lane"), conv.groups * round_up(conv.group_inputs, factors.pack)
    if factors.pack > 1 and conv.in_channels < SHALLOW and conv.groups == 1:
        # A first layer's few channels are spread into packs, for a run of pixels at a time.
        source.reorder_storage(c, x, y, z, n).bound(c, 0, channels).reorder(c, x).unroll(c)
        return (
            source.split(x, x, lane, target.lanes, GUARD).reorder(lane, c, x, y, z).vectorize(lane)
        )
    lanes = min(target.lanes * factors.pack, CHANNEL_BLOCKS.get(conv.layout, channels), channels)
    source.reorder_storage(c, x, y, z, n).split(c, c, lane, lanes, GUARD).vectorize(lane)
    return source.reorder(*((lane, c, x, y) if conv.layout == "channels_last" else (lane, x, y, c)))


DEFINITION = Definition(direct, nest, read, next_panel)
