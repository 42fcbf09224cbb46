"""Casts, comparisons, choices, and arithmetic on any type."""

import operator
from collections.abc import Callable

import halide as hl

from hlprims.algorithms import dtypes, elementary
from hlprims.algorithms.base import Inputs, func
from hlprims.algorithms.elementwise import ElementwiseStages
from hlprims.algorithms.strided import axes_of, element
from hlprims.problems.pointwise import Pointwise
from hlprims.problems.types import FLOATS


def pointwise(problem: Pointwise, inputs: Inputs) -> ElementwiseStages:
    arguments = [element(tensor, problem, inputs) for tensor in problem.inputs]
    value = _FUNCTIONS[problem.function](*arguments)
    if problem.y.dtype in FLOATS:
        value = dtypes.rounded(hl.strict_float(hl.f32(value)), problem.y.dtype)
    elif problem.y.dtype == "float64":
        value = hl.strict_float(hl.f64(value))
    elif problem.y.dtype == "bool":
        value = hl.u8(hl.strict_float(value if value.type().is_bool() else ~(value == 0)))
    else:
        value = _wrapped(value, dtypes.halide_type(problem.y))
    return ElementwiseStages((func("result", axes_of(problem), value),), inputs.views)


def _wrapped(value: hl.Expr, dtype: hl.Type) -> hl.Expr:
    # Before AVX-512, floats become 64-bit integers only one at a time.
    wide = hl.Int(64 if dtype.bits() > 16 else 32) if dtype.bits() < 64 else dtype
    whole = hl.saturating_cast(wide, value) if value.type().is_float() else value
    return hl.reinterpret(dtype, hl.cast(hl.UInt(dtype.bits()), whole))


def _wrapping(function: Callable[[hl.Expr, hl.Expr], hl.Expr]) -> Callable[..., hl.Expr]:
    """Only unsigned arithmetic is defined to wrap."""

    def apply(a: hl.Expr, b: hl.Expr) -> hl.Expr:
        dtype = a.type() if a.type().is_float() else hl.UInt(a.type().bits())
        return function(hl.cast(dtype, a), hl.cast(dtype, b))

    return apply


def _divided(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    return (
        a / b
        if a.type().is_float()
        else hl.select(
            b == 0, b, hl.div_round_to_zero(a, _safe(b)) * hl.cast(b.type(), _sign_of_one(b))
        )
    )


def _safe(divisor: hl.Expr) -> hl.Expr:
    """The instruction traps on a divisor of 0, and may on -1."""
    return hl.select((divisor == 0) | (_sign_of_one(divisor) < 0), 1, divisor)


def _sign_of_one(divisor: hl.Expr) -> hl.Expr:
    return hl.select(divisor == -1, -1, 1) if divisor.type().is_int() else hl.i32(1)


def _remainder(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """It has the sign of the dividend.

    The quotient of two float32 may have 277 bits. Long division takes 28 at a time, for which
    float64 is exact.
    """
    if not a.type().is_float():
        return hl.mod_round_to_zero(a, _safe(b))
    rest, divisor = hl.f64(hl.abs(a)), hl.f64(hl.abs(b))
    divisor = hl.select(divisor > hl.f64(2.0**128), hl.f64(2.0**128), divisor)
    for shift in range(252, -1, -28):
        unit = divisor * hl.f64(2.0**shift)
        rest = rest - hl.trunc(rest / unit) * unit
    return _with_sign_of(a, hl.f32(rest))


def _modulus(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    rest = _remainder(a, b)
    rest = hl.select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    return _with_sign_of(b, hl.abs(rest)) if b.type().is_float() else rest


def _rounded_to_half(a: hl.Expr) -> hl.Expr:
    """Adding a number whose last bit is worth one step of float16 rounds to that step."""
    size, dtype = hl.abs(a), a.type()
    exponent = hl.clamp(dtypes.bits_of(size) >> 23, 127 - 14, 127 + 16)
    spare_bits = (23 if dtype.bits() == 32 else 52) - 10
    large = hl.cast(dtype, dtypes.from_bits((exponent + spare_bits) << 23))
    nearest = hl.f32(hl.strict_float(hl.strict_float(size + large) - large))
    return _with_sign_of(a, hl.select(nearest > 65504, hl.f32(elementary.INF), nearest))


def _with_sign_of(a: hl.Expr, size: hl.Expr) -> hl.Expr:
    return dtypes.from_bits(dtypes.bits_of(size) | (dtypes.bits_of(a) >> 31 << 31))


def _extreme(beats: Callable[[hl.Expr, hl.Expr], hl.Expr]) -> Callable[..., hl.Expr]:
    return lambda a, b: hl.select(
        beats(a, b) | hl.is_nan(a) if a.type().is_float() else beats(a, b), a, b
    )


def _where(condition: hl.Expr, a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """Select by bits, since LLVM takes the result of a select on floats to be finite."""
    a_bits, b_bits = (hl.reinterpret(hl.UInt(v.type().bits()), v) for v in (a, b))
    return hl.reinterpret(a.type(), hl.select(condition > 0, a_bits, b_bits))


_FUNCTIONS: dict[str, Callable[..., hl.Expr]] = {
    "cast": lambda a: a,
    **{name: getattr(hl, name) for name in ("abs", "sqrt", "floor", "ceil", "round", "sin", "cos")},
    "round_to_half": _rounded_to_half,
    "erf": elementary.erf,
    "exp": lambda a: hl.exp(hl.f64(a)),
    "log": lambda a: hl.log(hl.f64(a)),
    "tanh": lambda a: hl.tanh(hl.f64(a)),
    **{name: _wrapping(getattr(operator, name)) for name in ("add", "sub", "mul")},
    "div": _divided,
    "mod": _modulus,
    "fmod": _remainder,
    "pow": lambda a, b: hl.pow(hl.f64(a), hl.f64(b)),
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "equal": operator.eq,
    "less": operator.lt,
    # Halide's `<=` is "not greater", which a NaN passes.
    "less_equal": lambda a, b: (a < b) | (a == b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "where": _where,
}
