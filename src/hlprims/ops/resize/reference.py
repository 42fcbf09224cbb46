"""Resampling, as a matrix for each axis, in exact fractions."""

import math
from fractions import Fraction

import numpy as np

from hlprims.ops import type_reference as types
from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.resize import Resize

HALF = Fraction(1, 2)


def resize(problem: Resize, arrays: Arrays) -> tuple[Array]:
    y = types.centred(problem.x, arrays)
    for axis in range(2, y.ndim):
        size, out = y.shape[axis], problem.y.shape[axis]
        scale = Fraction(str(problem.scales[axis - 2])) if problem.scales else Fraction(out, size)
        scale = scale.limit_denominator(10**6)
        positions = [_position(problem.coordinates, p, size, out, scale) for p in range(out)]
        if problem.mode == "nearest":
            y = y.take([_nearest(problem.rounding, at) for at in positions], axis, mode="clip")
        else:
            distances = np.array(positions, float).clip(0, size - 1)[:, None] - np.arange(size)
            y = np.moveaxis(np.tensordot((1 - abs(distances)).clip(0), y, (1, axis)), 0, axis)
    if problem.x.quantization:
        return (types.quantized(y, 1, types.parameters(problem.x, arrays)[1], problem.x.dtype),)
    return (y,)


def _position(coordinates: str, p: int, size: int, out: int, scale: Fraction) -> Fraction:
    if coordinates == "asymmetric":
        return p / scale
    if out == 1 and coordinates != "half_pixel":
        return Fraction(0)
    return (
        Fraction(p * (size - 1), out - 1)
        if coordinates == "align_corners"
        else (p + HALF) / scale - HALF
    )


def _nearest(rounding: str, position: Fraction) -> int:
    if rounding in ("floor", "ceil") or position % 1 == HALF:
        return math.floor(position) if rounding.endswith("floor") else math.ceil(position)
    return round(position)
