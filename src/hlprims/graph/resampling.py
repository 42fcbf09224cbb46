"""Resampling of any kind: by the resize kernel where it can, and else as weighted lookups."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Resize
from hlprims.graph.ops import binary, pointwise
from hlprims.graph.ops.arithmetic import along
from hlprims.problems import dims, guards
from hlprims.problems.checks import one_of
from hlprims.problems.resize import COORDINATES, MAX_SIDE, MODES, ROUNDINGS, ratio_of
from hlprims.problems.types import BYTES, FLOATS

Ratio = tuple[int, int]
CROP = "tf_crop_and_resize"
MAX_TAPS = 256


@dataclass(frozen=True)
class Resampling:
    """The options are ONNX's."""

    mode: str
    coordinates: str
    rounding: str = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    region: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """The ends of a crop by axis, where 0 is the first element and 1 the last."""
    fill: float = 0
    """What a crop has beyond those."""

    def __post_init__(self) -> None:
        one_of("mode", self.mode, (*MODES, "cubic"))
        one_of(
            "coordinates",
            self.coordinates,
            (*COORDINATES, "half_pixel_symmetric", "tf_half_pixel_for_nn", CROP),
        )
        one_of("rounding", self.rounding, ROUNDINGS)

    def apply(self, x: Value, sizes: Mapping[int, int], scales: Mapping[int, float]) -> Value:
        """Both are by axis. Coordinates follow an axis's scale if it has one, and else its size."""
        if not all(0 < size <= MAX_SIDE for axis, size in sizes.items() if size != x.shape[axis]):
            raise ValueError(f"a size must be from 1 to {MAX_SIDE}, not {list(sizes.values())}")
        axes = [a for a, size in sizes.items() if size != x.shape[a] or scales.get(a, 1) != 1]
        axes += [a for a, ends in self.region.items() if ends != (0, 1) and a not in axes]
        if axes and x.dtype in BYTES and x.data is None:
            return ops.quantize(self.apply(ops.dequantize(x, 1, 0), sizes, scales), 1, 0, x.dtype)
        if axes and self.mode != "nearest" and "int" in x.dtype:
            wide, ends = (
                "float32" if np.dtype(x.dtype).itemsize <= 2 else "float64",
                np.iinfo(x.dtype),
            )
            y = ops.pointwise("round", self.apply(ops.cast(x, wide), sizes, scales))
            y = ops.binary("minimum", ops.binary("maximum", y, ends.min), ends.max)
            return ops.cast(y, x.dtype)
        if axes and (made := self._by_kernel(x, axes, sizes, scales)):
            return made
        ratios = {axis: ratio_of(scale).as_integer_ratio() for axis, scale in scales.items()}
        y = x
        for axis in axes:
            y = self._along(y, axis, sizes[axis], ratios.get(axis, (sizes[axis], x.shape[axis])))
        for axis in self.region:
            at = along(self._positions(axis, x.shape[axis], sizes[axis], (1, 1)), axis, x.ndim)
            y = ops.where(_is_within(at, x.shape[axis] - 1), y, constant(self.fill, x.dtype))
        return y

    def _by_kernel(
        self, x: Value, axes: list[int], sizes: Mapping[int, int], scales: Mapping[int, float]
    ) -> Value | None:
        shrinks = self.antialias and any(sizes[axis] < x.shape[axis] for axis in axes)
        is_usual = self.mode in MODES and self.coordinates in COORDINATES and not shrinks
        if not is_usual or x.data is not None or x.dtype not in FLOATS:
            return None
        if x.ndim == 4 and set(axes) <= {1, 2} and 1 in axes:  # as TensorFlow lays its maps out
            moved = [
                {axis + 1: given[axis] for axis in axes if axis in given}
                for given in (sizes, scales)
            ]
            return ops.transpose(self.apply(ops.transpose(x, (0, 3, 1, 2)), *moved), (0, 2, 3, 1))  # type: ignore[arg-type]
        if x.ndim > 5 or min(axes) < 2:
            return None
        size = tuple(sizes.get(axis, x.shape[axis]) for axis in range(2, x.ndim))
        scale = tuple(scales.get(axis, 1) for axis in range(2, x.ndim))
        how = self.mode, self.coordinates, self.rounding
        made = ops.apply(Resize(None if scales else size, scale if scales else None, *how), x)
        return made if guards.agree(made.shape[2:], size) else None

    def _along(self, x: Value, axis: int, size: int, scale: Ratio) -> Value:
        """At fixed sizes the positions and the weights are worked out here and now."""
        last, at = x.shape[axis] - 1, self._positions(axis, x.shape[axis], size, scale)

        def looked_up(places: Value) -> Value:
            whole = binary("minimum", binary("maximum", ops.cast(places, "int64"), 0), last)
            return ops.take(x, whole, axis)

        if self.mode == "nearest":
            return looked_up(_nearest(at, self.rounding))
        above, below = scale if self.antialias and scale[0] < scale[1] else (1, 1)
        radius = 2 if self.mode == "cubic" else 1
        reach = next((n for n in range(MAX_TAPS // 2 + 1) if n * above >= radius * below), 0)
        if not reach:
            raise UnsupportedError(f"antialiasing by {above}/{below} takes over {MAX_TAPS} taps")
        offsets = constant(np.arange(1.0 - reach, reach + 1)[:, None])
        taps = binary("add", pointwise("floor", at), offsets)
        distances = binary("mul", pointwise("abs", binary("sub", taps, at)), above)
        weights = self._filter(binary("div", distances, below))
        if self.excludes_outside:
            weights = ops.where(_is_within(taps, last), weights, constant(0.0))
        weights = ops.cast(binary("div", weights, ops.reduce(weights, "sum", [0], True)), x.dtype)
        rows = (ops.split(each, 0, [1] * 2 * reach) for each in (taps, weights))
        terms = (
            binary("mul", looked_up(ops.reshape(places, [size])), along(weight, axis, x.ndim))
            for places, weight in zip(*rows, strict=True)
        )
        return functools.reduce(functools.partial(binary, "add"), terms)

    def _positions(self, axis: int, given: int, size: int, scale: Ratio) -> Value:
        """Each is a quotient of whole numbers, so one that should be a tie is right on it."""
        (up, down), is_several = scale, dims.minimum(size - 1, 1)
        if self.coordinates == CROP:
            start, end = self.region.get(axis, (0, 1))
            ahead = _quotients(size, 1 - is_several, 1, dims.maximum(size - 1, 2 - is_several))
            ends = binary("mul", binary("sub", 1, ahead), start), binary("mul", ahead, end)
            return binary("mul", binary("add", *ends), given - 1)
        first, step, divisor = {
            "asymmetric": (0, down, up),
            "align_corners": (0, given - 1, dims.maximum(size - 1, 1)),
            "half_pixel": (down - up, 2 * down, 2 * up),
            "pytorch_half_pixel": ((down - up) * is_several, 2 * down, 2 * up),
            "half_pixel_symmetric": ((1 - size) * down + (given - 1) * up, 2 * down, 2 * up),
            "tf_half_pixel_for_nn": (down, 2 * down, 2 * up),
        }[self.coordinates]
        return _quotients(size, first, step, divisor)

    def _filter(self, distance: Value) -> Value:
        if self.mode == "linear":
            return binary("maximum", binary("sub", 1, distance), 0)
        a, d = self.cubic_a, binary("minimum", distance, 2)
        near, far = _polynomial(d, a + 2, -a - 3, 0, 1), _polynomial(d, a, -5 * a, 8 * a, -4 * a)
        return ops.where(binary("less_equal", d, 1), near, far)


def _quotients(count: int, first: int, step: int, divisor: int) -> Value:
    return binary("div", ops.cast(ops.arange(count, first, step), "float64"), divisor)


def _polynomial(x: Value, *coefficients: float) -> Value:
    """The highest power comes first."""
    total = constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = binary("add", binary("mul", x, total), coefficient)
    return total


def _is_within(at: Value, last: int) -> Value:
    return binary("and", binary("less_equal", 0, at), binary("less_equal", at, last))


def _nearest(at: Value, rounding: str) -> Value:
    if rounding == "round_prefer_floor":
        return pointwise("ceil", binary("sub", at, 0.5))
    if rounding == "round_prefer_ceil":
        return pointwise("floor", binary("add", at, 0.5))
    return pointwise(rounding, at)
