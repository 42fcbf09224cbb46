"""Float factors as integers: each row has a scale of its own, and is rounded to multiples of it.

    scale = max(euclidean_norm(row) / 46000, largest(abs(row)) / 32767)
    integers[k] = round(row[k] / scale)

By Cauchy and Schwarz, the dot product of two such rows fits 32 bits whatever the data, so nothing
is calibrated. Rows of bytes need only the second term, with 127.

A scale is as wide as a pack, and is stored with its row as one more: in front of a row of data,
and behind a row of packed weights. So one stage yields both, while the row is in L1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Size, domain, func
from hlprims.algorithms.forms.dtypes import bits_of, from_bits, halide_type, quotient
from hlprims.problems.tensor import ceil_div

RADIUS, LARGEST_RADIUS = 46000, 46340
"""The norm of a scaled row, and the root of 2^31. What lies between is for its rounding."""
EXPONENT, QUIET, ONE = 0x7F800000, 1 << 22, 127 << 23
LEAST_NORMAL = 1 << 23
"""These are bits of a float32."""
WHOLE = 1.5 * 2**23
"""Added to a small float32, it leaves the nearest integer in the low bits."""

k = hl.Var("k")
"""The place in a row."""


@dataclass(frozen=True)
class ScaledRows:
    """`integers` is indexed by `k` and then by the row, and the others by the row alone."""

    peak: hl.Func
    """The bits of the largest magnitude, which order as integers do and have NaN on top."""
    squares: hl.Func | None
    """Their sum, in units of the peak's power of two, so that it stays within range."""
    scale: hl.Func
    inverse: hl.Func
    integers: hl.Func
    terms: hl.RDom
    count: Size
    """Of the terms in a row."""

    def stored_scale(self, *row: hl.Expr) -> hl.Expr:
        pack = 4 // self.integers.type().bytes()
        return packed_scale(lambda place: self.integers[place, *row], -pack, pack)


def scaled_rows(
    name: str, element: Callable[[hl.Expr], hl.Expr], row: Sequence[hl.Var], count: Size, dtype: str
) -> ScaledRows:
    """Round the rows whose `count` terms are `element(k)`. Unsigned integers are offset by half."""
    peak, terms, kind = hl.Func(f"{name}_peak"), domain(k=count), halide_type(dtype)
    peak[*row] = 0
    peak[*row] = hl.max(peak[*row], hl.i32(bits_of(element(terms.x)) & 0x7FFFFFFF))

    power = hl.clamp(peak[*row] & EXPONENT, LEAST_NORMAL, 2 * ONE - LEAST_NORMAL)
    unit, squares = from_bits(2 * ONE - power), None
    size = hl.strict_float(from_bits(peak[*row]) * unit) / (2 ** (kind.bits() - 1) - 1)
    if kind.bits() > 8:
        squares, term = hl.Func(f"{name}_squares"), hl.strict_float(element(terms.x) * unit)
        squares[*row] = 0.0
        squares[*row] += term * term
        radius = hl.min(LARGEST_RADIUS - 1 - hl.sqrt(hl.f32(count)) / 2, RADIUS)
        size = hl.max(size, hl.sqrt(squares[*row]) / radius)
    finite = hl.max(hl.i32(bits_of(hl.strict_float(size * from_bits(power)))), LEAST_NORMAL)
    # A row that is not finite gets a scale of NaN, and hands that on to its results.
    bits = hl.select(peak[*row] < EXPONENT, finite, peak[*row] | QUIET)
    scale = func(f"{name}_scale", row, from_bits(bits))
    inverse = func(f"{name}_inverse", row, quotient(1, scale[*row]))

    within = hl.unsafe_promise_clamped(hl.max(hl.likely(k), 0), 0, count - 1)
    offset = 2 ** (kind.bits() - 1) * kind.is_uint()
    whole = hl.cast(kind, bits_of(element(within) * inverse[*row] + hl.f32(WHOLE + offset)))
    # A remainder of `k` would make Halide take each vector apart into its even and odd lanes.
    header = _part(bits_of(scale[*row]), hl.clamp(k, -4 // kind.bytes(), -1), kind)
    value = hl.select(k >= 0, hl.likely(whole), header)
    integers = func(f"{name}_integers", (k, *row), value)
    return ScaledRows(peak, squares, scale, inverse, integers, terms, count)


def followed_by(
    weight: Callable[[hl.Expr], hl.Expr], place: hl.Expr, count: int, more: Sequence[hl.Expr]
) -> hl.Expr:
    """Return a row of weights in whole packs, and then some 32-bit numbers as a pack each."""
    value = hl.select(place < count, weight(hl.min(place, count - 1)), 0)
    pack = 4 // value.type().bytes()
    for index, number in enumerate(more, ceil_div(count, pack)):
        part = _part(hl.reinterpret(hl.UInt(32), number), place % pack - pack, value.type())
        value = hl.select(place < index * pack, hl.likely(value), part)
    return value


def packed_scale(term: Callable[[int], hl.Expr], start: int, pack: int) -> hl.Expr:
    """Return the scale that a row holds as the pack from `start` on."""
    return from_bits(hl.concat_bits([term(start + part) for part in range(pack)]))


def _part(bits: hl.Expr, place: hl.Expr, kind: hl.Type) -> hl.Expr:
    """Return one element of a pack, counted back from its end."""
    return hl.cast(kind, bits >> hl.u32(32 + place * kind.bits()))


def rescaled(total: hl.Expr, of_weights: hl.Expr, of_data: hl.Expr) -> hl.Expr:
    """Return what a sum stands for. The product of the two scales might leave float32's range."""
    return hl.strict_float(hl.f32(total) * of_weights) * of_data
