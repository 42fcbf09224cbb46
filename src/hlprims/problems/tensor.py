"""A tensor's logical shape, and how it lies in memory."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from hlprims.problems.checks import MAX_EXTENT

LAYOUTS = ("plain", "channels_last", "blocked8", "blocked16")
CHANNEL_BLOCKS = {"blocked8": 8, "blocked16": 16}


class TooLargeError(ValueError):
    """A tensor is past what 32-bit extents and strides can describe."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Digit:
    """One axis of storage, whose index is `coordinate // step % size` for a logical axis.

    Every layout is a sequence of digits, outermost first. Blocked data, for one, writes the
    channel as two: `Digit(1, step=8)` before the map and `Digit(1, size=8)` after it.
    """

    axis: int
    step: int = 1
    size: int | None = None
    """None for an axis's leading digit, which runs as far as the axis needs."""
    gap: int = 0
    """Elements between neighbours that are not the tensor's, as in a slice of a wider matrix."""


Layout = str | tuple[Digit, ...]


@dataclass(frozen=True)
class Quantization:
    """Says that a tensor stands for scale (data - zero point), and where those two are."""

    owner: str = ""
    """They are the arrays named `<owner>_scale` and `<owner>_zero_point`.

    An input with no owner is one whose kernel needs neither, such as a copy.
    """
    axis: int | None = None
    """If given, they have an entry for each item along it."""
    has_zero_point: bool = True
    """If not, it is 0 and has no array."""
    fixed: tuple[float, int] | None = None
    """With no owner, the two numbers themselves, which are compiled in."""

    @property
    def names(self) -> tuple[str, str]:
        return f"{self.owner}_scale", f"{self.owner}_zero_point"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """Logical, in NumPy's order."""
    layout: Layout = "plain"
    dtype: str = "float32"
    labels: tuple[str, ...] = ()
    """Names for the leading axes, such as "mb" and "ih", by which sizes are left to run time."""
    in_place: bool = False
    """Whether an input is read only where the output is written, and so may be the output."""
    casts: bool = False
    """Whether an input of another real type is converted to this one, and not refused."""
    packed: bool = False
    """Whether we made this input, so that it starts on a cache line and has zeros to spare."""
    quantization: Quantization | None = None

    @property
    def type_name(self) -> str:
        return f"Quantized {self.dtype}" if self.quantization else self.dtype

    @property
    def has_zero_point(self) -> bool:
        return bool(self.quantization and self.quantization.has_zero_point)

    @property
    def parameters(self) -> tuple["Tensor", ...]:
        """The scale and the zero point, if they are arrays of this tensor's own."""
        if not self.quantization or self.quantization.owner != self.name:
            return ()
        axes = [] if self.quantization.axis is None else [self.quantization.axis]
        shape, labels = tuple(self.shape[a] for a in axes), tuple(map(self.label, axes))
        names, dtypes = self.quantization.names, ("float32", self.dtype)
        both = (Tensor(n, shape, "plain", t, labels) for n, t in zip(names, dtypes, strict=True))
        return tuple(both)[: 1 + self.has_zero_point]

    @property
    def digits(self) -> tuple[Digit, ...]:
        layout = self.layout
        return _digits(layout, len(self.shape)) if isinstance(layout, str) else layout

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        """The length of each digit."""
        return tuple(d.size or ceil_div(self.shape[d.axis], d.step) for d in self.digits)

    @functools.cached_property
    def strides(self) -> tuple[int, ...]:
        """The elements between neighbours along each digit."""
        strides, span = [], 1
        for digit, extent in zip(self.digits[::-1], self.extents[::-1], strict=True):
            strides.append(span + digit.gap)
            span = strides[-1] * extent
        return tuple(strides[::-1])

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.extents[:1] + self.strides[:1]) * self.numpy_dtype.itemsize

    def label(self, axis: int) -> str:
        return self.labels[axis] if axis < len(self.labels) else ""

    def check_size(self) -> None:
        if isinstance(self.layout, str) and 0 < 16 * math.prod(self.shape) <= MAX_EXTENT:
            return  # Even in the largest blocks it is far from the limit.
        if max(self.extents + self.strides, default=0) > MAX_EXTENT:
            raise TooLargeError(
                f"{self.name} with shape {self.shape} is too large: neither its first axis "
                f"nor one item along it may hold more than {MAX_EXTENT} elements"
            )


@functools.cache
def _digits(layout: str, rank: int) -> tuple[Digit, ...]:
    axes = tuple(map(Digit, range(rank)))
    if layout == "plain":
        return axes
    batch, channels, *spatial = axes
    if layout == "channels_last":
        return (batch, *spatial, channels)
    block = CHANNEL_BLOCKS[layout]
    return (batch, Digit(1, step=block), *spatial, Digit(1, size=block))
