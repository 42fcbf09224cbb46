"""What an algorithm is given, and what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import halide as hl

Size: TypeAlias = int | hl.Expr
"""An Expr if the size is known only at run time."""

x, y, z, c, g, n = hl.vars("x y z c g n")


@dataclass(frozen=True)
class Inputs:
    """The problem's tensors by name, in logical coordinates whatever their layout."""

    views: Mapping[str, hl.Func]
    dynamic_sizes: Mapping[str, hl.Expr]
    origin: hl.Expr
    """Zero, which Halide learns only after it has worked out what each stage reads."""

    def __getitem__(self, name: str) -> hl.Func:
        return self.views[name]

    def size(self, label: str, static: int) -> Size:
        return self.dynamic_sizes.get(label, static)


def promised(index: hl.Expr, size: Size, origin: hl.Expr) -> hl.Expr:
    """Tell Halide that an index which a clamp or a condition keeps within `size` does stay there.

    The simplifier drops a clamp that a condition on the loop makes needless. Bounds inference
    then does without both, and finds the read out of bounds. It would drop a promise of constant
    bounds too, so these are measured from `Inputs.origin`.
    """
    return hl.unsafe_promise_clamped(index, origin, origin + size - 1)


@dataclass(frozen=True)
class Stages:
    """Everything that a schedule may name. Each algorithm adds its own."""

    results: tuple[hl.Func, ...]
    """A pure Func for each of the problem's outputs, in logical coordinates."""
