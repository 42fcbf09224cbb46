"""What fast math would get wrong: bfloat16, exact quotients, and maxima that keep NaN."""

import functools
import operator
from collections.abc import Sequence

import halide as hl


def widened(stored: hl.Expr, dtype: str) -> hl.Expr:
    """Return a stored number as float32. A bfloat16 is stored as its upper 16 bits."""
    return hl.f32(stored) if dtype == "float32" else _from_bits(hl.u32(stored) << 16)


def narrowed(value: hl.Expr, dtype: str) -> hl.Expr:
    """Undo `widened`, for a value that needs no rounding."""
    return hl.f32(value) if dtype == "float32" else hl.u16(_bits(value) >> 16)


def rounded(value: hl.Expr, dtype: str) -> hl.Expr:
    """Round to nearest, and to even in a tie."""
    if dtype == "float32":
        return hl.f32(value)
    # Rounding up would carry out of a NaN with every bit set, so the two minima clear its low half.
    bits = hl.u32(hl.min(hl.i32(hl.min(_bits(value), ~hl.u32(0xFFFF))), 0x7FFF0000))
    return rounded_sum(_from_bits(bits), dtype)


def rounded_sum(value: hl.Expr, dtype: str) -> hl.Expr:
    """The same for arithmetic on widened numbers alone, whose NaNs have a clear low half."""
    if dtype == "float32":
        return hl.f32(value)
    bits = _bits(value)
    return hl.u16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def summand(value: hl.Expr | float, is_long: bool) -> hl.Expr:
    """Return a term in the type of its sum. A long float32 sum would outgrow its terms."""
    return hl.f64(value) if is_long else hl.f32(value)


def quotient(dividend: hl.Expr, divisor: hl.Expr) -> hl.Expr:
    """Divide with one rounding, where fast math would multiply by a rounded reciprocal."""
    return hl.strict_float(hl.f32(dividend) / hl.f32(divisor))


def either(condition: hl.Expr, a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """Select by bits, since LLVM takes the result of a select on floats to be finite."""
    return _from_bits(hl.select(condition, _bits(a), _bits(b)))


def largest(values: Sequence[hl.Expr]) -> hl.Expr:
    """Return the largest value, or NaN if there is one, for about two instructions each.

    Each select is one x86 `max`, which keeps a NaN that it already has but takes no new one. One
    comparison tells whether either of two values is NaN, and a mask of all ones is itself a NaN.
    """
    best, *others = map(hl.f32, values)
    if not others:
        return best
    for value in others:
        best = hl.strict_float(hl.select(value > best, value, best))
    spoiled = functools.reduce(operator.or_, map(hl.is_nan, others))
    return _from_bits(_bits(best) | hl.select(spoiled, ~hl.u32(0), hl.u32(0)))


def rank(stored: hl.Expr) -> hl.Expr:
    """Return an int16 that orders bfloat16 numbers, with NaNs of both signs above them all.

    Negative numbers are turned round, and the subtraction wraps the NaNs below -inf to the top.
    """
    return _turned(hl.i16(stored)) - 0x7F


def ranked(key: hl.Expr) -> hl.Expr:
    """Undo `rank`."""
    return hl.u16(_turned(key + 0x7F))


def first_largest(candidates: Sequence[tuple[hl.Expr, ...]]) -> tuple[hl.Expr, ...]:
    """Return the first (value, index) that is NaN, or else the first of the largest."""
    (best, where), *others = candidates
    for value, index in others:
        # Halide's `<=` is "not greater", which a NaN passes.
        stays = hl.strict_float((value < best) | (value == best)) | hl.is_nan(best)
        best, where = either(stays, best, value), hl.select(stays, where, index)
    return best, where


def _turned(bits: hl.Expr) -> hl.Expr:
    return bits ^ ((bits >> 15) & 0x7FFF)


def _bits(value: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.UInt(32), hl.f32(value))


def _from_bits(bits: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Float(32), bits)
