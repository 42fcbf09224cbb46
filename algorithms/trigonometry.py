"""Circular and hyperbolic functions of float32 that vectorise, and are right to a few ulp.

Halide's own are scalar calls. Like those of `elementary`, these need `strict_float`.
"""

import math
from collections.abc import Callable

import halide as hl

from hlprims.algorithms import elementary as fn
from hlprims.algorithms.arithmetic import opaque, where
from hlprims.algorithms.base import func
from hlprims.algorithms.forms.dtypes import bits_of, from_bits

Function = Callable[[hl.Expr], hl.Expr]

_TURNS_PER_RADIAN = [
    digits / 2**place
    for digits, place in (
        (0x28BE60D, 28),
        (0xB939105, 56),
        (0x4A7F09D, 84),
        (0x5F47D4D, 112),
        (0x377036D8A5664F, 168),
    )
]
"""1 / 2 pi in parts. All but the last are so short that float64 holds a float32 times one."""
_HUGE = 2.0**24
"""From here on 1 is lost beside a number."""


def _odd(function: Function) -> Function:
    """Extend a function of magnitudes, so that it keeps the sign of 0 too."""
    return lambda v: from_bits(bits_of(function(hl.abs(v))) ^ (bits_of(v) >> 31 << 31))


def _circular(function: Function) -> Function:
    """Return a function of radians, from one of turns between -1/2 and 1/2 in float64.

    Whole turns are dropped exactly from each part of the product, so any angle keeps its digits.
    What follows may be fast math, which a Func hides from `strict_float`.
    """

    def of_radians(v: hl.Expr) -> hl.Expr:
        bits = hl.Var("bits")
        angle, rest = hl.f64(from_bits(bits)), None
        for part in map(hl.f64, _TURNS_PER_RADIAN):
            total = angle * part if rest is None else rest + angle * part
            rest = total - hl.round(total)
        turns = hl.Expr(func("turns", [bits], hl.strict_float(rest))[bits])
        return opaque(hl.f32(func("circular", [bits], function(turns))[hl.i32(bits_of(v))]))

    return of_radians


def _series(turns: hl.Expr) -> hl.Expr:
    """Return the sine of at most a quarter of a turn."""
    total = hl.f64(0)
    for n in range(13, 0, -2):
        total = hl.f64(math.tau**n / math.factorial(n)) - total * (turns * turns)
    return total * turns


def _sine(turns: hl.Expr) -> hl.Expr:
    return _series(hl.max(hl.min(turns, hl.f64(0.5) - turns), hl.f64(-0.5) - turns))


def _cosine(turns: hl.Expr) -> hl.Expr:
    return _series(hl.f64(0.25) - hl.abs(turns))


sin = _odd(_circular(_sine))
cos = _circular(_cosine)
tan = _odd(_circular(lambda turns: _sine(turns) / _cosine(turns)))


@_odd
def atan(v: hl.Expr) -> hl.Expr:
    """Turn back by 0, 45 or 90 degrees, which leaves at most 22.5 for the series."""
    is_steep, is_flat = v > hl.f32(math.sqrt(2) + 1), v < hl.f32(math.sqrt(2) - 1)
    slope = hl.select(is_steep, -1.0, is_flat, v, v - 1) / hl.select(
        is_steep, v, is_flat, 1.0, v + 1
    )
    turned = hl.select(is_steep, hl.f32(math.pi / 2), is_flat, 0.0, hl.f32(math.pi / 4))
    series = [(-1) ** n / (2 * n + 1) for n in range(9)]
    return turned + slope * fn.polynomial(slope * slope, series)


def asin(v: hl.Expr) -> hl.Expr:
    return atan(v / hl.sqrt((1 - v) * (1 + v)))


def acos(v: hl.Expr) -> hl.Expr:
    return atan(hl.sqrt((1 - v) / (1 + v))) * 2


tanh = fn.tanh


def cosh(v: hl.Expr) -> hl.Expr:
    half = fn.exp(hl.abs(v), halvings=1)
    return half + hl.f32(0.25) / half


@_odd
def sinh(v: hl.Expr) -> hl.Expr:
    grown = fn.expm1(v)
    return where(v < 20, (grown + grown / (grown + 1)) * hl.f32(0.5), fn.exp(v, halvings=1))


@_odd
def asinh(v: hl.Expr) -> hl.Expr:
    return _area(v, v + v * v / (1 + hl.sqrt(1 + v * v)))


def acosh(v: hl.Expr) -> hl.Expr:
    return _area(v, v - 1 + hl.sqrt(v - 1) * hl.sqrt(v + 1))


def _area(v: hl.Expr, less_one: hl.Expr) -> hl.Expr:
    """Return ln(1 + less_one). For a huge v, where that argument may overflow, it is ln 2v."""
    is_huge = v > hl.f32(_HUGE)
    return fn.log1p(where(is_huge, v, less_one)) + hl.select(is_huge, hl.f32(math.log(2)), 0.0)


@_odd
def atanh(v: hl.Expr) -> hl.Expr:
    return fn.log1p((v + v) / (1 - v)) * hl.f32(0.5)
