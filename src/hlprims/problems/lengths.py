"""The length of an axis as a formula of a problem's free sizes.

Python, Halide and a bundle's C all evaluate these: a constant times some staircases. A window's
output is one staircase, and a flattened feature map has one for each of its axes.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from hlprims.problems.tensor import Tensor


class Stair(NamedTuple):
    """`(size + offset) // divisor`, for the size of this label."""

    label: str
    offset: int = 0
    divisor: int = 1

    def at(self, sizes: Mapping[str, Any]) -> Any:
        return (sizes[self.label] + self.offset) // self.divisor


class Length(NamedTuple):
    scale: int
    stairs: tuple[Stair, ...] = ()

    def at(self, sizes: Mapping[str, Any]) -> Any:
        """Evaluate it for sizes that are numbers, or Halide expressions."""
        return math.prod((stair.at(sizes) for stair in self.stairs), start=self.scale)


def product(lengths: Iterable[Length]) -> Length:
    scales, stairs = zip(*lengths, strict=True)
    return Length(math.prod(scales), sum(stairs, ()))


def lengths_of(tensor: Tensor, known: Mapping[str, Length]) -> tuple[Length, ...]:
    """Return a tensor's shape, given the lengths of the labels that are not constant."""
    return tuple(known.get(tensor.label(axis), Length(n)) for axis, n in enumerate(tensor.shape))
