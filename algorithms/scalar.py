"""Scalar expressions. NaN stays NaN, and an infinity gives the function's limit."""

import math
import operator
from collections.abc import Callable, Sequence

import halide as hl

from hlprims.algorithms import arithmetic, trigonometry
from hlprims.algorithms import elementary as fn
from hlprims.algorithms.base import Inputs, func
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.quantizing import quantized, rounded_to_step
from hlprims.problems.post import PREVIOUS_OUT
from hlprims.problems.scalar import BINARY, TRIGONOMETRY, Expression, Op
from hlprims.problems.tensor import Tensor
from hlprims.problems.types import HALVES

_PROPAGATE = ("add", "mul", "sum", "relu", "prelu", "clip", "gelu", "swish", "hardswish", "load")
"""Common functions that keep NaN and the infinities without having to test for them."""


def apply(
    expression: Expression,
    value: hl.Expr,
    where: Sequence[hl.Var],
    inputs: Inputs,
    result: Tensor,
    is_strict: bool = False,
) -> hl.Expr:
    """Return the expression of a kernel's own value at `where`, as the result stores it.

    `is_strict` says that the value is no product of fast math.
    """
    ops, values = list(expression), []
    if not is_strict and any(op.name not in _PROPAGATE for op in ops):
        value = arithmetic.opaque(value)
    if ops[-1:] in ([Op("cast", dtype=dtype)] for dtype in HALVES):
        ops[-1] = Op("cast")  # The store rounds.
    ends = [(op.name, op.reads) for op in ops[-2:]]
    if is_rectified := ends == [("relu", (-1,)), ("quantize", (-1,))] and ops[-2].numbers == (0,):
        del ops[-2]
    for op in ops:
        # A value may be used several times, so without a name the expression grows exponentially.
        values.append(hl.Expr(func("post_op", where, value)[*where]))
        arguments = [values[i] for i in op.reads]
        if op.operand:
            element = inputs[op.operand.name][*inputs.broadcast(op.operand, where)]
            arguments.append(dtypes.real(element, op.operand, inputs))
        elif op.name == "sum":
            arguments.append(dtypes.real(inputs[PREVIOUS_OUT][*where], result, inputs))
        if op.name == "quantize":
            scale, zero = op.numbers
            return quantized(arguments[0], scale, int(zero), op.dtype, is_rectified)
        value = arithmetic.cast(hl.strict_float(_computed(op, arguments)), op.result_type)
    return dtypes.stored(value, result)


def _computed(op: Op, arguments: list[hl.Expr]) -> hl.Expr:
    if op.name == "custom":
        # It was stored as a Func of its argument's bits, which inlines like any other.
        function = hl.deserialize_pipeline(op.function).outputs()[0]
        return hl.f32(function[hl.reinterpret(hl.Int(32), *arguments)])
    if op.name == "reinterpret":
        return arithmetic.reinterpreted(arguments[0], op.dtype)
    if (op.name, op.numbers) == ("div", (0,)):  # Halide refuses to divide by a constant 0.
        return arguments[0] * hl.f32(math.copysign(math.inf, *op.numbers))
    numbers = map(hl.f32, op.numbers) if op.name in BINARY else op.numbers
    return FUNCTIONS[op.name](*arguments, *numbers)


def _scaled(v: hl.Expr, scale: float) -> hl.Expr:
    return v if scale == 1 else v * hl.f32(scale)


def _gated(v: hl.Expr, gate: hl.Expr) -> hl.Expr:
    """Return v times a gate that may have closed, in which case even an infinity gives 0."""
    return hl.select(gate == 0, gate, v * gate)


def _relu(v: hl.Expr, slope: float) -> hl.Expr:
    return hl.select(v < 0, v * hl.f32(slope), v) if slope else fn.at_least(v, 0)


def _linear(v: hl.Expr, scale: float, shift: float) -> hl.Expr:
    return (_scaled(v, scale) if scale else fn.clip(v, 0, 0)) + hl.f32(shift)


def _hardsigmoid(v: hl.Expr) -> hl.Expr:
    return fn.clip(v + 3, 0, 6) / 6


def _mish(v: hl.Expr) -> hl.Expr:
    # tanh(ln(1 + e)) is e (e + 2) / (e (e + 2) + 2).
    e = fn.exp(fn.at_most(v, 20))
    return _gated(v, e * (e + 2) / (e * (e + 2) + 2))


def _swish(v: hl.Expr, beta: float) -> hl.Expr:
    if beta == 1:
        return fn.silu(v)
    return _gated(v, fn.sigmoid(_scaled(v, beta))) if beta else v / 2


def _gelu(v: hl.Expr, approximate: float) -> hl.Expr:
    if not approximate:
        return _gated(v, fn.normal_cdf(v))
    # (1 + tanh u) / 2 is sigmoid 2u.
    return _gated(
        v, fn.sigmoid(v * (v * v * hl.f32(0.044715) + 1) * hl.f32(math.sqrt(8 / math.pi)))
    )


def _power(v: hl.Expr, exponent: hl.Expr | float) -> hl.Expr:
    if isinstance(exponent, float):
        return fn.power(v, exponent)
    return hl.pow(*(arithmetic.cast(each, "float64") for each in (v, exponent)))


def _by_width(single: Callable[..., hl.Expr], double: Callable[..., hl.Expr]) -> hl.Expr:
    return lambda v: (single if v.type().bits() == 32 else double)(v)


FUNCTIONS: dict[str, Callable[..., hl.Expr]] = {
    **{name: getattr(hl, name) for name in ("abs", "sqrt", "floor", "ceil", "round")},
    **{name: _by_width(getattr(trigonometry, name), getattr(hl, name)) for name in TRIGONOMETRY},
    **{name: _by_width(getattr(fn, name), getattr(hl, name)) for name in ("exp", "log")},
    **{name: arithmetic.wrapping(getattr(operator, name)) for name in ("add", "sub", "mul")},
    **dict.fromkeys(("cast", "load"), lambda v: v),
    "and": operator.and_,
    "clip": fn.clip,
    "div": arithmetic.divided,
    "elu": lambda v, alpha: hl.select(v > 0, v, _scaled(fn.expm1(v), alpha)),
    "equal": operator.eq,
    "erf": _by_width(fn.erf, fn.double_erf),
    "fmod": arithmetic.remainder,
    "gelu": _gelu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v: _gated(v, _hardsigmoid(v)),
    "less": operator.lt,
    # Halide's `<=` is "not greater", which a NaN passes.
    "less_equal": lambda a, b: (a < b) | (a == b),
    "linear": _linear,
    "log1p": fn.log1p,
    "maximum": arithmetic.extreme(operator.gt),
    "minimum": arithmetic.extreme(operator.lt),
    "mish": _mish,
    "mod": arithmetic.modulus,
    "or": operator.or_,
    "pow": _power,
    "prelu": lambda v, slope: hl.select(v < 0, _gated(v, slope), v),
    "relu": _relu,
    "round_to_half": arithmetic.rounded_to_half,
    "round_to_step": rounded_to_step,
    "shift_left": arithmetic.shifted_left,
    "shift_right": arithmetic.shifted_right,
    "sigmoid": fn.sigmoid,
    "softplus": lambda v: fn.at_least(v, 0) + fn.log1p_of_small(fn.exp(-hl.abs(v))),
    "square": lambda v: v * v,
    "sum": lambda v, previous, scale: v + _scaled(previous, scale),
    "swish": _swish,
    "where": arithmetic.where,
    "xor": operator.xor,
}
