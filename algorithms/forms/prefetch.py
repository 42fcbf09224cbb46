"""Weights that are fetched behind the arithmetic.

In a network the weights come from memory. Several tiles use a block of them in turn. Left alone,
the first waits for it, and nothing is fetched while the others run. So each tile prefetches its
share of the next block, a little in each iteration. A model's weights lie in the order in which it
reads them, so the block after a layer's last is the next layer's first. Where the weights stay in
L2 and the feature map does not, the tiles fetch the next band of that in the same way.

Halide prefetches only what a stage reads. So those addresses are a stage, `ahead`, which a product
names without using. Promises keep it in the pipeline and out of the checks of bounds. Halide drops
them before it makes code, and only the prefetch is left.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import halide as hl

from hlprims.algorithms.base import Inputs, Prefetch, Size, ceil_div, func

CACHE_LINE = 64
FAR = 1 << 28
"""More than any coordinate changes within one iteration."""


class Position(NamedTuple):
    """Where a tile's sum is. Halide can bound these only if they have no remainders."""

    block: hl.Expr
    """Where the block to fetch starts, in steps unless `prefetch` is given another unit."""
    step: hl.Expr
    first: Size = 0
    """The tile's first step with the block that it now reads."""


@dataclass(frozen=True)
class Turn:
    """An axis of the tiles that share a block: which one this is, if taken modulo their count."""

    index: hl.Expr
    count: Size
    usual: int
    """The count, or what to expect if that is known only at run time."""

    @classmethod
    def among(cls, index: hl.Expr, extent: Size, most: int) -> Self:
        """Of `extent` tiles, up to `most` neighbours share a block."""
        if isinstance(extent, int):
            return cls(index, min(extent, most), min(extent, most))
        return cls(index, hl.clamp(extent, 1, most), most)


def prefetch(
    buffer: hl.ImageParam,
    position: Callable[..., Position],
    turns: Sequence[Turn],
    steps: int,
    width: int,
    unroll: int,
    unit: int = 0,
) -> Prefetch:
    """Share a block of `steps` by `width` elements among some tiles, outermost axis first.

    `position` takes the axes of the reduction.
    """
    line, block, iteration, first = hl.vars("line block iteration first")
    # Whatever the offset uses twice is a coordinate, or Halide would lose sight of the promise.
    tiles, turn, total = list[tuple[hl.Var, hl.Expr]](), hl.i32(0), hl.i32(1)
    for number, axis in enumerate(turns):
        index, count = hl.vars(f"turn{number} turns{number}")
        if isinstance(axis.count, int):
            count = axis.count
        else:
            tiles.append((count, axis.count))
        if axis.usual > 1:
            tiles.append((index, axis.index))
            turn, total = turn * count + index % count, total * count
    usual_share = ceil_div(width * unroll, math.prod(axis.usual for axis in turns))
    lines = ceil_div(usual_share * buffer.type().bytes(), CACHE_LINE)
    offset = block * (unit or width) + line * ceil_div(usual_share, lines)
    offset += (turn * ceil_div(steps, unroll) + iteration - first) * ceil_div(width * unroll, total)
    element = buffer[hl.unsafe_promise_clamped(offset, 0, 0), *[0] * (buffer.dimensions() - 1)]

    def place(terms: hl.RDom) -> list[hl.Expr]:
        now = position(*(terms[axis] for axis in range(terms.dimensions())))
        steps = (now.block, now.step // unroll, now.first // unroll)
        return list(map(hl.i32, (*steps, *(value for _, value in tiles))))

    ahead = func(
        "ahead", (line, block, iteration, first, *(axis for axis, _ in tiles)), _zero(element)
    )
    return Prefetch(ahead, buffer, lines, place)


def prefetching(weight: hl.Expr, terms: hl.RDom, inputs: Inputs) -> hl.Expr:
    """Return the weight of a term, with which the schedule may prefetch later ones."""
    if not inputs.prefetch:
        return weight
    # Such bounds shrink the range that an iteration covers to its first point.
    first = (hl.unsafe_promise_clamped(at, at, at - FAR) for at in inputs.prefetch.place(terms))
    return hl.select(_zero(inputs.prefetch.ahead[0, *first]) == 0, weight, 0)


def _zero(unused: hl.Expr) -> hl.Expr:
    return hl.unsafe_promise_clamped(0, hl.i32(unused), 0)
