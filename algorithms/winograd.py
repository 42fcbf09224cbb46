"""Winograd convolution, in all three passes.

A patch of the input and a filter are each transformed, multiplied point by point, summed over the
channels and transformed back into a tile of the output. The gradient for the weights is the same
three-way product, with the tile given and the filter sought.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, c, ceil_div, g, n, x, y, z
from hlprims.algorithms.chunks import CHUNK
from hlprims.algorithms.conv import finished
from hlprims.algorithms.conv_weights import WeightsStages, bias_gradient, channel, i, kx, ky, kz, o
from hlprims.algorithms.tiling import (
    ChunkedTiles,
    Tiled,
    Transform,
    a,
    b,
    block,
    matrices,
    patch_of,
    strip,
    t,
    transform,
)
from hlprims.problems.conv import ConvBackwardWeights, DataPass
from hlprims.problems.winograd import FilterTransform, transforms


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


@dataclass(frozen=True)
class WinogradWeightsStages(WeightsStages):
    """`kx` and `ky` count points until the last step, and pixels are tiles."""

    patch: Transform
    tile: Transform
    filter: Transform


@dataclass(frozen=True)
class FilterStages(Stages):
    filter: Transform


def winograd(problem: DataPass, inputs: Tiled) -> WinogradStages:
    """The forward pass, or that to the data, on weights that `filters` has transformed."""
    accumulator, product, sums, result = hl.funcs("accumulator product sums result")
    along, (width, height), point = matrices(inputs), inputs.tile, (c, a, b, t, strip)

    elements = patch_of(inputs, problem.inputs[0].name, c, inputs.place())
    patch = transform("patch", [m.patch for m in along], (c, t, strip), elements)

    channels, blocks, ic = _blocks(problem.forward.in_channels, inputs.depth)
    accumulator[*point, block] = 0.0
    accumulator[*point, block] += inputs["w"][a, b, ic, c] * patch.whole[ic, a, b, t, strip]
    if problem.forward.in_channels > inputs.depth:
        product[point] = 0.0
        product[point] += accumulator[*point, blocks.x]
    else:
        product[point] = accumulator[*point, 0]

    tile = transform(
        *("tile", [m.tile.T for m in along], (c, x, y)),
        lambda u, v: product[c, u, v, *inputs.number(x, y)],
    )
    row = n * inputs.grid[1] + y // height
    sums[x, y, z, c, n] = tile.whole[c, x % width, y % height, x // width, row]
    result[x, y, z, c, n] = finished(problem, sums[x, y, z, c, n], inputs)
    return WinogradStages(
        (result,), patch, accumulator, product, tile, sums, channels, blocks, inputs.columns
    )


def filters(problem: FilterTransform, inputs: Inputs) -> FilterStages:
    *_, height, width = problem.source.shape
    w, result = inputs["w"], hl.Func("result")

    def tap(u: hl.Expr, v: hl.Expr) -> hl.Expr:
        return w[width - 1 - u, height - 1 - v, 0, o, i] if problem.backward else w[u, v, 0, i, o]

    along = map(transforms, problem.tile[::-1], (width, height))
    evaluated = transform("filter", [m.filter for m in along], (o, i), tap)
    result[a, b, i, o] = evaluated.whole[o, a, b, i]
    return FilterStages((result,), evaluated)


def weights(conv: ConvBackwardWeights, inputs: ChunkedTiles) -> WinogradWeightsStages:
    accumulator, dw = hl.funcs("accumulator dw")
    along, (width, height), axes = matrices(inputs), inputs.tile, (i, o, kx, ky, kz, g)

    def gradient(u: hl.Expr, v: hl.Expr) -> hl.Expr:
        at, outputs = (x * width + u, y * height + v, 0), inputs.window.over_outputs()
        return outputs.padded(inputs["dy"], channel(o, conv.out_channels), n, at)

    elements = patch_of(inputs, "x", channel(i, conv.in_channels), (x, y, n))
    patch = transform("patch", [m.patch for m in along], (i, x, y, n, g), elements)
    dy = transform("tile", [m.tile for m in along], (o, x, y, n, g), gradient)

    tiles, (column, row, _, image) = inputs.chunks.pixels("cell")
    point = (kx, ky, column, row, image, g)
    accumulator[*axes, *CHUNK] = 0.0
    accumulator[*axes, *CHUNK] += patch.whole[i, *point] * dy.whole[o, *point]
    total = inputs.chunks.total("dw", axes, accumulator, conv.has_long_sums)

    back = transform(
        "filter", [m.filter.T for m in along], (i, o), lambda u, v: total.merged[i, o, u, v, 0, 0]
    )
    dw[kx, ky, kz, i, o] = back.whole[i, kx, ky, o]
    db, bias = bias_gradient(conv, inputs)
    return WinogradWeightsStages(
        (dw, db), patch.whole, dy.whole, accumulator, tiles, total, bias, patch, dy, back
    )


def _blocks(count: int, depth: int) -> tuple[hl.RDom, hl.RDom, hl.Expr]:
    """Return domains over the channels of a `block` and over the blocks, and the channel."""
    channels = hl.RDom([(0, min(depth, count))], "channel")
    ic = block * depth + channels.x
    if count > depth and count % depth:
        channels.where(ic < count)
        ic = hl.unsafe_promise_clamped(ic, 0, count - 1)
    return channels, hl.RDom([(0, ceil_div(count, depth))], "blocks"), ic
