"""Casts, comparisons, choices, and arithmetic on any type."""

import math
import operator
from collections.abc import Callable

import halide as hl

from hlprims.algorithms import dtypes, elementary, maxima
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
    elif problem.y.dtype == "bool":
        value = hl.u8(hl.strict_float(value if value.type().is_bool() else ~(value == 0)))
    else:
        value = _wrapped(value, dtypes.halide_type(problem.y))
    return ElementwiseStages((func("result", axes_of(problem), value),), inputs.views)


def _wrapped(value: hl.Expr, dtype: hl.Type) -> hl.Expr:
    # Before AVX-512, floats become 64-bit integers only one at a time.
    wide = hl.Int(64 if dtype.bits() > 16 else 32)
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
    """It has the sign of the dividend. In float64 the product is exact for quotients of 29 bits."""
    if not a.type().is_float():
        return hl.mod_round_to_zero(a, _safe(b))
    whole = hl.trunc(hl.f64(a) / hl.f64(b))
    return hl.select(whole == 0, a, hl.f32(hl.f64(a) - whole * hl.f64(b)))


def _modulus(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    rest = _remainder(a, b)
    return hl.select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _extreme(beats: Callable[[hl.Expr, hl.Expr], hl.Expr]) -> Callable[..., hl.Expr]:
    return lambda a, b: hl.select(
        beats(a, b) | hl.is_nan(a) if a.type().is_float() else beats(a, b), a, b
    )


def _where(condition: hl.Expr, a: hl.Expr, b: hl.Expr) -> hl.Expr:
    return (maxima.either if a.type().is_float() else hl.select)(condition > 0, a, b)


_FUNCTIONS: dict[str, Callable[..., hl.Expr]] = {
    "cast": lambda a: a,
    "floor": hl.floor,
    "ceil": hl.ceil,
    "erf": lambda a: elementary.normal_cdf(a * hl.f32(math.sqrt(2))) * 2 - 1,
    "sin": hl.sin,
    "cos": hl.cos,
    **{name: _wrapping(getattr(operator, name)) for name in ("add", "sub", "mul")},
    "div": _divided,
    "mod": _modulus,
    "fmod": _remainder,
    "pow": lambda a, b: hl.f32(hl.pow(hl.f64(a), hl.f64(b))),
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
