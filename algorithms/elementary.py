"""Elementary functions that vectorise, and that are right at NaN, the infinities and denormals.

Halide's own are not: its exp gives 0 for NaN and infinity, and its tanh is a scalar call. These
must be evaluated under `strict_float`, since they rely on comparisons with NaN being false and on
the order of their roundings.
"""

import math
from collections.abc import Sequence

import halide as hl

from hlprims.algorithms.arithmetic import where
from hlprims.algorithms.base import func
from hlprims.algorithms.forms.dtypes import from_bits

INF, NAN = math.inf, math.nan
LOWEST = -(2 - 2**-23) * 2.0**127
"""The least finite float32. Fast math may take an infinite constant for an impossible one."""

# ln 2 in two parts. The first has nine bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALLEST_NORMAL = 2.0**-126


def at_least(v: hl.Expr, bound: float) -> hl.Expr:
    """Unlike `hl.max`, keep NaN."""
    return hl.select(v < hl.f32(bound), hl.f32(bound), v)


def at_most(v: hl.Expr, bound: float) -> hl.Expr:
    return hl.select(v > hl.f32(bound), hl.f32(bound), v)


def clip(v: hl.Expr, low: float, high: float) -> hl.Expr:
    return at_most(at_least(v, low), high)


def exp(v: hl.Expr, halvings: int = 0) -> hl.Expr:
    """Return e^v / 2^halvings, which is finite for longer than e^v."""
    power, rest = _split_exp(clip(v, -105, 89 + halvings))
    # Two factors, so that the result can be denormal or infinite.
    half = power >> 1
    return (rest + 1) * _two_to(half) * _two_to(power - half - halvings)


def exp_of_negative(v: hl.Expr) -> hl.Expr:
    """Return e^v for v up to 0, within 3e-7, in half the steps. It is 0 from about -88 down."""
    rest, power = _quick_exp(at_least(v, -88))
    return hl.strict_float(rest * power)


def _quick_exp(v: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
    """Return two factors of e^v, for v from -88, where the second is 0, to 89, where it is inf."""
    v, bias = hl.strict_float(v), hl.f32(1.5 * 2**23 + 127)
    shifted = hl.strict_float(_fused(v, 1 / math.log(2), bias))
    small = _fused(hl.strict_float(shifted - bias), -math.log(2), v)
    minimax = [1, 0.999999705, 0.499991461, 0.166676401, 0.0418983901, 0.0082902293]
    return polynomial(small, minimax), from_bits(hl.u32(_bits(shifted)) << 23)


def expm1(v: hl.Expr) -> hl.Expr:
    """Return e^v - 1, accurately near 0. It stops growing at v = 40."""
    power, rest = _split_exp(clip(v, -20, 40))
    return rest * _two_to(power) + (_two_to(power) - 1)


def log(v: hl.Expr) -> hl.Expr:
    denormal = v < hl.f32(_SMALLEST_NORMAL)
    bits = _bits(hl.select(denormal, v * hl.f32(2.0**23), v)) & 0x7FFFFFFF
    # Take out the power of two that leaves a mantissa between sqrt(1/2) and sqrt(2).
    power = (bits - 0x3F3504F3) >> 23
    mantissa = from_bits(bits - power * (1 << 23))
    k = hl.f32(power - hl.select(denormal, 23, 0))
    finite = k * hl.f32(_LN2_LOW) + log1p_of_small(mantissa - 1) + k * hl.f32(_LN2_HIGH)
    return hl.select(
        v > 0, hl.select(v < hl.f32(INF), finite, v), hl.select(v == 0, hl.f32(-INF), hl.f32(NAN))
    )


def log1p(v: hl.Expr) -> hl.Expr:
    """Return ln(1 + v) in either width. The quotient makes up for the rounding of 1 + v."""
    total = v + 1
    logarithm = log(total) if v.type().bits() == 32 else hl.log(total)
    is_own = (total == 1) | (total == hl.cast(v.type(), hl.f32(INF)))
    return where(is_own, v, logarithm * (v / (total - 1)))


def log1p_of_small(v: hl.Expr) -> hl.Expr:
    """Return ln(1 + v) for v from -1/2 to 1, as 2 atanh(v / (2 + v))."""
    ratio = v / (v + 2)
    return ratio * polynomial(ratio * ratio, [2 / odd for odd in range(1, 15, 2)])


def tanh(v: hl.Expr) -> hl.Expr:
    grown = expm1(v * 2)
    return grown / (grown + 2)


def sigmoid(v: hl.Expr) -> hl.Expr:
    small = exp_of_negative(-hl.abs(v))
    return hl.select(v < 0, small, 1.0) / (small + 1)


def silu(v: hl.Expr) -> hl.Expr:
    """Return v / (1 + e^-v). Far below 0 that divides a finite number by infinity, and gives 0."""
    v = at_least(v, -89)
    return v / _fused(*_quick_exp(at_least(-v, -88)), 1)


def normal_cdf(v: hl.Expr) -> hl.Expr:
    """Return (1 + erf(v / sqrt 2)) / 2 within 2e-7, by Abramowitz and Stegun's 7.1.26."""
    t = 1 / _fused(hl.abs(v), 0.3275911 / math.sqrt(2), 1)
    series = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    tail = t * polynomial(t, [term / 2 for term in series]) * exp_of_negative(v * v * hl.f32(-0.5))
    return hl.select(v < 0, tail, 1 - tail)


def erf(v: hl.Expr) -> hl.Expr:
    """Near 0 the subtraction would leave no digits, so there it is a Taylor series."""
    slope = 2 / math.sqrt(math.pi)
    series = [slope * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(10)]
    far = normal_cdf(v * hl.f32(math.sqrt(2))) * 2 - 1
    return hl.select(hl.abs(v) < 1, v * polynomial(v * v, series), far)


def double_erf(v: hl.Expr) -> hl.Expr:
    """In float64, by a series whose terms are all positive. From 6 on the result rounds to 1."""
    square, total = v * v, hl.f64(1)
    for odd in range(201, 1, -2):
        total = total * square * hl.f64(2 / odd) + 1
    near = v * total * hl.exp(-square) * hl.f64(2 / math.sqrt(math.pi))
    return where(v > 6, hl.f64(1), where(v < -6, hl.f64(-1), near))


def power(v: hl.Expr, exponent: float) -> hl.Expr:
    if exponent == 0:
        return hl.select(hl.is_nan(v), v, hl.f32(1))
    if exponent == 0.5:
        return hl.sqrt(v)
    if exponent != int(exponent):
        # Of the negative numbers only -inf has a limit.
        return exp(log(hl.select(v == hl.f32(-INF), -v, v)) * hl.f32(exponent))
    if abs(exponent) > 64:
        size = exp(log(hl.abs(v)) * hl.f32(exponent))
        return hl.select(v < 0, -size, size) if exponent % 2 else size
    base = result = v if exponent > 0 else 1 / v
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = result * result * base if bit == "1" else result * result
    return result


def _split_exp(v: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
    """Return k and r such that e^v = 2^k (1 + r)."""
    # Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
    shifted = v * hl.f32(1 / math.log(2)) + hl.f32(1.5 * 2**23)
    k = shifted - hl.f32(1.5 * 2**23)
    small = v - k * hl.f32(_LN2_HIGH) - k * hl.f32(_LN2_LOW)
    rest = small * polynomial(small, [1 / math.factorial(i) for i in range(1, 8)])
    return (_bits(shifted) & 0x7FFFFF) - 0x400000, rest


def _two_to(power: hl.Expr) -> hl.Expr:
    return from_bits(hl.u32(power + 127) << 23)


def polynomial(v: hl.Expr, coefficients: Sequence[float]) -> hl.Expr:
    result = hl.f32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _fused(result, v, coefficient)
    return result


def _fused(a: hl.Expr, b: hl.Expr, c: hl.Expr) -> hl.Expr:
    """Return a b + c, as an FMA where there is one. `strict_float` does not look inside a Func."""
    bits = hl.vars("a b c")
    first, second, third = map(from_bits, bits)
    return hl.f32(
        func("fused", bits, first * second + third)[*(_bits(hl.f32(v)) for v in (a, b, c))]
    )


def _bits(v: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Int(32), v)
