"""A long sum over pixels and images, cut up so that caches and threads can work on it.

The cuts decide the order of the additions, and so the rounding. They never depend on the threads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Size

chunk, share = hl.vars("chunk share")


@dataclass(frozen=True)
class Chunks:
    """Boxes that tile the space `[x, y, z, n]`, dealt out in runs to a bounded number of shares."""

    sizes: Sequence[Size]
    box: Sequence[int]
    most_shares: int

    @property
    def counts(self) -> list[Size]:
        return [(size + side - 1) // side for size, side in zip(self.sizes, self.box, strict=True)]

    @property
    def count(self) -> hl.Expr:
        return hl.i32(math.prod(self.counts))

    @property
    def shares(self) -> Size:
        return hl.min(self.count, self.most_shares) if self.most_shares > 1 else 1

    def cells(self, name: str) -> tuple[hl.RDom, list[hl.Expr]]:
        """Return a domain over the box numbered `chunk`, and the coordinates of its cells."""
        domain = hl.RDom([(0, side) for side in self.box], name)
        return domain, self.locate(domain, chunk)

    def locate(self, domain: hl.RDom, number: hl.Expr) -> list[hl.Expr]:
        """Confine the first four axes of a domain to a box, and return their coordinates."""
        coordinates = []
        for axis, (size, side, count) in enumerate(
            zip(self.sizes, self.box, self.counts, strict=True)
        ):
            coordinate, number = number % count * side + domain[axis], number // count
            if side > 1 and not (isinstance(size, int) and size % side == 0):
                domain.where(coordinate < size)
                coordinate = hl.unsafe_promise_clamped(coordinate, 0, size - 1)
            coordinates.append(coordinate)
        return coordinates

    @property
    def run(self) -> hl.Expr:
        """The most boxes in a share."""
        return (self.count + self.shares - 1) // self.shares

    def dealt(self, domain: hl.RDom, turn: hl.RVar) -> hl.Expr:
        """Return the number of the box that `share` gets at this turn, if it gets one."""
        each, extra = self.count // self.shares, self.count % self.shares
        if self.most_shares > 1:
            domain.where(turn < each + hl.i32(share < extra))
        return share * each + hl.min(share, extra) + turn


@dataclass(frozen=True)
class Total:
    """The stages that add up what the chunks yield."""

    running: hl.Func
    """A share's sum so far."""
    turns: hl.RDom
    subtotal: hl.Func
    """A share's finished sum."""
    merged: hl.Func
    """The sum of the shares."""


def total(chunks: Chunks, axes: Sequence[hl.Var], part: Callable[[hl.Expr], hl.Expr]) -> Total:
    """Sum `part`, a function of a chunk's number and of `axes`, over all chunks."""
    running, subtotal, merged = hl.funcs("running subtotal merged")
    turns = hl.RDom([(0, chunks.run)], "turn")
    running[*axes, share] = 0.0
    running[*axes, share] += part(chunks.dealt(turns, turns.x))
    subtotal[*axes, share] = running[*axes, share]
    merge(merged, chunks, axes, subtotal)
    return Total(running, turns, subtotal, merged)


def merge(merged: hl.Func, chunks: Chunks, axes: Sequence[hl.Var], subtotal: hl.Func) -> None:
    if chunks.most_shares == 1:
        merged[*axes] = subtotal[*axes, 0]
        return
    merged[*axes] = 0.0
    merged[*axes] += subtotal[*axes, hl.RDom([(0, chunks.shares)], "shares").x]
