"""Post-ops. NaN stays NaN, and an infinity gives the function's limit."""

import math
from collections.abc import Callable, Sequence

import halide as hl
import numpy as np

from hlprims.algorithms import dtypes
from hlprims.algorithms import elementary as fn
from hlprims.algorithms.base import Inputs, func
from hlprims.problems.post import BINARY, PREVIOUS_OUT, Chain, PostOp
from hlprims.problems.tensor import Tensor


def apply(
    chain: Chain, value: hl.Expr, where: Sequence[hl.Var], inputs: Inputs, result: Tensor
) -> hl.Expr:
    """Return the value at `where` after the whole chain, as the result stores it."""
    steps = [op for op in chain if op.name != "quantize"]
    is_rectified = bool(result.quantization) and steps[-1:] == [PostOp("relu", (0,))]
    for op in steps[: len(steps) - is_rectified]:
        # A step uses its argument several times, so without a name a chain grows exponentially.
        value = hl.f32(func("post_op", where, value)[*where])
        if op.name == "custom":
            value = _custom(op, value)
        elif op.name == "sum":
            previous = dtypes.real(inputs[PREVIOUS_OUT][tuple(where)], result, inputs)
            value = hl.strict_float(value + _scaled(previous, *op.numbers))
        elif op == PostOp("div", (0,)):  # Halide refuses to divide by a constant 0.
            value = hl.strict_float(value * hl.f32(math.copysign(math.inf, *op.numbers)))
        elif op.operand or op.name in BINARY:
            other = _operand(op.operand, where, inputs) if op.operand else hl.f32(*op.numbers)
            value = hl.strict_float(_BINARY[op.name](hl.f32(value), other))
        else:
            value = hl.strict_float(_UNARY[op.name](hl.f32(value), *op.numbers))
    if not result.quantization:
        return dtypes.stored(value, result)
    scale, zero_point = (dtypes.parameter(inputs, result, which) for which in (0, 1))
    value = hl.f32(func("post_op", where, value)[*where])
    # A zero point at the bottom of its type rectifies too, and needs no test for NaN either.
    fixed = result.quantization.fixed
    is_rectified |= fixed is not None and fixed[1] == np.iinfo(result.dtype).min
    return dtypes.quantized(value, scale, zero_point, result.dtype, is_rectified)


def _operand(tensor: Tensor, where: Sequence[hl.Var], inputs: Inputs) -> hl.Expr:
    return dtypes.real(inputs[tensor.name][*inputs.broadcast(tensor, where)], tensor, inputs)


def _custom(op: PostOp, value: hl.Expr) -> hl.Expr:
    """The function was stored as a Func of its argument's bits, which inlines like any other."""
    function = hl.deserialize_pipeline(op.function).outputs()[0]
    return function[hl.reinterpret(hl.Int(32), value)]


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


_UNARY: dict[str, Callable[..., hl.Expr]] = {
    "abs": hl.abs,
    "clip": fn.clip,
    "elu": lambda v, alpha: hl.select(v > 0, v, _scaled(fn.expm1(v), alpha)),
    "exp": fn.exp,
    "gelu": _gelu,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v: _gated(v, _hardsigmoid(v)),
    "linear": _linear,
    "log": fn.log,
    "mish": _mish,
    "pow": fn.power,
    "relu": _relu,
    "round": hl.round,
    "sigmoid": fn.sigmoid,
    "softplus": lambda v: fn.at_least(v, 0) + fn.log1p(fn.exp(-hl.abs(v))),
    "sqrt": hl.sqrt,
    "square": lambda v: v * v,
    "swish": _swish,
    "tanh": fn.tanh,
}

_BINARY: dict[str, Callable[[hl.Expr, hl.Expr], hl.Expr]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "maximum": lambda a, b: hl.select((a > b) | hl.is_nan(a), a, b),
    "minimum": lambda a, b: hl.select((a < b) | hl.is_nan(a), a, b),
    "prelu": lambda v, slope: hl.select(v < 0, _gated(v, slope), v),
}
