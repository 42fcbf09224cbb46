"""Resampling feature maps, by the nearest element or by linear interpolation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

from hlprims.problems import activations, notation, types
from hlprims.problems.checks import one_of
from hlprims.problems.problem import Problem
from hlprims.problems.tensor import LAYOUTS, Tensor
from hlprims.problems.window import TYPICAL_OUTPUTS

MODES = ("nearest", "linear")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_ceil", "round_prefer_floor", "floor", "ceil")
"""How the nearest element is found, by ONNX's names."""
MAX_SIDE = 2**24
"""Up to here float64 holds the product of a position and a size exactly."""


@dataclass(frozen=True)
class Resize(Problem):
    x: Tensor
    y: Tensor
    scales: tuple[float, ...] = ()
    """If given, the sizes came from these, and so do the coordinates."""
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_ceil"

    def __post_init__(self) -> None:
        one_of("mode", self.mode, MODES)
        one_of("coordinates", self.coordinates, COORDINATES)
        one_of("rounding", self.rounding, ROUNDINGS)
        for tensor in (self.x, self.y):
            one_of("layout", tensor.layout, LAYOUTS)
            if not all(tensor.shape[1:]):
                raise ValueError(
                    f"{tensor.name} would have shape {tensor.shape}, with a size of 0; "
                    "only the batch may be empty"
                )
            if any(size > MAX_SIDE for size in tensor.shape[2:]):
                raise ValueError(
                    f"a side of {tensor.name} must be at most {MAX_SIDE}, not {tensor.shape[2:]}"
                )
        self.check_sizes()

    @classmethod
    def of(
        cls,
        x: Tensor,
        size: tuple[int, ...],
        scales: tuple[float, ...],
        mode: str,
        coordinates: str,
        rounding: str = "",
    ) -> Self:
        """Give either `size` or `scales`. The usual rounding is PyTorch's."""
        types.check_one_scale(x)
        for scale in (scale for scale in scales if not 0 < scale <= MAX_SIDE):
            raise ValueError(f"scale must be positive and at most {MAX_SIDE}, not {scale}")
        names = "dhw"[5 - len(x.shape) :]
        x = replace(x, labels=("mb", "c", *(f"i{name}" for name in names)))
        labels, size = ("mb", "c", *(f"o{name}" for name in names)), size or _scaled(x, scales)
        y = types.kept(replace(x, name="y", shape=(*x.shape[:2], *size), labels=labels), x)
        usual = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
        return cls(x, y, scales, mode, coordinates, rounding or usual)

    @staticmethod
    def parse_shapes(text: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the input's shape and the output's size. An axis repeats the one before it."""
        keys = ("mb", "ic", *(side + name for side in "io" for name in "dhw"))
        given, pairs = notation.parse_entries(text, keys, required=("ic",)), []
        for name in "dhw":
            if f"i{name}" in given and f"o{name}" in given:
                pairs.append((given[f"i{name}"], given[f"o{name}"]))
            elif f"i{name}" in given or f"o{name}" in given or not (pairs or name in "dh"):
                raise ValueError(f"give both i{name} and o{name}")
            else:
                pairs += pairs[-1:]
        inputs, outputs = zip(*pairs, strict=True)
        return (given.get("mb", 2), given["ic"], *inputs), outputs

    def _inputs(self) -> tuple[Tensor, ...]:
        return (self.x,)

    def _outputs(self) -> tuple[Tensor, ...]:
        return (self.y,)

    def __str__(self) -> str:
        x, y = self.x, self.y
        sides = zip(x.labels[2:], x.shape[2:], y.labels[2:], y.shape[2:], strict=True)
        words = [
            f"mb{x.shape[0]}ic{x.shape[1]}" + "".join("_{}{}{}{}".format(*s) for s in sides if s[0])
        ]
        words += [str(x.layout), *[f"to {y.layout}"] * (y.layout != x.layout), x.type_name]
        words += [self.mode, self.coordinates, *[self.rounding] * (self.mode == "nearest")]
        return " ".join(words + [f"by {'x'.join(map(str, self.scales))}"] * bool(self.scales))

    def ratio(self, axis: int) -> Fraction | None:
        """Return the outputs for each input along an axis, unless that may change at run time."""
        if self.scales:
            return ratio_of(self.scales[axis - 2])
        is_dynamic = {self.x.label(axis), self.y.label(axis)} & set(self.dynamic)
        return None if is_dynamic else Fraction(self.y.shape[axis], self.x.shape[axis])

    def resized(self, sizes: Mapping[str, int]) -> Self:
        x = self.x.resized(sizes)
        sides = zip(self.y.labels[2:], x.shape[2:], map(_exact, self.scales), strict=False)
        following = {
            label: size * ratio.numerator // ratio.denominator
            for label, size, ratio in sides
            if ratio and label in self.dynamic
        }
        return replace(self, x=x, y=self.y.resized({**sizes, **following}))

    def with_dynamic_sizes(self) -> Self:
        scales = self.scales or (1.0,) * 3
        sides = zip(self.x.labels[2:], self.y.labels[2:], scales, strict=False)
        free = [k for *both, scale in sides for k in both if k and _exact(scale)]
        return replace(self, dynamic=tuple(dict.fromkeys([*self.dynamic, *free])))

    def _typical(self, label: str) -> int:
        least = math.ceil(1 / dict(zip(self.x.labels[2:], self.scales, strict=False)).get(label, 1))
        return 1 if label == "mb" else max(TYPICAL_OUTPUTS // 2, least)

    @property
    def row_axis(self) -> int:
        return -2

    def canonical(self) -> Self:
        scales = (1.0,) * (5 - len(self.x.shape)) * bool(self.scales) + self.scales
        x, y = activations.lifted(self.x), activations.lifted(self.y)
        return replace(self, x=x, y=y, scales=scales)


def ratio_of(scale: float) -> Fraction:
    """A scale such as 0.6 means three fifths, and puts some outputs right on an input."""
    return Fraction(scale).limit_denominator(math.ceil(2**16 / min(scale, 1)))


def _exact(scale: float) -> Fraction | None:
    """Return the ratio by which sizes follow in 32-bit integers, if there is one."""
    if scale < 1 and scale == 1 / round(1 / scale):
        return Fraction(1, round(1 / scale))
    return Fraction(scale) if Fraction(scale).denominator <= 64 else None


def _scaled(x: Tensor, scales: tuple[float, ...]) -> tuple[int, ...]:
    return tuple(map(scaled_size, x.shape[2:], scales))


def scaled_size(size: int, scale: float) -> int:
    """A float's product is exact, and so stays an expression, only if the scale is a short one."""
    above, below = ((scale > 0 and _exact(scale)) or float(scale)).as_integer_ratio()
    return size * above // below if below <= 256 or above == 1 else math.floor(int(size) * scale)
