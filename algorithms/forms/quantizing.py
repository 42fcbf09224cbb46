"""From a float to a byte: divide by the scale, round half to even, add the zero point, saturate.

NaN gives the zero point. A vector division takes as long as 10 to 20 multiplications. So where the
scale is a constant, an FMA multiplies by its reciprocal in two parts, which gives the same bytes.
"""

from typing import TypeAlias

import halide as hl
import numpy as np

from hlprims.algorithms import arithmetic
from hlprims.algorithms.base import func
from hlprims.algorithms.forms import dtypes

Number: TypeAlias = hl.Expr | float

_WHOLE = 1.5 * 2**23
"""Adding it rounds a small float32 to the nearest even integer, and leaves that in the low bits."""
_ERROR = 2.0**-46
"""Bounds the relative error of v high + v low before its last rounding. Rounding `low` and rounding
its product each add up to 2^-48."""
_USUAL = (2.0**-60, 2.0**60)
"""With a scale in this range, both parts and their products near a tie are normal numbers."""


def quantized(
    value: hl.Expr, scale: Number, zero: Number, dtype: str, is_rectified: bool = False
) -> hl.Expr:
    """The clamp also does the work of a ReLU, if the value `is_rectified`."""
    least, most = (limit - zero for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    nearest = hl.strict_float(_steps(value, scale, least, most, is_rectified) + hl.f32(_WHOLE))
    return hl.cast(dtypes.halide_type(dtype), dtypes.bits_of(nearest) + hl.u32(hl.i32(zero)))


def rounded_to_step(value: hl.Expr, step: float, least: float, most: float) -> hl.Expr:
    """Return what a byte would stand for, without making one. The limits count steps."""
    nearest = _steps(value, step, least, most) + hl.f32(_WHOLE) - hl.f32(_WHOLE)
    return hl.strict_float(nearest * hl.f32(step))


def reciprocal(scale: float) -> tuple[float, float] | None:
    """Return two float32 that add up to 1 / scale, if multiplying by them rounds as dividing does.

    A byte depends only on whether the rounded quotient is below, on or above each tie k + 1/2.
    That changes at two edges, halfway from the tie to its neighbours. So if no float32 has a
    quotient within `_ERROR` of an edge, the product is on the quotient's side of each.
    """
    if not _USUAL[0] < scale < _USUAL[1]:
        return None
    ties = np.arange(255, dtype=np.float32) + np.float32(0.5)
    neighbours = np.nextafter(ties, np.array([[0], [256]], np.float32))
    dividends = (ties.astype(np.float64) + neighbours) / 2 * scale  # 49 bits, so this is exact.
    if np.any(abs(dividends - dividends.astype(np.float32)) <= _ERROR * dividends):
        return None
    high = float(np.float32(1 / scale))
    return high, float(np.float32(1 / scale - high))


def _steps(
    value: hl.Expr, scale: Number, least: Number, most: Number, is_rectified: bool = False
) -> hl.Expr:
    """Return the quotient within its limits, or a number that rounds to the same integer."""
    # A limit of 0 rectifies too, and needs no test for NaN either.
    is_rectified |= not isinstance(least, hl.Expr) and least == 0

    def clamped(v: hl.Expr, lo: Number, hi: Number) -> hl.Expr:
        if is_rectified:
            v = hl.select(v > 0, v, 0.0)
        else:
            v = hl.select(hl.is_nan(v), 0.0, v)
            v = hl.select(v > hl.f32(lo), v, hl.f32(lo))
        return hl.strict_float(hl.select(v < hl.f32(hi), v, hl.f32(hi)))

    divided = clamped(dtypes.quotient(value, scale), least, most)
    high, low = (isinstance(scale, float) and reciprocal(scale)) or (0, 0)
    if not low:  # LLVM itself multiplies by the reciprocal of a power of two.
        return divided
    # Behind a Func the sum is free to become one FMA, whatever is strict around it.
    bits = hl.Var("bits")
    v = hl.reinterpret(hl.Float(32), bits)
    correction = arithmetic.opaque(hl.strict_float(v * hl.f32(low)))  # Or LLVM factors v out.
    steps = func("steps", (bits,), v * hl.f32(high) + correction)
    finite = hl.reinterpret(hl.Int(32), clamped(value, least * scale, most * scale))
    has, feature = hl.target_has_feature, hl.TargetFeature
    return hl.select(has(feature.FMA) & ~has(feature.StrictFloat), steps[finite], divided)
