"""A long sum over pixels and images, cut up so that caches and threads can work on it.

The cuts decide the order of the additions, and so the rounding. They never depend on the threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import floats
from hlprims.algorithms.base import Size

CHUNK = hl.vars("chunk_x chunk_y chunk_z chunk_n")
SHARE = hl.vars("share_x share_y share_z share_n")


@dataclass(frozen=True)
class Chunks:
    """Boxes that tile the space `[x, y, z, n]`, dealt out along each axis to a few shares."""

    sizes: Sequence[Size]
    box: Sequence[int]
    most_shares: Sequence[int]

    @property
    def counts(self) -> list[Size]:
        return [(size + side - 1) // side for size, side in zip(self.sizes, self.box, strict=True)]

    @property
    def shares(self) -> list[Size]:
        pairs = zip(self.counts, self.most_shares, strict=True)
        return [hl.min(hl.i32(count), most) if most > 1 else 1 for count, most in pairs]

    def cells(self, name: str) -> tuple[hl.RDom, list[hl.Expr]]:
        """Return a domain over the box at `CHUNK`, and the coordinates of its cells."""
        domain = hl.RDom([(0, side) for side in self.box], name)
        coordinates = []
        for axis, (size, side) in enumerate(zip(self.sizes, self.box, strict=True)):
            coordinate = CHUNK[axis] * side + domain[axis]
            if side > 1 and not (isinstance(size, int) and size % side == 0):
                domain.where(coordinate < size)
                coordinate = hl.unsafe_promise_clamped(coordinate, 0, size - 1)
            coordinates.append(coordinate)
        return domain, coordinates

    def turns(self, name: str) -> tuple[hl.RDom, list[hl.Expr]]:
        """Return a domain over the boxes that `SHARE` is dealt, and their places."""
        deals = list(zip(self.counts, self.shares, strict=True))
        domain = hl.RDom([(0, (count + shares - 1) // shares) for count, shares in deals], name)
        places = []
        for axis, (count, shares) in enumerate(deals):
            place = domain[axis] * shares + SHARE[axis]
            if self.most_shares[axis] > 1:
                domain.where(place < count)
                place = hl.min(place, count - 1)
            places.append(place)
        return domain, places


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


def total(name: str, chunks: Chunks, axes: Sequence[hl.Var], part: hl.Func, is_long: bool) -> Total:
    """Sum `part`, which is indexed by `axes` and then `CHUNK`, over all chunks."""
    running, subtotal, merged = hl.funcs(f"{name}_running {name}_subtotal {name}_merged")
    turns, places = chunks.turns(f"{name}_turn")
    running[*axes, *SHARE] = floats.summand(0.0, is_long)
    running[*axes, *SHARE] += floats.summand(part[*axes, *places], is_long)
    subtotal[*axes, *SHARE] = hl.f32(running[*axes, *SHARE])
    if max(chunks.most_shares) == 1:
        merged[*axes] = subtotal[*axes, 0, 0, 0, 0]
    else:
        each = hl.RDom([(0, shares) for shares in chunks.shares], f"{name}_share")
        merged[*axes] = 0.0
        merged[*axes] += subtotal[*axes, each.x, each.y, each.z, each.w]
    return Total(running, turns, subtotal, merged)
