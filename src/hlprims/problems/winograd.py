"""Winograd's minimal filtering F(m, r): m outputs of an r-tap filter from m + r - 1 products.

The matrices are those of Toom-Cook: evaluate both operands as polynomials at a few points,
multiply, and interpolate. Filtering is the transpose of that product.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.conv import Conv, ConvGeometry
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Layout, Tensor, ceil_div
from hlprims.problems.window import Axis

Matrix: TypeAlias = NDArray[np.float64]

MAX_PATCH = 8
MAX_KERNEL = 5
MAX_STRIDE = 4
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
def transforms(outputs: int, taps: int, scales_filter: bool = True) -> Transforms:
    """Lagrange's denominators go to the filter, unless its transform is the one that repeats."""
    size = outputs + taps - 1
    finite = np.array(points(size), np.float64)

    def evaluation(terms: int) -> Matrix:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(finite, terms, increasing=True), at_infinity])

    # With them in the filter, the patch has only short binary fractions.
    scale = np.array([[math.prod(p - q for q in finite if q != p)] for p in finite] + [[1.0]])
    scale = scale if scales_filter else np.ones_like(scale)
    interpolation = np.linalg.inv(evaluation(size)).T
    return Transforms(
        np.round(interpolation * scale, 12), evaluation(taps) / scale, evaluation(outputs)
    )


def phases(axis: Axis) -> int:
    """Return how many of every `stride` neighbouring elements some tap reads."""
    return min(axis.stride, axis.kernel)


def taps(axis: Axis) -> int:
    """Return the most taps that fall on one phase."""
    return ceil_div(axis.kernel, axis.stride)


def by_phase(conv: Conv) -> Conv:
    """Return the unstrided convolution that has each phase of the input as channels of its own."""
    if all(axis.stride == 1 for axis in conv.window):
        return conv
    window = tuple(Axis(axis.out + taps(axis) - 1, taps(axis)) for axis in conv.window)
    channels = conv.in_channels * math.prod(map(phases, conv.window))
    return replace(conv, in_channels=channels, window=window, post=())


def unsupported_reason(conv: ConvGeometry, is_strided: bool = False) -> str | None:
    """Say why a canonical problem is beyond the algorithm, or its polyphase form, if it is."""
    depth, *plane = conv.window
    stride = max(axis.stride for axis in conv.window)
    reasons = {
        "needs one group": conv.groups > 1,
        "needs a stride of 1": stride > 1 and not is_strided,
        f"needs a forward pass with a stride of 2 to {MAX_STRIDE}": (
            is_strided and not (isinstance(conv, Conv) and 1 < stride <= MAX_STRIDE)
        ),
        "needs a dilation of 1": any(axis.extent > axis.kernel for axis in conv.window),
        "needs one or two spatial axes": (
            depth.size > 1 or not depth.pointwise or "id" in conv.dynamic
        ),
        f"needs a kernel of 2 to {MAX_KERNEL} taps along an axis"
        + ", for each phase" * is_strided: (not 1 < max(map(taps, plane)) <= MAX_KERNEL),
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
    stride: tuple[int, int] = (1, 1)
    """With one, each phase of the taps becomes a filter for input channels of its own."""
    is_scaled: bool = True
    """Whether the filters take the denominators of the interpolation."""

    @property
    def axes(self) -> list[Axis]:
        """Height and width, of which only the kernel and the stride matter."""
        return [Axis(1, *pair) for pair in zip(self.source.shape[3:], self.stride, strict=True)]

    def __post_init__(self) -> None:
        self.check_sizes()

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    def _outputs(self) -> tuple[Tensor, ...]:
        step = -1 if self.backward else 1
        outputs, inputs = self.source.shape[:2][::step]
        patch = (side + taps(axis) - 1 for side, axis in zip(self.tile, self.axes, strict=True))
        shape = (outputs, inputs * math.prod(map(phases, self.axes)), *patch)
        return (Tensor("y", shape, self.layout, labels=self.source.labels[::step]),)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.source.shape))} for tiles of {self.tile[0]}x{self.tile[1]}"
