"""Max and average pooling, forward and backward."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from hlprims.problems import notation, types
from hlprims.problems import window as windows
from hlprims.problems.checks import MAX_EXTENT, one_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import LAYOUTS, Quantization, Tensor, ceil_div
from hlprims.problems.window import Axis, Window

DIVISORS = ("include_padding", "exclude_padding", "window")
INDEX_FORMS = ("plane", "window")


@dataclass(frozen=True)
class Pool(Problem):
    """What all kinds and passes of pooling have in common."""

    channels: int
    window: Window
    layout: str = "plain"
    dtype: str = "float32"
    """Bytes are quantised, and only a forward pass takes them."""

    backward: ClassVar[bool] = False

    def __post_init__(self) -> None:
        one_of("layout", self.layout, LAYOUTS)
        one_of("dtype", self.dtype, types.FLOATS + types.BYTES * (not self.backward))
        if self.channels < 1:
            raise ValueError("there are no channels; only the batch may be empty")
        windows.check(self.window)
        if windows.taps(self.window) > MAX_EXTENT:
            kernel = windows.kernel_shape(self.window)
            raise ValueError(f"kernel {kernel} must have at most {MAX_EXTENT} taps")
        self.check_sizes()

    @classmethod
    def parse(cls, text: str, ceil_mode: bool, **options: Any) -> Self:
        given = notation.parse_entries(text, ("mb", "ic", *notation.WINDOW_KEYS), required=("ic",))
        window = notation.parse_window(given)
        if ceil_mode:
            window = tuple(map(_rounded_up, window))
        return cls(given["ic"], window, batch=given.get("mb", 2), **options)

    def __str__(self) -> str:
        ceil = " ceil" * any(axis.ceil for axis in self.window)
        window = notation.format_window(self.window)
        return f"mb{self.batch}ic{self.channels}_{window}{ceil} {self.layout} {self.dtype}"

    def src(self, name: str) -> Tensor:
        shape = (self.batch, self.channels, *windows.in_shape(self.window))
        tensor = Tensor(name, shape, self.layout, self.dtype, windows.labels(self.window, "i"))
        if self.dtype not in types.BYTES:
            return tensor
        # Only an average needs the zero point, which is what its padding stands for.
        return replace(tensor, quantization=Quantization(name if isinstance(self, AvgPool) else ""))

    def dst(self, name: str) -> Tensor:
        shape = (self.batch, self.channels, *windows.out_shape(self.window))
        return Tensor(name, shape, self.layout, self.dtype, windows.labels(self.window, "o"))

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.dst("dy") if self.backward else self.src("x"),)

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.src("dx") if self.backward else types.kept(self.dst("y"), self.src("x")),)

    def resized(self, sizes: Mapping[str, int]) -> Self:
        batch = sizes.get("mb", self.batch)
        return replace(self, batch=batch, window=windows.resized(self.window, sizes))

    def with_dynamic_sizes(self) -> Self:
        return replace(self, dynamic=(*self.dynamic, *windows.size_labels(self.window)))

    def _typical(self, label: str) -> int:
        return windows.typical_size(self.window, label)

    @property
    def static(self) -> bool:
        """Whether the image's size is known when compiling."""
        return {*self.dynamic}.isdisjoint(windows.size_labels(self.window))

    def _sums_are_long(self) -> bool:
        """An average is held to 1e-6, so its sums are long much sooner than those of products."""
        visits = list(map(self.visits, self.window))
        adds = self.backward or not isinstance(self, MaxPool)
        return adds and (max(visits) > 64 or math.prod(visits) > 1024)

    def visits(self, axis: Axis) -> int:
        """Return how many elements along an axis an element of the result must look at.

        Forward, they are a window's taps. Backward, they are the windows that may hold the element.
        """
        if not self.backward:
            fitting = ceil_div(axis.size, axis.dilation)
            mostly_padding = self.static and axis.kernel > 2 * fitting + 1
            return fitting if mostly_padding else axis.kernel
        if axis.dilation > 1:
            return axis.kernel
        return min(ceil_div(axis.kernel, axis.stride), axis.out if self.static else MAX_EXTENT)

    def may_be_empty(self, axis: Axis) -> bool:
        """Whether a window may lie in the padding, or step over the whole input."""
        steps_over = axis.dilation > (axis.size if self.static else 1)
        return max(axis.before, axis.after) >= axis.extent or steps_over

    @property
    def row_axis(self) -> int | None:
        return None if self.backward else -2

    @property
    def row_halo(self) -> int:
        return self.window[-2].halo

    def canonical(self) -> Self:
        """Global pooling sees each image as one row. Its taps keep their numbers."""
        window = self.window
        whole = (a.kernel == a.extent == a.size and a.out == 1 and not a.before for a in window)
        if self.static and all(whole):
            pixels = math.prod(windows.in_shape(window))
            window = (Axis(pixels, pixels),)
        return replace(self, window=windows.lifted(window))


@dataclass(frozen=True)
class MaxPool(Pool):
    indices: str = ""
    """How to say where each maximum is: by its place in the "plane" or the "window", or not."""

    def __post_init__(self) -> None:
        if self.indices or self.backward:
            one_of("indices", self.indices, INDEX_FORMS)
        super().__post_init__()

    def __str__(self) -> str:
        return super().__str__() + f" {self.indices} indices" * bool(self.indices)

    @property
    def by_rank(self) -> bool:
        """Whether narrow integers can stand for the values. They put 0 above -0, so a search for
        the first of equals cannot use them."""
        return self.dtype != "float32" and not self.indices

    @property
    def index_tensor(self) -> Tensor:
        dtype = "int64" if self.indices == "plane" else tap_type(self.window)
        return replace(self.dst("indices"), dtype=dtype)

    def _outputs(self) -> tuple[Tensor, ...]:
        wanted = bool(self.indices) and not self.backward
        return super()._outputs() + (self.index_tensor,) * wanted


@dataclass(frozen=True)
class MaxPoolBackward(MaxPool):
    backward: ClassVar[bool] = True

    def _inputs(self) -> tuple[Tensor, ...]:
        return (*super()._inputs(), self.index_tensor)


@dataclass(frozen=True)
class AvgPool(Pool):
    divisor: str = "include_padding"

    def __post_init__(self) -> None:
        one_of("divisor", self.divisor, DIVISORS)
        super().__post_init__()

    def __str__(self) -> str:
        return f"{super().__str__()} {self.divisor}"


@dataclass(frozen=True)
class AvgPoolBackward(AvgPool):
    backward: ClassVar[bool] = True


def tap_type(window: Window) -> str:
    """Return the smallest type that numbers the taps and has a value to spare for "none"."""
    return next(f"uint{bits}" for bits in (8, 16, 32) if windows.taps(window) < 2**bits)


def _rounded_up(axis: Axis) -> Axis:
    """The notation explains a larger output by more padding. Here, try the overhang first."""
    even = replace(axis, after=axis.before, ceil=True)
    return even if even.out == axis.out else replace(axis, ceil=True)
