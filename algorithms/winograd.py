"""Winograd convolution, in all three passes.

A patch of the input and a filter are each transformed, multiplied point by point, summed over the
channels and transformed back into a tile of the output. The gradient for the weights is the same
three-way product, with the tile given and the filter sought.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import conv_weights
from hlprims.algorithms.base import Inputs, Size, Stages, c, g, n, x, y, z
from hlprims.algorithms.chunks import CHUNK, Chunks, total
from hlprims.algorithms.conv import finished
from hlprims.algorithms.conv_weights import WeightsStages, channel, i, kx, ky, kz, o
from hlprims.algorithms.window import slides
from hlprims.problems.conv import Conv, ConvBackwardWeights, MapPass
from hlprims.problems.winograd import FilterTransform, Matrix, transforms

a, b, t, strip, block = hl.vars("a b t strip block")
"""A point's column and row in a patch; a tile's number in its strip; a block of input channels."""


@dataclass(frozen=True)
class Transform:
    """Multiplies a small grid `[a, b]` by a matrix from each side."""

    half: hl.Func
    """After the first, which acts along `b`."""
    whole: hl.Func
    size: tuple[int, int]
    """Of the result, along `a` and `b`."""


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


def winograd(
    problem: MapPass, inputs: Inputs, tile: tuple[int, int], columns: int, depth: int
) -> WinogradStages:
    """The forward pass, or that to the data, on weights that `filters` has transformed.

    The map is cut into upright strips at most `columns` tiles wide. Tiles are numbered along a
    strip's rows, down it and on through the batch, so that any run of them can share the weights.
    Channels are summed `depth` at a time, which keeps the rounding error from growing with them.
    """
    accumulator, product, sums, result = hl.funcs("accumulator product sums result")
    (height, width), in_channels = tile, problem.forward.in_channels
    axes = slides(problem.window, inputs)[:2]
    along_x, along_y = (transforms(m, s.axis.kernel) for m, s in zip(tile[::-1], axes, strict=True))
    if isinstance(problem, Conv):
        sizes, outs, pads = zip(*((s.size, s.out, s.before) for s in axes), strict=True)
    else:
        sizes, outs, pads = zip(
            *((s.out, s.size, s.axis.kernel - 1 - s.before) for s in axes), strict=True
        )
    rows, across = _ceil(outs[1], height), _ceil(outs[0], width)
    wide = _ceil(across, _ceil(across, columns))
    if not isinstance(wide, int):
        wide = hl.clamp(wide, 1, columns)

    left, top = (strip * wide + t % wide) * width - pads[0], t // wide % rows * height - pads[1]
    image = hl.min(t // wide // rows, inputs.size("mb", problem.batch) - 1)
    cell = _padded(inputs[problem.inputs[0].name], sizes, c, image)
    patch = _transform(
        "patch", along_x.patch, along_y.patch, (c, t, strip), lambda u, v: cell(left + u, top + v)
    )

    channels = hl.RDom([(0, min(depth, in_channels))], "channel")
    blocks = hl.RDom([(0, _ceil(in_channels, depth))], "blocks")
    ic = block * depth + channels.x
    if in_channels > depth and in_channels % depth:
        channels.where(ic < in_channels)
        ic = hl.unsafe_promise_clamped(ic, 0, in_channels - 1)
    point = (c, a, b, t, strip)
    accumulator[*point, block] = 0.0
    accumulator[*point, block] += inputs["w"][a, b, ic, c] * patch.whole[ic, a, b, t, strip]
    product[*point] = 0.0 if in_channels > depth else accumulator[*point, 0]
    if in_channels > depth:
        product[*point] += accumulator[*point, blocks.x]

    # Tiles are placed by column x, and by a row y that runs on through the batch.
    column, which = (x, 0) if isinstance(across, int) and wide == across else (x % wide, x // wide)
    back = _transform(
        *("tile", along_x.tile.T, along_y.tile.T, (c, x, y)),
        lambda u, v: product[c, u, v, y * wide + column, which],
    )
    sums[x, y, z, c, n] = back.whole[c, x % width, y % height, x // width, n * rows + y // height]
    result[x, y, z, c, n] = finished(problem, sums[x, y, z, c, n], inputs)
    return WinogradStages(
        (result,), patch, accumulator, product, back, sums, channels, blocks, wide
    )


def filters(problem: FilterTransform, inputs: Inputs) -> FilterStages:
    *_, height, width = problem.source.shape
    w, result = inputs["w"], hl.Func("result")

    def tap(u: hl.Expr, v: hl.Expr) -> hl.Expr:
        return w[width - 1 - u, height - 1 - v, 0, o, i] if problem.backward else w[u, v, 0, i, o]

    along_y, along_x = map(transforms, problem.tile, (height, width))
    evaluated = _transform("filter", along_x.filter, along_y.filter, (o, i), tap)
    result[a, b, i, o] = evaluated.whole[o, a, b, i]
    return FilterStages((result,), evaluated)


def weights(
    conv: ConvBackwardWeights,
    inputs: Inputs,
    tile: tuple[int, int],
    box: Sequence[int],
    shares: Sequence[int],
    runs: Sequence[int],
) -> WinogradWeightsStages:
    """The gradient for the weights, summed a `box` of tiles at a time."""
    accumulator = hl.Func("accumulator")
    (height, width), (across, down, _) = tile, slides(conv.window, inputs)
    along_x = transforms(width, across.axis.kernel)
    along_y = transforms(height, down.axis.kernel)

    cell = _padded(inputs["x"], (across.size, down.size), channel(i, conv.in_channels, runs[0]), n)
    error = _padded(inputs["dy"], (across.out, down.out), channel(o, conv.out_channels, runs[1]), n)
    left, top = x * width, y * height
    patch = _transform(
        *("patch", along_x.patch, along_y.patch, (i, x, y, n, g)),
        lambda u, v: cell(left + u - across.before, top + v - down.before),
    )
    errors = _transform(
        "tile", along_x.tile, along_y.tile, (o, x, y, n, g), lambda u, v: error(left + u, top + v)
    )

    sizes = (_ceil(across.out, width), _ceil(down.out, height), 1, inputs.size("mb", conv.batch))
    chunks = Chunks(sizes, box, shares)
    cells, (tx, ty, _, image) = chunks.cells("cell")
    axes, where = (i, o, kx, ky, kz, g), (kx, ky, tx, ty, image, g)
    accumulator[*axes, *CHUNK] = 0.0
    accumulator[*axes, *CHUNK] += patch.whole[i, *where] * errors.whole[o, *where]
    sums = total("dw", chunks, axes, accumulator, conv.has_long_sums)

    back = _transform(
        *("filter", along_x.filter.T, along_y.filter.T, (i, o)),
        lambda u, v: sums.merged[i, o, u, v, 0, 0],
    )
    dw = hl.Func("dw")
    dw[kx, ky, kz, i, o] = back.whole[i, kx, ky, o]
    db, bias = conv_weights.bias_gradient(conv, inputs)
    return WinogradWeightsStages(
        (dw, db), patch.whole, errors.whole, accumulator, cells, sums, bias, patch, errors, back
    )


def _padded(
    maps: hl.Func, sizes: Sequence[Size], which: hl.Expr, image: hl.Expr
) -> Callable[[hl.Expr, hl.Expr], hl.Expr]:
    """Return one channel of one image, as a function that is 0 outside it."""

    def cell(*place: hl.Expr) -> hl.Expr:
        column, row = (hl.clamp(p, 0, size - 1) for p, size in zip(place, sizes, strict=True))
        inside = (column == place[0]) & (row == place[1])
        return hl.select(inside, maps[column, row, 0, which, image], 0.0)

    return cell


def _transform(
    name: str,
    along_a: Matrix,
    along_b: Matrix,
    axes: Sequence[hl.Var],
    grid: Callable[[hl.Expr, hl.Expr], hl.Expr],
) -> Transform:
    """Index the result by the first of `axes`, then `a` and `b`, and then the others."""
    half, whole, (first, *rest) = hl.Func(f"{name}_half"), hl.Func(name), axes
    half[first, a, b, *rest] = _times(along_b, b, lambda v: grid(a, hl.i32(v)))
    whole[first, a, b, *rest] = _times(along_a, a, lambda u: half[first, u, b, *rest])
    return Transform(half, whole, (len(along_a), len(along_b)))


def _times(matrix: Matrix, row: hl.Var, column: Callable[[int], hl.Expr]) -> hl.Expr:
    """Multiply a column by one row of a constant matrix. Unrolling `row` removes the choice.

    Terms are grouped so that rows repeat each other's sums: those for opposite points have the
    same even and odd parts, and columns for opposite points enter only as sum and difference.
    """
    height, width = matrix.shape
    parities = [range(k, width, 2) for k in (0, 1)]
    pairs = [range(k, min(k + 2, width)) for k in range(0, width, 2)]
    groups = parities if height >= width else pairs

    def dot(numbers: Matrix) -> hl.Expr:
        parts = []
        for group in groups:
            if terms := [j for j in group if numbers[j]]:
                lead = numbers[terms[-1]]
                shared = _sum([hl.f32(float(numbers[j] / lead)) * column(j) for j in terms])
                parts.append(hl.f32(float(lead)) * shared)
        return _sum(parts)

    return hl.mux(row, list(map(dot, matrix))) if height > 1 else dot(matrix[0])


def _sum(terms: Sequence[hl.Expr]) -> hl.Expr:
    return functools.reduce(operator.add, terms)


def _ceil(size: Size, part: Size) -> Size:
    return (size + part - 1) // part
