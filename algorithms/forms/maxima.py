"""Maxima that keep NaN and the first of equals, which fast math would not."""

import functools
import operator
from collections.abc import Sequence

import halide as hl

from hlprims.algorithms.forms.dtypes import bits_of, from_bits


def select_bits(condition: hl.Expr, a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """Select on the bits, since LLVM takes the result of a select on floats to be finite."""
    return from_bits(hl.select(condition, bits_of(a), bits_of(b)))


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
    return from_bits(bits_of(best) | hl.select(spoiled, ~hl.u32(0), hl.u32(0)))


def rank(stored: hl.Expr) -> hl.Expr:
    """Return an integer that orders floats by their bits, with NaNs of both signs above them all.

    Negative numbers are turned round, and the subtraction wraps the NaNs below -inf to the top.
    """
    return _signed(_turned(stored) - _mantissa(stored))


def ranked(key: hl.Expr) -> hl.Expr:
    """Undo `rank`."""
    return _turned(hl.reinterpret(hl.UInt(_width(key)), key) + _mantissa(key))


def first_largest(candidates: Sequence[tuple[hl.Expr, ...]]) -> tuple[hl.Expr, ...]:
    """Return the first (value, index) that is NaN, or else the first of the largest."""
    (best, where), *others = candidates
    for value, index in others:
        # Halide's `<=` is "not greater", which a NaN passes.
        stays = hl.strict_float((value < best) | (value == best)) | hl.is_nan(best)
        best, where = select_bits(stays, best, value), hl.select(stays, where, index)
    return best, where


def _turned(bits: hl.Expr) -> hl.Expr:
    sign = hl.reinterpret(hl.UInt(_width(bits)), _signed(bits) >> _width(bits) - 1)
    return bits ^ (sign >> 1)


def _signed(bits: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Int(_width(bits)), bits)


def _mantissa(bits: hl.Expr) -> int:
    """float32 and bfloat16 both have nine bits before it."""
    return (1 << _width(bits) - 9) - 1


def _width(bits: hl.Expr) -> int:
    return int((bits + 0).type().bits())
