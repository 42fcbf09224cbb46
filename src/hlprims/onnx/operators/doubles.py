"""Post-ops on float64, which their kernels lack, spelled out in pointwise functions."""

from collections.abc import Callable
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary, pointwise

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
}


def unary(name: str, x: Value, *numbers: float) -> Value:
    """Like `ops.unary`, and also on float64."""
    if x.dtype == "float64" and name in _FORMULAS:
        return _FORMULAS[name](x, *numbers)
    return ops.unary(name, x, *numbers)
