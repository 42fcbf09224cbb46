"""What an algorithm is given, and what it returns."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import halide as hl

from hlprims.problems.tensor import Tensor
from hlprims.problems.types import FACTORS, Factors

Size: TypeAlias = int | hl.Expr
"""An Expr if the size is known only at run time."""

AXES_JOINT = "__"
"""Stands between the names of a reduction domain's axes, in the domain's own name."""

x, y, z, c, g, n = hl.vars("x y z c g n")
phase = hl.Var("phase")
"""Backward through a stride, neighbours in a row have different taps, and every stride-th element
has the same. So a row is indexed by `x` and `phase`, which mean column `x * stride + phase`."""


@dataclass(frozen=True)
class Prefetch:
    """What a product fetches for later, as `forms/prefetch.py` explains."""

    ahead: hl.Func
    """Indexed by a cache line, and then by a `place`."""
    buffer: hl.ImageParam
    lines: int
    """In an iteration of the inner loop."""
    place: Callable[[hl.RDom], list[hl.Expr]]


@dataclass(frozen=True)
class Inputs:
    """The problem's tensors by name, in logical coordinates whatever their layout."""

    views: Mapping[str, hl.Func]
    dynamic_sizes: Mapping[str, hl.Expr]
    buffers: Mapping[str, hl.ImageParam]
    """What lies behind the views, for a schedule to prefetch."""
    origin: hl.Expr
    """Zero, which Halide learns only after it has worked out what each stage reads."""
    factors: Factors = field(default=FACTORS["float32"], kw_only=True)
    """How the views of a product's data and weights hold their numbers."""
    threads: Size = field(default=1, kw_only=True)
    """For the loop nest, which finds it on its output. No algorithm may read it."""
    prefetch: Prefetch | None = field(default=None, kw_only=True)

    def __getitem__(self, name: str) -> hl.Func:
        return self.views[name]

    def size(self, label: str, static: int) -> Size:
        return self.dynamic_sizes.get(label, static)

    def extent(self, tensor: Tensor, axis: int) -> Size:
        return self.size(tensor.label(axis % len(tensor.shape)), tensor.shape[axis])

    def broadcast(self, tensor: Tensor, where: Sequence[hl.Expr]) -> list[hl.Expr]:
        """Index the tensor's leading axes, last first. One of length 1 serves every coordinate."""
        index = []
        for axis, coordinate in enumerate(reversed(where)):
            size = self.extent(tensor, axis)
            if isinstance(size, int):
                index.append(coordinate if size > 1 else 0)
            else:
                may_be_one = tensor.label(axis).endswith("_mb")
                index.append(hl.min(coordinate, size - 1) if may_be_one else coordinate)
        return index[::-1]


@dataclass(frozen=True)
class Stages:
    """Everything that a schedule may name. Each algorithm adds its own."""

    results: tuple[hl.Func, ...]
    """A pure Func for each of the problem's outputs, in logical coordinates."""
    prefetch: Prefetch | None = field(default=None, kw_only=True)
    """If the knobs ask for it."""


def func(name: str, axes: Iterable[hl.Var], value: Any) -> hl.Func:
    defined = hl.Func(name)
    defined[tuple(axes)] = value
    return defined


def domain(**extents: Size) -> hl.RDom:
    """Return a reduction domain with these axes, innermost first.

    Halide names only a whole domain, so that name carries those of the axes, for the printers.
    """
    return hl.RDom([(0, extent) for extent in extents.values()], AXES_JOINT.join(extents))


def sum_of(terms: Iterable[hl.Expr]) -> hl.Expr:
    return functools.reduce(operator.add, terms)


def ceil_div(size: Size, part: Size) -> Size:
    return (size + part - 1) // part


def remainder(index: hl.Expr, size: int, lanes: int) -> hl.Expr:
    """Return `index % size` as whole vectors and a lane.

    Halide sees through a plain remainder for one vector, but gathers a vector of packs.
    """
    if not 1 < lanes < size or size % lanes:
        return index % size
    return index // lanes % (size // lanes) * lanes + index % lanes
