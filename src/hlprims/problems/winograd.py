"""Winograd's minimal filtering F(m, r): m outputs of an r-tap filter from m + r - 1 products.

The matrices are those of Toom-Cook: evaluate both operands as polynomials at a few points,
multiply, and interpolate. Filtering is the transpose of that product.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hlprims.problems import types
from hlprims.problems.conv import Conv, ConvGeometry, DataPass
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Layout, Tensor, ceil_div, round_up
from hlprims.problems.types import FACTORS, Factors
from hlprims.problems.window import Axis

Matrix: TypeAlias = NDArray[Any]

MAX_PATCH = 8
MAX_KERNEL = 5
MAX_STRIDE = 4
WINDOW_ERROR = 1e-3
"""What "auto" allows an output, as a share of the sum of |w| times its window's largest |x|."""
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
MAX_WHOLE_PATCH = 6
_FRACTIONS = (((1, 1), (-1, 1), (2, 1), (-2, 1)), ((1, 1), (-1, 1), (2, 1), (-1, 2)))
"""Points for integers, beside 0 and infinity. The usual ones take the fewest additions, but lose
three bits along each axis. With -1/2 for -2 no two points are a multiple of 4 apart, and one bit
is lost: a 3x3 layer is then exact up to 1,827 channels, and not 114."""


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
    divisor: int = 1
    """If all three are whole numbers, the outputs come out so many times too large."""

    @property
    def taps_from_points(self) -> Matrix:
        """Undoes `filter` from the fewest points, and among them those that round least."""
        size, count = self.filter.shape

        def inverse(chosen: Sequence[int]) -> Matrix:
            selection = np.eye(size)[list(chosen)]
            return np.round(np.linalg.solve(selection @ self.filter, selection), 12)

        inverses = map(inverse, itertools.combinations(range(size), count))
        return min(inverses, key=lambda back: (abs(back) @ abs(self.filter)).sum(axis=0).max())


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


def safe_ratio(along: Sequence[Transforms], channels: int, depth: int) -> float:
    """Return how far a patch's largest magnitude may exceed a window's, within `WINDOW_ERROR`.

    The transforms magnify a rounding most if all the weight is on one tap. A sum, taken in blocks
    of `depth`, rounds worst if its terms are equal: it then gains about an ulp in 32 additions.
    """
    gain = math.prod(
        float((abs(m.tile.T) * abs(m.patch).sum(axis=1) @ abs(m.filter)).max()) for m in along
    )
    additions = min(channels, depth) + channels // depth
    return WINDOW_ERROR / (gain * 2**-24 * (1 + additions / 32))


@functools.cache
def whole_transforms(outputs: int, taps: int, fractions: tuple[tuple[int, int], ...]) -> Transforms:
    """Clear Lagrange's denominators: their odd parts in the filter, and the twos in the tile."""
    size = outputs + taps - 1
    chosen = [*fractions[: max(size - 2, 0)], (0, 1), (1, 0)][-size:]

    def evaluation(terms: int) -> Matrix:
        return np.array([[p**j * q ** (terms - 1 - j) for j in range(terms)] for p, q in chosen])

    determinant = round(np.linalg.det(evaluation(size)))
    adjugate = np.rint(np.linalg.inv(evaluation(size)).T * determinant).astype(np.int64)
    common = np.gcd.reduce(adjugate, axis=1, keepdims=True)
    divisor = math.lcm(*(determinant // common.ravel()))
    missing = divisor * common // determinant
    twos = missing & -missing
    return Transforms(
        adjugate // common,
        evaluation(taps) * (missing // twos),
        evaluation(outputs) * twos,
        divisor,
    )


def exact_transforms(tile: Sequence[int], counts: Sequence[int], terms: int) -> list[Transforms]:
    """Return transforms along two axes that give any sum of `terms` products of bytes exactly.

    A transformed patch and filter must each fit int16. All later steps may wrap in 32 bits, and an
    odd divisor has an inverse there, but each factor of two costs a bit. The list is empty if no
    points will do.
    """
    if any(
        outputs + taps - 1 > MAX_WHOLE_PATCH for outputs, taps in zip(tile, counts, strict=True)
    ):
        return []
    for fractions in _FRACTIONS:
        first, second = map(whole_transforms, tile, counts, [fractions] * 2)
        patch, divisor = np.kron(first.patch, second.patch), first.divisor * second.divisor
        # Less its zero point, the data spans 255 with 0 among its values.
        largest_patch = 255 * max(patch.clip(0).sum(1).max(), -patch.clip(max=0).sum(1).min())
        largest_filter = 128 * np.abs(np.kron(first.filter, second.filter)).sum(1).max()
        largest_sum = 255 * 128 * terms * (divisor & -divisor)
        if max(largest_patch, largest_filter) < 2**15 and largest_sum < 2**31:
            return [first, second]
    return []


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
    return replace(conv, in_channels=channels, window=window, post=(), quantization=None)


def factors_for(dtype: str, rounded_to: str = "") -> Factors:
    """Transformed numbers need more digits than they came with."""
    return FACTORS["int16" if dtype in types.BYTES else rounded_to or "float32"]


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
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        return reason
    if not (isinstance(conv, DataPass) and conv.dtype in types.BYTES):
        return None
    if not types.is_symmetric(conv.factors[1]):
        return "needs 8-bit weights that are int8, with no zero point"
    smallest = [min(taps(axis), 2) for axis in plane]
    if not exact_transforms(smallest, list(map(taps, plane)), conv.forward.terms):
        return "could overflow on 8-bit data with this many taps or input channels"
    return None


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
    precision: str = "float32"
    """In int16, the weights of a point and an output channel are followed by their scale."""

    @property
    def rounded_to(self) -> str:
        return self.precision * (self.precision != "float32")

    @property
    def axes(self) -> list[Axis]:
        """Height and width, of which only the kernel and the stride matter."""
        return [Axis(1, *pair) for pair in zip(self.source.shape[3:], self.stride, strict=True)]

    @property
    def channels(self) -> int:
        """The input channels, of all the phases."""
        return self.source.shape[not self.backward] * math.prod(map(phases, self.axes))

    @property
    def matrices(self) -> list[Transforms]:
        """Those along x and along y. For bytes, there are none if a sum might not be exact."""
        tile, counts = self.tile[::-1], [taps(axis) for axis in self.axes[::-1]]
        if self.source.dtype not in types.BYTES:
            return list(map(transforms, tile, counts, [self.is_scaled] * 2))
        terms = math.prod(self.source.shape) // self.source.shape[self.backward]
        return exact_transforms(tile, counts, terms)

    def __post_init__(self) -> None:
        self.check_sizes()

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.source,)

    def _outputs(self) -> tuple[Tensor, ...]:
        step = -1 if self.backward else 1
        patch = (side + taps(axis) - 1 for side, axis in zip(self.tile, self.axes, strict=True))
        dtype, pack, *_ = factors_for(self.source.dtype, self.rounded_to)
        inputs = round_up(self.channels, pack) + pack if self.rounded_to else self.channels
        shape = (self.source.shape[self.backward], inputs, *patch)
        return (Tensor("y", shape, self.layout, dtype, self.source.labels[::step]),)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.source.shape))} for tiles of {self.tile[0]}x{self.tile[1]}"
