"""Resampling of any kind: by the resize kernel where it can, and else as weighted lookups."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Resize
from hlprims.problems import guards
from hlprims.problems.checks import one_of
from hlprims.problems.resize import COORDINATES, MAX_SIDE, MODES, ROUNDINGS, ratio_of
from hlprims.problems.types import BYTES, FLOATS

Array = NDArray[Any]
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

    def __post_init__(self) -> None:
        one_of("mode", self.mode, (*MODES, "cubic"))
        one_of(
            "coordinates",
            self.coordinates,
            (*COORDINATES, "half_pixel_symmetric", "tf_half_pixel_for_nn"),
        )
        one_of("rounding", self.rounding, ROUNDINGS)

    def apply(self, x: Value, sizes: Mapping[int, int], scales: Mapping[int, float]) -> Value:
        """Both are by axis. Coordinates follow an axis's scale if it has one, and else its size."""
        if not all(0 < size <= MAX_SIDE for axis, size in sizes.items() if size != x.shape[axis]):
            raise ValueError(f"a size must be from 1 to {MAX_SIDE}, not {list(sizes.values())}")
        axes = [a for a, size in sizes.items() if size != x.shape[a] or scales.get(a, 1) != 1]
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
        for axis in axes:
            given, size = int(x.shape[axis]), int(sizes[axis])
            x = self._along(
                x, axis, size, float(ratio_of(scales[axis])) if axis in scales else size / given
            )
        return x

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

    def _along(self, x: Value, axis: int, size: int, scale: float) -> Value:
        last = x.shape[axis] - 1
        at = self._positions(x.shape[axis], size, scale)
        if self.mode == "nearest":
            return ops.take(x, constant(_nearest(at, self.rounding).clip(0, last), np.int64), axis)
        width = 1 / min(scale, 1) if self.antialias else 1
        reach = math.ceil(width * (2 if self.mode == "cubic" else 1))
        if 2 * reach > MAX_TAPS:
            raise UnsupportedError(f"antialiasing by {scale} takes more than {MAX_TAPS} taps")
        taps = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        weights = self._filter(abs(taps - at) / width)
        if self.excludes_outside:
            weights *= (taps >= 0) & (taps <= last)
        weights = (weights / weights.sum(0)).reshape(len(taps), size, *[1] * (x.ndim - 1 - axis))
        terms = (
            ops.binary(
                "mul",
                ops.take(x, constant(places.clip(0, last), np.int64), axis),
                constant(weight, x.dtype),
            )
            for places, weight in zip(taps, weights, strict=True)
        )
        return functools.reduce(functools.partial(ops.binary, "add"), terms)

    def _positions(self, given: int, size: int, scale: float) -> Array:
        """Rounding puts a position that should be a tie back on it."""
        p = np.arange(size)
        centred = (p + 0.5) / scale - 0.5
        formulas = {
            "asymmetric": p / scale,
            "align_corners": p * (given - 1) / max(size - 1, 1),
            "half_pixel": centred,
            "pytorch_half_pixel": centred * (size > 1),
            "half_pixel_symmetric": centred + (given - size / scale) / 2,
            "tf_half_pixel_for_nn": centred + 0.5,
        }
        return np.round(formulas[self.coordinates], 8)

    def _filter(self, distance: Array) -> Any:
        if self.mode == "linear":
            return (1 - distance).clip(0)
        a, d = self.cubic_a, distance
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.select([d <= 1, d < 2], [near, far])


def _nearest(at: Array, rounding: str) -> Any:
    if rounding.startswith("round"):
        return np.ceil(at - 0.5) if rounding.endswith("floor") else np.floor(at + 0.5)
    return np.floor(at) if rounding == "floor" else np.ceil(at)
