"""A tensor's logical shape, and how it lies in memory."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from hlprims.problems import dims
from hlprims.problems.caching import cached_property
from hlprims.problems.checks import MAX_EXTENT

LAYOUTS = ("plain", "channels_last", "blocked8", "blocked16")
CHANNEL_BLOCKS = {"blocked8": 8, "blocked16": 16}
ORDER = "[a-h][a-h0-9]*"
"""The text of a layout that has no name."""


class TooLargeError(ValueError):
    """A tensor is past what 32-bit extents and strides can describe."""


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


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
    pitch: int = 0
    """The least stride. It stays as the axes within grow, as in a slice of a cache of keys."""
    is_free: bool = False
    """Whether the gap changes from call to call, so that a kernel reads the stride when it runs."""

    @property
    def has_gap(self) -> bool:
        return self.is_free or self.gap != 0 or self.pitch != 0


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

    @property
    def order(self) -> list[int]:
        """The axes from the slowest in memory to the fastest, each by its last digit."""
        return [*dict.fromkeys(digit.axis for digit in reversed(self.digits))][::-1]

    @property
    def has_gaps(self) -> bool:
        return any(digit.has_gap for digit in self.digits)

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """The length of each digit."""
        return tuple(d.size or ceil_div(self.shape[d.axis], d.step) for d in self.digits)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The elements between neighbours along each digit."""
        strides, span = [], 1
        for digit, extent in zip(self.digits[::-1], self.extents[::-1], strict=True):
            strides.append(dims.maximum(span, digit.pitch) if digit.pitch else span + digit.gap)
            span = strides[-1] * extent
        return tuple(strides[::-1])

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.extents[:1] + self.strides[:1]) * self.numpy_dtype.itemsize

    @cached_property
    def geometry(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides, in bytes, of the NumPy array that holds it."""
        strides = tuple(stride * self.numpy_dtype.itemsize for stride in self.strides)
        if any(digit.size for digit in self.digits):
            return self.extents, strides
        order = [digit.axis for digit in self.digits]
        return self.shape, tuple(strides[order.index(axis)] for axis in range(len(order)))

    @cached_property
    def span(self) -> int:
        """The bytes from its first element to the end of its last, with any gaps between."""
        last = sum((n - 1) * stride for n, stride in zip(self.extents, self.strides, strict=True))
        return (last + 1) * self.numpy_dtype.itemsize * (0 not in self.extents)

    def label(self, axis: int) -> str:
        return self.labels[axis] if axis < len(self.labels) else ""

    def resized(self, sizes: Mapping[str, int]) -> Self:
        shape = (sizes.get(self.label(axis), size) for axis, size in enumerate(self.shape))
        return replace(self, shape=tuple(shape))

    def with_axis(self, axis: int) -> Self:
        """Insert an axis of length 1."""
        labels = [self.label(old) for old in range(len(self.shape))]
        layout, scales = self.layout, self.quantization
        if layout != "plain":
            moved = (replace(d, axis=d.axis + (d.axis >= axis)) for d in self.digits)
            layout = (Digit(axis), *moved)
        if scales and scales.axis is not None and scales.axis >= axis:
            scales = replace(scales, axis=scales.axis + 1)
        shape, labels[axis:axis] = (*self.shape[:axis], 1, *self.shape[axis:]), [""]
        return replace(self, shape=shape, layout=layout, labels=tuple(labels), quantization=scales)

    def with_pitch(self, pitch: int) -> Self:
        """Return the tensor with this stride between the rows of its innermost axis."""
        *outer, rows, inner = self.digits
        return replace(self, layout=(*outer, replace(rows, pitch=pitch), inner))

    def without_free_pitches(self, dynamic: Collection[str]) -> Self:
        """Forget the size of each pitch that lies around a run-time size, as a kernel does."""
        digits, is_free = [], False
        for digit in reversed(self.digits):
            digits.append(replace(digit, pitch=1) if is_free and digit.pitch else digit)
            is_free |= self.label(digit.axis) in dynamic
        return replace(self, layout=tuple(digits[::-1])) if self.has_gaps else self

    def with_rank(self, rank: int) -> Self:
        return self if len(self.shape) >= rank else self.with_axis(0).with_rank(rank)

    def check_size(self) -> None:
        size = math.prod(self.shape)
        if isinstance(self.layout, str) and isinstance(size, int) and 0 < 16 * size <= MAX_EXTENT:
            return  # Even in the largest blocks it is far from the limit.
        if any(number > MAX_EXTENT for number in self.extents + self.strides):
            raise TooLargeError(
                f"{self.name} with shape {self.shape} is too large: neither its first axis "
                f"nor one item along it may hold more than {MAX_EXTENT} elements"
            )


def ordered(axes: Sequence[int]) -> Layout:
    """Return the dense layout with its axes in this order, by name if it has one."""
    digits = tuple(map(Digit, axes))
    names = ("plain", "channels_last")[: 1 + (3 <= len(axes) <= 5)]
    return next((name for name in names if _digits(name, len(axes)) == digits), digits)


def layout_words(tensor: Tensor) -> str:
    """Name a layout. As in oneDNN, "acb" has the axes in that order, and a number is a stride."""
    if isinstance(tensor.layout, str):
        return tensor.layout
    pairs = zip(tensor.digits, tensor.strides, strict=True)
    return "".join(chr(ord("a") + d.axis) + str(d.pitch or n) * d.has_gap for d, n in pairs)


def parse_order(text: str, rank: int) -> Layout:
    """Read what `layout_words` writes for a layout that has no name."""
    found = re.findall("([a-h])([0-9]{0,9})", text)
    digits = tuple(Digit(ord(axis) - ord("a"), pitch=int(pitch or 0)) for axis, pitch in found)
    axes = [digit.axis for digit in digits]
    if sorted(axes) != list(range(rank)) or "".join(map("".join, found)) != text:
        raise ValueError(f"the layout {text!r} must name each of the {rank} axes once")
    return digits if any(digit.pitch for digit in digits) else ordered(axes)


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
