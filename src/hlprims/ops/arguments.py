"""Reads the arguments that the functions of several primitives share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlprims.engine.arrays import Array, Quantized, dtype_of
from hlprims.engine.memory import layout_of
from hlprims.problems.checks import whole


def flag(name: str, value: Any, allowed: str = "True or False") -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be {allowed}, not {value!r}")
    return bool(value)


def data_type(name: str, array: Array, allowed: Sequence[str]) -> str:
    """Return the type of an array that may be `Quantized`, or else must have one of these."""
    return array.dtype.name if isinstance(array, Quantized) else dtype_of(name, array, allowed)


def checked_shape(name: str, shape: Any, axes: str = "(N, C, *spatial)") -> tuple[int, ...]:
    if not isinstance(shape, tuple | list) and np.ndim(shape) != 1:
        raise TypeError(f"{name} must be a tuple {axes}, not {shape!r}")
    return tuple(whole(name, size, 0) for size in shape)


def gradient_layout(arrays: Mapping[str, Array]) -> str:
    """Return the layout of `dy`. One pixel is in two at once, so look for other signs."""
    dy, out = arrays["dy"], arrays.get("out")
    if not isinstance(dy, np.ndarray) or any(size > 1 for size in dy.shape[2:]):
        return layout_of(dy)
    if isinstance(out, np.ndarray):
        return layout_of(out)
    return "channels_last" if dy.ndim > 2 and dy.strides[-1] > dy.strides[1] > 0 else "plain"
