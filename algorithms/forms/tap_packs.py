"""Depthwise convolution by dot products, whose pack is neighbouring taps of a row.

Channels share no sum, so each lane needs the bytes of several pixels. The input is therefore read
as words, each of which holds one channel of the pixels that lie under a pack of taps.
"""

import math

import halide as hl

from hlprims.algorithms.base import c, func, n, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems import types
from hlprims.problems.conv import DataPass
from hlprims.problems.window import Axis


def spacing(row: Axis, pack: int) -> int:
    """Return the pixels from one word to the next. Only those that some window reads exist."""
    return math.gcd(row.stride, pack * row.dilation) if row.kernel > pack else row.stride


def source(problem: DataPass, inputs: Windowed, channel: hl.Expr) -> hl.Expr:
    """Return term `c % pack` of word `x` of channel `c // pack`.

    Only in this form does Halide see that a vector of words is already a vector of terms. Padding
    is the zero point, if the data keeps that.
    """
    (data, _), row, pack = problem.factors, inputs.window.slides[0], inputs.factors.pack
    view, zero = inputs[data.name], _kept_zero(problem, inputs)
    word, bits = hl.u32(0), view.type().bits()
    for tap in range(min(pack, row.axis.kernel)):
        at = x * spacing(row.axis, pack) - row.before + tap * row.axis.dilation
        element = inputs.window.padded(view, channel, n, (at, y, z), zero)
        word |= hl.u32(hl.cast(hl.UInt(bits), element)) << bits * tap
    words = func("words", (x, y, z, c, n), word)
    return hl.extract_bits(view.type(), words[x, y, z, c // pack, n], c % pack * bits)


def word_under(row: Axis, pack: int, tap: hl.Expr) -> hl.Expr:
    """Return the word that the window at `x` reads with that pack of its taps."""
    apart = spacing(row, pack)
    return x * (row.stride // apart) + tap * (pack * row.dilation // apart)


def words_under(row: Axis, pack: int, windows: int) -> int:
    """Count the words that so many neighbouring windows read."""
    reach = (windows - 1) * row.stride + (row.kernel - 1) // pack * pack * row.dilation
    return reach // spacing(row, pack) + 1


def offsets(problem: DataPass, inputs: Windowed, weight: hl.Expr) -> hl.Func | None:
    """Return what a zero point that stays in the data adds to each channel's sums."""
    if not types.has_offsets(problem.factors[0], inputs.factors):
        return None
    total = func("offsets", (c,), 0)
    zero = hl.cast(dtypes.halide_type(inputs.factors.data), _kept_zero(problem, inputs))
    total[c] += dtypes.product(weight, zero, inputs)
    return total


def _kept_zero(problem: DataPass, inputs: Windowed) -> hl.Expr:
    data = problem.factors[0]
    return dtypes.zero_point(data, inputs) if types.has_offsets(data, inputs.factors) else 0
