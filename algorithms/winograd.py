"""Winograd convolution, in all three passes.

    tile = A^T (sum over the input channels of (G filter G^T) * (B^T patch B)) A

A patch of the input and a filter are each transformed, multiplied point by point, summed over the
channels and transformed back into a tile of the output. The gradient for the weights is the same
three-way product, with the tile given and the filter sought.

A strided layer is a sum of unstrided ones: each phase of the input, such as the even columns of
the odd rows, meets only its own few taps. So its phases count as further input channels.
"""

from dataclasses import dataclass, field

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, c, func, g, n, x, y, z
from hlprims.algorithms.conv_weights import WeightsStages, bias_gradient, channel, i, kx, ky, kz, o
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.chunks import CHUNK
from hlprims.algorithms.forms.epilogue import finished
from hlprims.algorithms.forms.prefetch import prefetching
from hlprims.algorithms.forms.row_scales import ScaledRows, followed_by, scaled_rows
from hlprims.algorithms.forms.tiling import (
    ChunkedTiles,
    Tiled,
    Transform,
    a,
    b,
    block,
    channel_blocks,
    divided,
    patch_of,
    phase_of,
    scaled_patches,
    strip,
    t,
    transform,
)
from hlprims.algorithms.forms.winograd_fallback import Fallback, fall_back
from hlprims.problems.conv import ConvBackwardWeights, DataPass
from hlprims.problems.tensor import round_up
from hlprims.problems.winograd import FilterTransform, by_phase, factors_for, taps


def winograd(problem: DataPass, inputs: Tiled) -> "WinogradStages":
    """The forward pass, or that to the data."""
    accumulator, product, sums, result = hl.funcs("accumulator product sums result")
    along, (width, height), point = inputs.matrices, inputs.tile, (c, a, b, t, strip)

    source, elements = inputs.patches(problem.inputs[0].name, problem.forward.in_channels)
    patch = transform("patch", [m.patch for m in along], (c, t, strip), elements)

    count = round_up(by_phase(problem.forward).in_channels, inputs.factors.pack)
    channels, blocks, ic = channel_blocks(count, inputs.depth, inputs.factors.pack)
    _skip_missing_taps(blocks, problem.forward.in_channels, inputs)
    dtype = dtypes.halide_type(inputs.factors.sums)
    rows = scaled_patches(patch, count, problem.rounded_to) if problem.rounded_to else None
    weight, element = inputs.weights(ic), (rows.integers if rows else patch.whole)[ic, *point[1:]]
    weight = prefetching(weight, channels, inputs)
    accumulator[*point, block] = hl.cast(dtype, 0)
    accumulator[*point, block] += hl.cast(dtype, weight) * hl.cast(dtype, element)
    part = inputs.summand(accumulator[*point, blocks.x if count > inputs.depth else 0], rows)
    if count > inputs.depth:
        product[point] = hl.cast(part.type(), 0)
        product[point] += part
    else:
        product[point] = part
    fallback = fall_back(problem, inputs, source, elements, product) if inputs.falls_back else None

    tile = transform(
        *("tile", [m.tile.T for m in along], (c, x, y)),
        lambda u, v: product[c, u, v, *inputs.number(x, y)],
    )
    row = n * inputs.grid[1] + y // height
    total = tile.whole[c, x % width, y % height, x // width, row]
    if fallback:
        number = inputs.number(x // width, row)
        direct = product[c, x % width, y % height, *number]
        total = hl.select(fallback.screen.is_unsafe[number], direct, total)
    divisor = along[0].divisor * along[1].divisor
    sums[x, y, z, c, n] = total if part.type().is_float() else divided(total, divisor)
    result[x, y, z, c, n] = finished(problem, sums[x, y, z, c, n], inputs)
    return WinogradStages(
        (result,),
        patch,
        accumulator,
        product,
        tile,
        sums,
        channels,
        blocks,
        inputs.columns,
        source,
        inputs.filter,
        fallback=fallback,
        rows=rows,
    )


def filters(problem: FilterTransform, inputs: Inputs) -> "FilterStages":
    axes, result = problem.axes[::-1], hl.Func("result")
    (width, height), given = (axis.kernel for axis in axes), inputs["w"]
    dtype = factors_for(problem.source.dtype).dtype
    w = func("widened", given.args(), dtypes.converted(given[*given.args()], dtype))

    def tap(u: hl.Expr, v: hl.Expr) -> hl.Expr:
        if problem.backward:
            return w[width - 1 - u, height - 1 - v, 0, o, i]
        within, across, down = phase_of(i, problem.source.shape[1], axes)
        u, v = hl.i32(u * axes[0].stride + across), hl.i32(v * axes[1].stride + down)
        weight = w[hl.min(u, width - 1), hl.min(v, height - 1), 0, within, o]
        return hl.select((u < width) & (v < height), weight, 0)

    by_tap, along = func("by_tap", (o, a, b, i), tap(a, b)), [m.filter for m in problem.matrices]
    evaluated = transform("filter", along, (o, i), lambda u, v: by_tap[o, u, v, i])
    value, rows = evaluated.whole[o, a, b, i], None
    if problem.rounded_to:
        row, count = (o, a, b), problem.channels
        rows = scaled_rows("w", lambda k: evaluated.whole[*row, k], row, count, problem.rounded_to)
        value = followed_by(lambda k: rows.integers[k, *row], i, count, [rows.scale[row]])
    result[a, b, i, o] = value
    return FilterStages((result,), evaluated, by_tap, rows)


def weights(conv: ConvBackwardWeights, inputs: ChunkedTiles) -> "WinogradWeightsStages":
    accumulator, dw = hl.funcs("accumulator dw")
    along, (width, height), axes = inputs.matrices, inputs.tile, (i, o, kx, ky, kz, g)

    def gradient(u: hl.Expr, v: hl.Expr) -> hl.Expr:
        at, outputs = (x * width + u, y * height + v, 0), inputs.window.over_outputs()
        return outputs.padded(inputs["dy"], channel(o, conv.out_channels), n, at)

    elements = patch_of(inputs, "x", channel(i, conv.in_channels), (x, y, n))
    patch = transform("patch", [m.patch for m in along], (i, x, y, n, g), elements)
    dy = transform("tile", [m.tile for m in along], (o, x, y, n, g), gradient)

    tiles, (column, row, _, image) = inputs.chunks.pixels()
    point = (kx, ky, column, row, image, g)
    accumulator[*axes, *CHUNK] = 0.0
    accumulator[*axes, *CHUNK] += patch.whole[i, *point] * dy.whole[o, *point]
    total = inputs.chunks.total("dw", axes, accumulator, conv.has_long_sums)

    back = transform(
        "filter", [m.filter.T for m in along], (i, o), lambda u, v: total.merged[i, o, u, v, 0, 0]
    )
    dw[kx, ky, kz, i, o] = dtypes.rounded(back.whole[i, kx, ky, o], conv.dtype)
    db, bias = bias_gradient(conv, inputs)
    return WinogradWeightsStages(
        (dw, db), patch.whole, dy.whole, accumulator, tiles, total, bias, patch, dy, back
    )


@dataclass(frozen=True)
class WinogradStages(Stages):
    patch: Transform
    """Indexed `[c, a, b, t, strip]`, as are the next two."""
    accumulator: hl.Func
    """The sum over one `block` of input channels, which is its last index."""
    product: hl.Func
    tile: Transform
    """Indexed `[c, a, b, x, y]`, by tile."""
    sums: hl.Func
    """The tiles side by side, indexed `[x, y, z, c, n]`."""
    channels: hl.RDom
    blocks: hl.RDom
    columns: Size
    """The tiles across a strip."""
    source: hl.Func
    """The padded input, indexed `[c, x, y]`, for a schedule that copies it."""
    filter: Transform | None
    """Indexed `[c, a, b, input channel]`, if the weights are transformed on the way."""
    fallback: Fallback | None = field(default=None, kw_only=True)
    rows: ScaledRows | None = field(default=None, kw_only=True)
    """The channels of each point of a patch, if floats are rounded to integers."""


@dataclass(frozen=True)
class WinogradWeightsStages(WeightsStages):
    """`kx` and `ky` count points until the last step, and pixels are tiles."""

    patch: Transform
    tile: Transform
    filter: Transform


@dataclass(frozen=True)
class FilterStages(Stages):
    filter: Transform
    taps: hl.Func
    """The weights of each phase, indexed `[o, a, b, i]`."""
    rows: ScaledRows | None = None


def _skip_missing_taps(blocks: hl.RDom, channels: int, inputs: Tiled) -> None:
    """A filter's last point is its last tap, which some phases lack. Their products are all 0."""
    axes = [slide.axis for slide in inputs.window.slides[:2]]
    _, *phase = phase_of(blocks.x * inputs.depth, channels, axes)
    for axis, point, outputs, offset in zip(axes, (a, b), inputs.tile, phase, strict=True):
        if axis.kernel > axis.stride and axis.kernel % axis.stride and channels % inputs.depth == 0:
            blocks.where((offset < axis.kernel % axis.stride) | (point < outputs + taps(axis) - 2))
