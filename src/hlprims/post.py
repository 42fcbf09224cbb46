"""Post-ops, for the `post=` list of a primitive. They run in order, after the bias, in the kernel.

Numbers are compiled in, so each new value is a new kernel. An array, even one of shape `()`, is
read at each call. NaN stays NaN, and an infinity gives the function's limit.
"""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as _np

from hlprims.engine.chains import Step as _Step
from hlprims.generators.importing import import_halide as _import_halide
from hlprims.problems.post import quantize as _quantize
from hlprims.problems.post import with_numbers as _with_numbers
from hlprims.problems.scalar import Op as _Op
from hlprims.runtime.locks import no_fork as _no_fork

__all__ = [
    *("abs", "add", "clip", "custom", "div", "elu", "exp", "gelu", "hardsigmoid", "hardswish"),
    *("linear", "log", "maximum", "minimum", "mish", "mul", "pow", "prelu", "quantize", "relu"),
    *("round", "sigmoid", "softplus", "sqrt", "square", "sub", "sum", "swish", "tanh"),
]


def _step(name: str, *values: float) -> _Step:
    return _Step(_with_numbers(name, *values))


def _binary(name: str, operand: Any) -> _Step:
    if operand is None:
        raise TypeError(f"{name} takes a number or an array, not None")
    if isinstance(operand, numbers.Real):
        return _step(name, float(operand))
    return _Step(_Op(name), operand)


def relu(slope: float = 0) -> _Step:
    """v if v > 0, else slope v."""
    return _step("relu", slope)


def elu(alpha: float = 1) -> _Step:
    """v if v > 0, else alpha (e^v - 1)."""
    return _step("elu", alpha)


def clip(lo: float, hi: float) -> _Step:
    """v, brought within lo and hi."""
    return _step("clip", lo, hi)


def linear(scale: float, shift: float) -> _Step:
    """scale v + shift."""
    return _step("linear", scale, shift)


def abs() -> _Step:
    """|v|."""
    return _step("abs")


def square() -> _Step:
    """v^2."""
    return _step("square")


def sqrt() -> _Step:
    """The square root of v."""
    return _step("sqrt")


def exp() -> _Step:
    """e^v."""
    return _step("exp")


def log() -> _Step:
    """ln v."""
    return _step("log")


def tanh() -> _Step:
    """tanh v."""
    return _step("tanh")


def pow(exponent: float) -> _Step:
    """v^exponent."""
    return _step("pow", exponent)


def sigmoid() -> _Step:
    """1 / (1 + e^-v)."""
    return _step("sigmoid")


def swish(beta: float = 1) -> _Step:
    """v sigmoid(beta v)."""
    return _step("swish", beta)


def softplus() -> _Step:
    """ln(1 + e^v)."""
    return _step("softplus")


def mish() -> _Step:
    """v tanh(softplus v)."""
    return _step("mish")


def hardsigmoid() -> _Step:
    """v / 6 + 1 / 2, brought within 0 and 1."""
    return _step("hardsigmoid")


def hardswish() -> _Step:
    """v hardsigmoid v."""
    return _step("hardswish")


def round() -> _Step:
    """The nearest whole number, with halves going to the even one."""
    return _step("round")


def sum(scale: float = 1) -> _Step:
    """v + scale times what `out` held."""
    return _step("sum", scale)


def gelu(approximate: bool = False) -> _Step:
    """v times the normal distribution function at v: by erf, or approximately by tanh."""
    if approximate not in (False, True):
        raise TypeError(f"gelu's approximate must be True or False, not {approximate!r}")
    return _step("gelu", float(approximate))


def add(operand: Any) -> _Step:
    """v + operand, a number or an array that broadcasts to the result."""
    return _binary("add", operand)


def sub(operand: Any) -> _Step:
    """v - operand, a number or an array that broadcasts to the result."""
    return _binary("sub", operand)


def mul(operand: Any) -> _Step:
    """v times operand, a number or an array that broadcasts to the result."""
    return _binary("mul", operand)


def div(operand: Any) -> _Step:
    """v / operand, a number or an array that broadcasts to the result."""
    return _binary("div", operand)


def maximum(operand: Any) -> _Step:
    """The larger of v and operand, a number or an array that broadcasts to the result."""
    return _binary("maximum", operand)


def minimum(operand: Any) -> _Step:
    """The smaller of v and operand, a number or an array that broadcasts to the result."""
    return _binary("minimum", operand)


def prelu(slopes: Any) -> _Step:
    """v if v > 0, else v times its channel's slope."""
    return relu(float(slopes)) if isinstance(slopes, numbers.Real) else _binary("prelu", slopes)


def quantize(scale: float, zero_point: int = 0, dtype: Any = _np.uint8) -> _Step:
    """v / scale, rounded half to even, plus the zero point, saturated. It must end the chain.

    The result is an `hp.Quantized`, of uint8 or int8. NaN gives the zero point.
    """
    return _Step(_quantize(scale, zero_point, dtype))


def custom(fn: Callable[[Any], Any]) -> _Step:
    """fn(v), for a function of one Halide expression. It is called once, now."""
    with _no_fork:
        _import_halide()
        from hlprims.generators.custom import trace

    return _Step(trace(fn))
