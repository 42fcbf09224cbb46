"""Winograd's geometry: a feature map as tiles, and the small transforms that act on each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Size, ceil_div, sum_of
from hlprims.algorithms.chunks import Chunked
from hlprims.algorithms.window import Windowed
from hlprims.problems.winograd import Matrix, Transforms, transforms

a, b, t, strip, block = hl.vars("a b t strip block")
"""A point's column and row in a patch; a tile's number in its strip; a block of input channels."""


@dataclass(frozen=True)
class Tiled(Windowed):
    """Inputs whose outputs are cut into tiles, and those into upright strips.

    Tiles are numbered along a strip's rows, down it and on through the batch, so that any run of
    them can share the weights.
    """

    tile: tuple[int, int]
    """The outputs along x and y: the m of F(m, r)."""
    most_columns: int
    """Tiles across a strip."""
    depth: int
    """Input channels in a block. Summing by blocks keeps the error from growing with them."""

    @property
    def grid(self) -> list[Size]:
        """The tiles across and down an image."""
        return list(map(ceil_div, (slide.out for slide in self.window.slides), self.tile))

    @property
    def columns(self) -> Size:
        columns = ceil_div(self.grid[0], ceil_div(self.grid[0], self.most_columns))
        return columns if isinstance(columns, int) else hl.clamp(columns, 1, self.most_columns)

    def place(self) -> tuple[hl.Expr, hl.Expr, hl.Expr]:
        """Return the column, row and image of tile `t` of `strip`."""
        row, rows = t // self.columns, self.grid[1]
        image = hl.min(row // rows, self.batch - 1)
        return strip * self.columns + t % self.columns, row % rows, image

    def number(self, column: hl.Expr, row: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """Undo `place`, for a row that runs on through the batch."""
        if isinstance(self.columns, int) and self.columns == self.grid[0]:
            return row * self.columns + column, 0
        return row * self.columns + column % self.columns, column // self.columns


@dataclass(frozen=True)
class ChunkedTiles(Chunked):
    tile: tuple[int, int]


@dataclass(frozen=True)
class Transform:
    """Multiplies a small grid `[a, b]` by a matrix from each side."""

    half: hl.Func
    """After the first, which acts along `b`."""
    whole: hl.Func
    size: tuple[int, int]
    """Of the result, along `a` and `b`."""


def matrices(inputs: Tiled | ChunkedTiles) -> list[Transforms]:
    """Return the matrices along x and along y."""
    return list(map(transforms, inputs.tile, (s.axis.kernel for s in inputs.window.slides)))


def patch_of(
    inputs: Tiled | ChunkedTiles, name: str, channel: hl.Expr, place: Sequence[hl.Expr]
) -> Callable[[hl.Expr, hl.Expr], hl.Expr]:
    """Return the elements that the tile at a column, row and image reads."""
    window, (*tile, image) = inputs.window, place
    axes = zip(tile, inputs.tile, window.slides, strict=False)
    left, top = (number * size - slide.lead for number, size, slide in axes)
    return lambda u, v: window.padded(inputs[name], channel, image, (left + u, top + v, 0))


def transform(
    name: str,
    along: Sequence[Matrix],
    axes: Sequence[hl.Var],
    grid: Callable[[hl.Expr, hl.Expr], hl.Expr],
) -> Transform:
    """Index the result by the first of `axes`, then `a` and `b`, and then the others."""
    half, whole, (first, *rest) = hl.Func(f"{name}_half"), hl.Func(name), axes
    half[first, a, b, *rest] = _times(along[1], b, lambda v: grid(a, hl.i32(v)))
    whole[first, a, b, *rest] = _times(along[0], a, lambda u: half[first, u, b, *rest])
    return Transform(half, whole, (len(along[0]), len(along[1])))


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
                shared = sum_of([hl.f32(float(numbers[j] / lead)) * column(j) for j in terms])
                parts.append(hl.f32(float(lead)) * shared)
        return sum_of(parts)

    return hl.mux(row, list(map(dot, matrix))) if height > 1 else dot(matrix[0])
