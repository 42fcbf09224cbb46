"""Post-ops on float64, which their kernels lack, spelled out in pointwise functions."""

import math
from collections.abc import Callable
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary, pointwise
from hlprims.graph.ops.nodes import builtin
from hlprims.problems import guards

_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: partial(pointwise, name) for name in ("abs", "sqrt", "exp", "log", "tanh", "round")},
    "square": lambda x: binary("mul", x, x),
    "pow": lambda x, exponent: pointwise("pow", x, constant(exponent, x.dtype)),
    "linear": lambda x, scale, shift: binary("add", binary("mul", x, scale), shift),
    "clip": lambda x, low, high: binary("minimum", binary("maximum", x, low), high),
    "relu": lambda x, slope=0: (
        ops.prelu(x, constant(slope, x.dtype)) if slope else binary("maximum", x, 0)
    ),
    "sigmoid": lambda x: binary("div", 1, binary("add", unary("exp", binary("mul", x, -1)), 1)),
    "elu": lambda x, alpha=1: ops.where(binary("less", 0, x), x, binary("mul", expm1(x), alpha)),
    "softplus": lambda x: binary(
        "add",
        unary("relu", x),
        pointwise("log1p", unary("exp", binary("mul", unary("abs", x), -1))),
    ),
    "mish": lambda x: _gated(x, unary("tanh", unary("softplus", x))),
    "swish": lambda x, beta=1: _gated(x, unary("sigmoid", binary("mul", x, beta))),
    "hardswish": lambda x: _gated(x, unary("clip", unary("linear", x, 1 / 6, 0.5), 0, 1)),
    "gelu": lambda x, approximate=False: _gated(x, _normal_cdf(x, approximate)),
}


def unary(name: str, x: Value, *numbers: float) -> Value:
    """Like `ops.unary`, and also on float64."""
    if x.dtype == "float64" and name in _FORMULAS:
        return _FORMULAS[name](x, *numbers)
    return ops.unary(name, x, *numbers)


def expm1(x: Value) -> Value:
    """In any width. Near 0, Kahan's quotient makes up for the rounding of the exponential."""
    wide = ops.cast(x, "float32") if x.dtype == "bfloat16" else x
    power = unary("exp", wide)
    rough = binary("sub", power, 1)
    near = binary("mul", rough, binary("div", wide, unary("log", power)))
    y = ops.where(binary("less", unary("abs", wide), 1), near, rough)
    return ops.cast(ops.where(binary("equal", power, 1), wide, y), x.dtype)


def remainder(name: str, a: Value, b: Value) -> Value:
    """Return the "mod" or the "fmod" of float64."""
    if b.dtype != a.dtype:
        raise TypeError(f"{name} takes arrays of one type, not {a.dtype} and {b.dtype}")
    if a.data is not None and b.data is not None:
        return pointwise(name, a, b)
    shape = guards.broadcast(a.shape, b.shape)
    vectors = [ops.reshape(ops.expand(each, shape), [math.prod(shape)]) for each in (a, b)]
    return builtin("remainder", [*vectors, ops.literal(int(name == "mod"))], (shape, a.dtype))[0]


def _gated(x: Value, gate: Value) -> Value:
    """A gate that has closed gives 0 even for an infinity."""
    return ops.where(binary("equal", gate, 0), gate, binary("mul", x, gate))


def _normal_cdf(x: Value, approximate: bool) -> Value:
    if not approximate:
        return unary("linear", pointwise("erf", binary("mul", x, math.sqrt(0.5))), 0.5, 0.5)
    cubic = binary("mul", x, unary("linear", unary("square", x), 0.044715, 1))
    return unary("sigmoid", binary("mul", cubic, math.sqrt(8 / math.pi)))
