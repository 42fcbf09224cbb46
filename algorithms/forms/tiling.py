"""Winograd's geometry: a feature map as tiles, and the small transforms that act on each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import halide as hl

from hlprims.algorithms.base import Size, c, ceil_div, domain, func, sum_of, x, y
from hlprims.algorithms.forms import row_scales
from hlprims.algorithms.forms.chunks import Chunked
from hlprims.algorithms.forms.row_scales import ScaledRows
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import channel_run
from hlprims.problems.window import Axis
from hlprims.problems.winograd import Matrix, Transforms, phases, taps, transforms

a, b, t, strip, block = hl.vars("a b t strip block")
"""A point's column and row in a patch; a tile's number in its strip; a block of input channels."""

Grid: TypeAlias = Callable[[hl.Expr, hl.Expr], hl.Expr]
"""Gives the value at a column and a row of a patch, a filter or a tile."""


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
    is_copied: bool
    """Whether the patches are read from a padded copy, in which the images lie below each other."""
    filter: "Transform | None"
    """The transform of the weights, unless they come transformed."""
    filter_taps: hl.Func | None
    """What that transform reads."""
    matrices: Sequence[Transforms]
    """Along x and along y."""
    falls_back: bool
    """Whether the tiles that mix unlike magnitudes are computed directly."""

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

    def corner(self) -> tuple[hl.Expr, hl.Expr]:
        """Return where that tile's patch starts, if the padded images lie below each other."""
        (width, height), row = self.tile, t // self.columns
        halo = taps(self.window.slides[1].axis) - 1
        return self.place()[0] * width, row * height + row // self.grid[1] * halo

    def patches(self, name: str, channels: int) -> tuple[hl.Func, Grid]:
        """Return those images, and what tile `t` reads in channel `c` of all phases."""
        axes, (left, top) = [slide.axis for slide in self.window.slides[:2]], self.corner()
        halo, count = taps(axes[1]) - 1, channels * phases(axes[0]) * phases(axes[1])
        pitch, last = self.grid[1] * self.tile[1] + halo, self.batch - 1
        within, *phase = phase_of(hl.min(c, count - 1) if self.is_copied else c, channels, axes)
        element = _element(self, name, within, (x, y % pitch), hl.min(y // pitch, last), phase)
        if not self.is_copied:
            source = func("source", (c, x, y), element)
            return source, patch_of(self, name, within, self.place(), phase)
        copy = func("source", (c, x, y), hl.select(c < count, element, 0))
        return copy, lambda u, v: copy[c, left + u, top + v]

    def weights(self, channel: hl.Expr) -> hl.Expr:
        """Return the weight from an input channel to channel `c`, at the point `[a, b]`."""
        return self.filter.whole[c, a, b, channel] if self.filter else self["w"][a, b, channel, c]

    def summand(self, total: hl.Expr, rows: ScaledRows | None) -> hl.Expr:
        """Return the sum of a block of channels, in the type in which blocks are added up."""
        if rows:
            assert isinstance(rows.count, int)
            weights = row_scales.packed_scale(self.weights, rows.count, self.factors.pack)
            return row_scales.rescaled(total, weights, rows.stored_scale(a, b, t, strip))
        # From here on integers may wrap, which is defined only for unsigned ones.
        return hl.f32(total) if self.factors.sums == "float32" else hl.u32(total)

    def number(self, column: hl.Expr, row: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """Undo `place`, for a row that runs on through the batch."""
        if isinstance(self.columns, int) and self.columns == self.grid[0]:
            return row * self.columns + column, 0
        return row * self.columns + column % self.columns, column // self.columns


@dataclass(frozen=True)
class ChunkedTiles(Chunked):
    tile: tuple[int, int]

    @property
    def matrices(self) -> list[Transforms]:
        axes = zip(self.tile, self.window.slides, strict=False)
        return [transforms(outputs, taps(slide.axis)) for outputs, slide in axes]


@dataclass(frozen=True)
class Transform:
    """Multiplies a small grid `[a, b]` by a matrix from each side."""

    half: hl.Func
    """After the first, which acts along `b`."""
    whole: hl.Func
    size: tuple[int, int]
    """Of the result, along `a` and `b`."""


def scaled_patches(patch: Transform, count: int, dtype: str) -> ScaledRows:
    row = (a, b, t, strip)
    return row_scales.scaled_rows("point", lambda k: patch.whole[k, *row], row, count, dtype)


def channel_blocks(
    count: int, depth: int, pack: int = 1, **others: int
) -> tuple[hl.RDom, hl.RDom, hl.Expr]:
    """Return domains over the channels of a `block` and over the blocks, and the channel.

    The first has a further axis for each of `others`.
    """
    channels = domain(ic=min(depth, count), **others)
    ic = block * depth + channels.x
    if count > depth and count % depth:
        # A condition or a bound that could differ within a pack would take the dot product apart.
        step, steps = block * (depth // pack) + channels.x // pack, count // pack
        channels.where(step < steps)
        ic = hl.unsafe_promise_clamped(step, 0, steps - 1) * pack + channels.x % pack
    return channels, domain(ic_block=ceil_div(count, depth)), ic


def divided(multiple: hl.Expr, divisor: int) -> hl.Expr:
    """Divide a multiple of the divisor that has wrapped in 32 bits, where the quotient fits."""
    twos = divisor & -divisor
    inverse = hl.u32(pow(divisor // twos, -1, 2**32))
    return hl.i32(multiple * inverse) >> twos.bit_length() - 1


def phase_of(channel: hl.Expr, channels: int, axes: Sequence[Axis]) -> list[hl.Expr]:
    """Take a channel of a strided layer apart: the input's own, and the phase along x and y."""
    across, down = map(phases, axes)
    if across == down == 1:
        return [channel, 0, 0]
    # Counted in runs, a vector of channels is seen to lie in one phase.
    run = channel_run(channels)
    phase, first = channel // run // (channels // run), channel // run % (channels // run) * run
    return [first + channel % run, phase % across, phase // across]


def patch_of(
    inputs: Tiled | ChunkedTiles,
    name: str,
    channel: hl.Expr,
    place: Sequence[hl.Expr],
    phase: Sequence[hl.Expr] = (0, 0),
) -> Grid:
    """Return the elements that the tile at a column, row and image reads."""
    (column, row, image), (width, height) = place, inputs.tile
    return lambda u, v: _element(
        inputs, name, channel, (column * width + u, row * height + v), image, phase
    )


def _element(
    inputs: Windowed,
    name: str,
    channel: hl.Expr,
    at: Sequence[hl.Expr],
    image: hl.Expr,
    phase: Sequence[hl.Expr],
) -> hl.Expr:
    axes = zip(at, phase, inputs.window.slides, strict=False)
    there = (position * slide.axis.stride + offset - slide.lead for position, offset, slide in axes)
    return inputs.window.padded(inputs[name], channel, image, (*there, 0))


def transform(
    name: str,
    along: Sequence[Matrix],
    axes: Sequence[hl.Var],
    grid: Grid,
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

    is_whole = matrix.dtype.kind == "i"

    def times(number: float, value: hl.Expr) -> hl.Expr:
        if not is_whole:
            return hl.f32(float(number)) * value
        return value * int(number) if number > 0 else 0 - value * int(-number)

    def dot(numbers: Matrix) -> hl.Expr:
        parts = []
        for group in groups:
            if terms := [j for j in group if numbers[j]]:
                lead = 1 if 1 in numbers[terms] else numbers[terms[-1]]
                if is_whole:
                    lead = math.copysign(math.gcd(*numbers[terms]), numbers[terms[-1]])
                parts.append(
                    times(lead, sum_of(times(numbers[j] / lead, column(j)) for j in terms))
                )
        return sum_of(parts)

    return hl.mux(row, list(map(dot, matrix))) if height > 1 else dot(matrix[0])
