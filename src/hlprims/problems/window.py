"""Sliding windows: the geometry that convolution and pooling share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hlprims.problems import dims
from hlprims.problems.caching import cached_property
from hlprims.problems.checks import MAX_EXTENT, one_of, whole
from hlprims.problems.tensor import ceil_div

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

AXIS_NAMES = "dhw"
_LABELS = {"i": ("mb", "ic", "id", "ih", "iw"), "o": ("mb", "oc", "od", "oh", "ow")}
MAX_REACH = MAX_EXTENT // 4
"""The limit on a padded axis, which leaves room for tiles that overhang it."""
TYPICAL_OUTPUTS = 48


@dataclass(frozen=True)
class Axis:
    """Tap j of output o reads position `o * stride - before + j * dilation`."""

    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    same: str = ""
    """Is "same" or "same_lower" if the pads follow from the size, and so change with it."""
    ceil: bool = False
    """Whether a last window may hang over the end of the padding."""

    @property
    def extent(self) -> int:
        """The distance that one window covers."""
        return (self.kernel - 1) * self.dilation + 1

    @cached_property
    def out(self) -> int:
        return (self.size + self.offset) // self.stride

    @property
    def offset(self) -> int:
        """At every size, there are `(size + offset) // stride` outputs."""
        if self.same:
            return self.stride - 1
        # Rounding up adds a last window, unless it would start past the input and its leading pad.
        overhang = min(max(self.extent - self.after - 1, -1), self.stride - 1) * self.ceil
        return self.before + self.after - self.extent + self.stride + overhang

    @property
    def halo(self) -> int:
        """The elements that a window shares with the next, or the padding that offsets them all."""
        return max(self.extent - self.stride, self.before, 0)

    @property
    def padded(self) -> bool:
        """Whether any tap reads padding."""
        return self.before > 0 or self.reach(self.out) > self.size

    @property
    def pointwise(self) -> bool:
        return self.kernel == self.stride == 1 and self.before == self.after == 0

    def reach(self, outputs: int) -> int:
        """Return the distance that this many neighbouring windows cover."""
        return (outputs - 1) * self.stride + self.extent

    def resized(self, size: int) -> "Axis":
        if not self.same:
            return replace(self, size=size)
        total = dims.maximum(self.reach(ceil_div(size, self.stride)) - size, 0)
        before = ceil_div(total, 2) if self.same == "same_lower" else total // 2
        # Without a stride the pads are the same at every size.
        same = self.same if self.stride > 1 else ""
        return replace(self, size=size, before=before, after=total - before, same=same)

    def check(self, name: str) -> None:
        if self.size < 1 or self.kernel < 1:
            empty = "input" if self.size < 1 else "kernel"
            raise ValueError(f"the {empty} is empty along {name}; only the batch may be empty")
        if any(
            n > MAX_REACH for n in (self.before + self.size + self.after, self.stride, self.extent)
        ):
            raise ValueError(
                f"the padded size, stride and window along {name} must be at most {MAX_REACH}"
            )
        if self.out < 1:
            raise ValueError(
                f"the window covers {self.extent} cells along {name}, but the input has "
                f"{self.size} and the padding {self.before + self.after}; "
                "use a smaller kernel or dilation, or more padding"
            )


Window = tuple[Axis, ...]
"""One to three axes, in NumPy's order."""


def names(window: Window) -> str:
    return AXIS_NAMES[-len(window) :]


def labels(window: Window, side: str) -> tuple[str, ...]:
    """Return the axis labels of a batch of input ("i") or output ("o") maps."""
    return _LABELS[side][:2] + _LABELS[side][-len(window) :]


def in_shape(window: Window) -> tuple[int, ...]:
    return tuple(axis.size for axis in window)


def out_shape(window: Window) -> tuple[int, ...]:
    return tuple(axis.out for axis in window)


def kernel_shape(window: Window) -> tuple[int, ...]:
    return tuple(axis.kernel for axis in window)


def taps(window: Window) -> int:
    return math.prod(kernel_shape(window))


def check(window: Window) -> None:
    for axis, name in zip(window, names(window), strict=True):
        axis.check(name)


def lifted(window: Window) -> Window:
    """Return the window in three dimensions, so that one definition serves every rank."""
    return (Axis(1),) * (3 - len(window)) + window


def resized(window: Window, sizes: Mapping[str, int]) -> Window:
    return tuple(
        axis.resized(sizes.get(f"i{name}", axis.size))
        for axis, name in zip(window, names(window), strict=True)
    )


def out_sizes(window: Window) -> dict[str, int]:
    return {f"o{name}": axis.out for axis, name in zip(window, names(window), strict=True)}


def size_labels(window: Window) -> tuple[str, ...]:
    return tuple(side + name for name in names(window) for side in "io")


def typical_size(window: Window, label: str, outputs: int = TYPICAL_OUTPUTS) -> int:
    """Return the size to plan for, on an axis that is dynamic: that of a typical layer."""
    for axis, name in zip(window, names(window), strict=True):
        if label == f"i{name}":
            return min(axis.reach(outputs), MAX_REACH - axis.before - axis.after)
    return 1


def from_arguments(
    sizes: Sequence[int], kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
) -> Window:
    """Build a window from the arguments of a public function."""
    rank = len(sizes)
    kernels = map(int, per_axis("kernel", kernel, rank))
    strides = per_axis("stride", stride, rank)
    dilations = per_axis("dilation", dilation, rank)
    bare = list(map(Axis, sizes, kernels, strides, dilations))
    if isinstance(padding, str):
        mode = one_of("padding", padding, ("valid", "same", "same_lower"))
        same = "" if mode == "valid" else mode
        return tuple(replace(axis, same=same).resized(axis.size) for axis in bare)
    pads = [_pad_pair(pad) for pad in _one_each("padding", padding, rank)]
    return tuple(replace(a, before=p[0], after=p[1]) for a, p in zip(bare, pads, strict=True))


def per_axis(name: str, value: PerAxis, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(whole(name, item, least) for item in _one_each(name, value, rank))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _one_each(name: str, value: Any, rank: int) -> list[Any]:
    if not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{name} must be an int or have one entry for each of the {rank} spatial axes, "
            f"not {value!r}"
        )
    return list(value)


def _pad_pair(pad: Any) -> tuple[int, int]:
    if not _is_sequence(pad):
        pad = (pad, pad)
    if len(pad) != 2:
        raise ValueError(f"padding for an axis must be an int or (before, after), not {pad!r}")
    return whole("padding", pad[0], 0), whole("padding", pad[1], 0)
