"""Casts and arithmetic on any type, where Halide's own trap, overflow or lose NaN."""

import math
import operator
from collections.abc import Callable

import halide as hl

from hlprims.algorithms.forms import dtypes
from hlprims.problems.types import HALVES

Binary = Callable[[hl.Expr, hl.Expr], hl.Expr]


def cast(value: hl.Expr, dtype: str) -> hl.Expr:
    """A boolean is a byte, and a float of 16 bits is the float32 that equals it."""
    if dtype == "bool":
        return hl.u8(hl.strict_float(value if value.type().is_bool() else ~(value == 0)))
    if dtype == "bfloat16":
        return dtypes.widened(dtypes.rounded(cast(value, "float32"), dtype), dtype)
    if dtype == "float16":
        return rounded_to_half(value if value.type().is_float() else hl.f32(value))
    if (to := dtypes.halide_type(dtype)).is_float():
        is_resized = value.type().is_float() and value.type() != to
        return _resized(value, to) if is_resized else hl.cast(to, value)
    # Before AVX-512, floats become 64-bit integers only one at a time.
    wide = hl.Int(64 if to.bits() > 16 else 32) if to.bits() < 64 else to
    whole = hl.saturating_cast(wide, value) if value.type().is_float() else value
    return hl.reinterpret(to, hl.cast(hl.UInt(to.bits()), whole))


def reinterpreted(value: hl.Expr, dtype: str) -> hl.Expr:
    to = dtypes.halide_type(dtype)
    bits = value if value.type().bits() == to.bits() else dtypes.rounded(value, "float16")
    same = hl.reinterpret(to, bits)
    return dtypes.widened(same, dtype) if dtype in HALVES else same


def _resized(v: hl.Expr, to: hl.Type) -> hl.Expr:
    """LLVM takes a conversion between floats to be finite, so the other numbers go round it."""
    overflow = hl.f64(2.0**128 - 2.0**103) if to.bits() == 32 else hl.f32(math.inf)
    number = hl.f32 if to.bits() == 32 else hl.f64
    infinite = where(v < 0, number(-math.inf), where(v > 0, number(math.inf), number(math.nan)))
    return hl.strict_float(where(hl.abs(v) < overflow, hl.cast(to, v), infinite))


def opaque(v: hl.Expr) -> hl.Expr:
    """Hide where a float comes from, since LLVM drops any test for NaN on a result of fast math.

    The one pattern of bits that this changes is a NaN before and after.
    """
    if not v.type().is_float():
        return v
    bits = hl.reinterpret(hl.UInt(v.type().bits()), v)
    return hl.reinterpret(v.type(), hl.min(bits, ~hl.cast(bits.type(), 1)))


def wrapping(function: Binary) -> Binary:
    """Only unsigned arithmetic is defined to wrap."""

    def apply(a: hl.Expr, b: hl.Expr) -> hl.Expr:
        dtype = a.type() if a.type().is_float() else hl.UInt(a.type().bits())
        return function(hl.cast(dtype, a), hl.cast(dtype, b))

    return apply


def divided(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    if a.type().is_float():
        return a / b
    quotient = hl.div_round_to_zero(a, _safe(b))
    return hl.select(
        b == 0, b, hl.cast(b.type(), wrapping(operator.mul)(quotient, _sign_of_one(b)))
    )


def _safe(divisor: hl.Expr) -> hl.Expr:
    """The instruction traps on a divisor of 0, and may on -1."""
    return hl.select((divisor == 0) | (_sign_of_one(divisor) < 0), 1, divisor)


def _sign_of_one(divisor: hl.Expr) -> hl.Expr:
    return hl.select(divisor == -1, -1, 1) if divisor.type().is_int() else hl.i32(1)


def remainder(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """It has the sign of the dividend.

    The quotient of two float32 may have 277 bits. Long division takes 28 at a time, for which
    float64 is exact.
    """
    if not a.type().is_float():
        return hl.mod_round_to_zero(a, _safe(b))
    rest, divisor = (cast(hl.abs(v), "float64") for v in (a, b))
    divisor = hl.select(divisor > hl.f64(2.0**128), hl.f64(2.0**128), divisor)
    for shift in range(252, -1, -28):
        unit = divisor * hl.f64(2.0**shift)
        rest = rest - hl.trunc(rest / unit) * unit
    return _with_sign_of(a, cast(rest, "float32"))


def modulus(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    rest = remainder(a, b)
    rest = hl.select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return _with_sign_of(b, hl.abs(rest)) if b.type().is_float() else rest


def shifted_left(a: hl.Expr, places: hl.Expr) -> hl.Expr:
    """A count that is negative, or is the type's width or more, shifts every bit out."""
    return _shifted(hl.cast(hl.UInt(a.type().bits()), a), places, operator.lshift)


def shifted_right(a: hl.Expr, places: hl.Expr) -> hl.Expr:
    return _shifted(a, places, operator.rshift)


def _shifted(a: hl.Expr, places: hl.Expr, shift: Binary) -> hl.Expr:
    """The instructions are undefined from the width on, so the last place is a step of its own."""
    count, most = hl.cast(hl.UInt(a.type().bits()), places), a.type().bits() - 1
    return hl.select(count > most, shift(shift(a, most), 1), shift(a, count & most))


def rounded_to_half(a: hl.Expr) -> hl.Expr:
    """Adding a number whose last bit is worth one step of float16 rounds to that step."""
    size, dtype = hl.abs(a), a.type()
    exponent = hl.clamp(dtypes.bits_of(cast(size, "float32")) >> 23, 127 - 14, 127 + 16)
    spare_bits = (23 if dtype.bits() == 32 else 52) - 10
    large = hl.cast(dtype, dtypes.from_bits((exponent + spare_bits) << 23))
    nearest = cast(hl.strict_float(size + large - large), "float32")
    return _with_sign_of(a, hl.select(nearest > 65504, hl.f32(math.inf), nearest))


def _with_sign_of(a: hl.Expr, size: hl.Expr) -> hl.Expr:
    return dtypes.from_bits(dtypes.bits_of(size) | (dtypes.bits_of(a) >> 31 << 31))


def extreme(beats: Binary) -> Binary:
    return lambda a, b: hl.select(
        beats(a, b) | hl.is_nan(a) if a.type().is_float() else beats(a, b), a, b
    )


def where(condition: hl.Expr, a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """Select by bits, since LLVM takes the result of a select on floats to be finite."""
    a_bits, b_bits = (hl.reinterpret(hl.UInt(v.type().bits()), v) for v in (a, b))
    return hl.reinterpret(a.type(), hl.select(hl.u8(condition) > 0, a_bits, b_bits))
