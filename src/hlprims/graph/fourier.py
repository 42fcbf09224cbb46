"""The discrete Fourier transform, as matrix products.

A short signal is multiplied by a table. A long one is folded into a matrix, whose columns and then
rows are transformed (Cooley and Tukey). One whose length is free, or has no small factor, is a
convolution with a chirp, by transforms of a power of two (Bluestein).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary
from hlprims.problems import dims

MAX_TABLE = 512
"""Up to this length a table stays in L2, and beats the copies and short products of factoring."""
MAX_RADIX = 128

_mul = partial(binary, "mul")


class Complex(NamedTuple):
    real: Value
    imaginary: Value | None = None
    """None stands for 0."""

    def map(self, function: Callable[..., Value], *arguments: Any) -> "Complex":
        return Complex(*(function(part, *arguments) for part in self if part))

    def times(self, other: "Complex", product: Callable[[Value, Value], Value] = _mul) -> "Complex":
        """`other` must have both parts."""
        (a, b), (c, d) = self, other
        assert d
        if not b:
            return Complex(product(a, c), product(a, d))
        real = binary("sub", product(a, c), product(b, d))
        return Complex(real, binary("add", product(a, d), product(b, c)))


def transform(x: Complex, count: int, sign: int = -1) -> Complex:
    """Return the first `count` sums of x[j] e^(2 pi i sign j k / n), along the last axis."""
    (*outer, length), dtype = x.real.shape, x.real.dtype
    rows = x.map(ops.reshape, (math.prod(outer), length))
    if dims.are_fixed([length]) and length <= MAX_TABLE:
        y = rows.times(_roots(length, count, sign * length, dtype), ops.matmul)
        return y.map(ops.reshape, (*outer, count))
    if dims.are_fixed([length]) and (radix := _radix(length)) > 1:
        y = _factored(rows, radix, sign).map(ops.cut, 1, slice(count))
    else:
        y = _by_chirp(rows, count, sign)
    if y.imaginary and not x.imaginary:
        # A real signal's first and middle sums are real, which only a table gives exactly.
        is_real = binary("equal", binary("mod", _mul(ops.arange(count), 2), length), 0)
        y = Complex(y.real, ops.where(is_real, constant(0, dtype), y.imaginary))
    return y.map(ops.reshape, (*outer, count))


def _radix(length: int) -> int:
    return max(r for r in range(1, min(math.isqrt(length), MAX_RADIX) + 1) if not length % r)


def _roots(rows: int, columns: int, period: int, dtype: str) -> Complex:
    """Return e^(2 pi i row column / period)."""
    ops.check_folded((rows, columns))
    steps = np.outer(np.arange(rows), np.arange(columns))
    roots = np.exp(2j * np.pi * (steps % period / period))
    # Rounding leaves 1e-16 where a root's part is 0, and a phase would follow that sign.
    parts = (np.where(abs(part) < 1e-15, 0, part) for part in (roots.real, roots.imag))
    return Complex(*(constant(part, dtype) for part in parts))


def _factored(x: Complex, radix: int, sign: int) -> Complex:
    (rows, length), dtype = x.real.shape, x.real.dtype
    folded, rest = x.map(ops.reshape, (rows, radix, length // radix)), length // radix
    columns = folded.times(_roots(radix, radix, sign * radix, dtype), lambda a, b: ops.matmul(b, a))
    twiddled = columns.times(_roots(radix, rest, sign * length, dtype))
    return transform(twiddled, rest, sign).map(ops.swap).map(ops.reshape, (rows, length))


def _by_chirp(x: Complex, count: int, sign: int) -> Complex:
    """It rests on 2 j k = j^2 + k^2 - (k - j)^2."""
    length, dtype = x.real.shape[1], x.real.dtype
    size = 1 << ops.doublings(2 * length - 1)
    # Going round, the places in the second half stand for negative distances.
    places = ops.arange(size)
    places = binary("minimum", places, binary("sub", size, places))
    squares = ops.cast(binary("mod", binary("mul", places, places), 2 * length), "float64")
    angles = binary(
        "div", binary("mul", squares, math.pi), ops.cast(ops.literal(length), "float64")
    )
    cosine, sine = (ops.cast(ops.pointwise(name, angles), dtype) for name in ("cos", "sin"))
    chirp, opposite = (Complex(cosine, binary("mul", sine, s)) for s in (sign, -sign))
    signal = x.times(chirp.map(ops.cut, 0, slice(length)))
    spectrum = transform(signal.map(ops.pad, [(0, 0), (0, size - length)]), size)
    response = transform(opposite.map(_mul, 1 / size), size)
    sums = transform(spectrum.times(response), size, 1).map(ops.cut, 1, slice(count))
    return sums.times(chirp.map(ops.cut, 0, slice(count)))
