"""Winograd's minimal filtering F(m, r): m outputs of an r-tap filter from m + r - 1 products.

The matrices are those of Toom-Cook: evaluate both operands as polynomials at a few points,
multiply, and interpolate. Filtering is the transpose of that product.
"""

import functools
import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.conv import ConvGeometry
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Layout, Tensor

Matrix: TypeAlias = NDArray[np.float64]

MAX_PATCH = 8
MAX_KERNEL = 5
_MAGNITUDES = {
    1: (),
    2: (),
    3: (1,),
    4: (1,),
    5: (0.5, 1.5),
    6: (0.625, 1.5),  # a quarter of the rounding error of the usual 1 and 2
    7: (0.25, 0.875, 1.875),
    8: (0.5, 1, 2),
}


def points(patch: int) -> list[float]:
    """Return the finite points. They come in pairs of opposite sign, whose sums share terms."""
    pairs = [sign * magnitude for magnitude in _MAGNITUDES[patch] for sign in (1, -1)]
    return pairs + [0] * (patch - 1 - len(pairs))


@dataclass(frozen=True)
class Transforms:
    """Each has a row for each point. The outputs are `tile.T @ (filter @ w * patch @ x)`."""

    patch: Matrix
    filter: Matrix
    tile: Matrix


@functools.cache
def transforms(outputs: int, taps: int) -> Transforms:
    size = outputs + taps - 1
    finite = np.array(points(size), np.float64)

    def evaluation(terms: int) -> Matrix:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(finite, terms, increasing=True), at_infinity])

    # Lagrange's denominators go to the filter, which leaves the patch short binary fractions.
    scale = np.array([[math.prod(p - q for q in finite if q != p)] for p in finite] + [[1.0]])
    interpolation = np.linalg.inv(evaluation(size)).T
    return Transforms(
        np.round(interpolation * scale, 12), evaluation(taps) / scale, evaluation(outputs)
    )


def unsupported_reason(conv: ConvGeometry) -> str | None:
    """Say why a canonical problem is beyond the algorithm, if it is."""
    depth, *plane = conv.window
    kernel = max(axis.kernel for axis in plane)
    reasons = {
        "needs one group": conv.groups > 1,
        "needs a stride of 1": any(axis.stride > 1 for axis in conv.window),
        "needs a dilation of 1": any(axis.extent > axis.kernel for axis in conv.window),
        "needs one or two spatial axes": (
            depth.size > 1 or not depth.pointwise or "id" in conv.dynamic
        ),
        f"needs a kernel of 2 to {MAX_KERNEL} taps along an axis": not 1 < kernel <= MAX_KERNEL,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


@dataclass(frozen=True)
class FilterTransform(Problem):
    """Weights (O, I, 1, kh, kw), evaluated at the points of a patch and laid out for a kernel."""

    source: Tensor
    tile: tuple[int, int]
    """Height and width."""
    backward: bool
    """Whether the filters are first flipped, and their two kinds of channel exchanged."""
    layout: Layout

    def __post_init__(self) -> None:
        self.check_sizes()

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    def _outputs(self) -> tuple[Tensor, ...]:
        shape, step = self.source.shape, -1 if self.backward else 1
        patch = (side + taps - 1 for side, taps in zip(self.tile, shape[3:], strict=True))
        labels = self.source.labels[::step]
        return (Tensor("y", (*shape[:2][::step], *patch), self.layout, labels=labels),)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.source.shape))} for tiles of {self.tile[0]}x{self.tile[1]}"
