"""Operations on each element."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary, unary
from hlprims.problems.types import FLOATS
from hlprims.torch.aten.table import Call, operator


def _or(value: Any, default: float) -> Any:
    return default if value is None else value


_POST_OPS: dict[str, Callable[[Mapping[str, Any]], tuple[Any, ...] | None]] = {
    "relu6": lambda _: ("clip", 0, 6),
    "leaky_relu": lambda a: ("relu", a["negative_slope"]),
    "hardtanh": lambda a: ("clip", a["min_val"], a["max_val"]),
    "elu": lambda a: ("elu", a["alpha"]) if a["scale"] == a["input_scale"] == 1 else None,
    "gelu": lambda a: ("gelu", a["approximate"] == "tanh"),
    "softplus": lambda a: ("softplus",) if a["beta"] == 1 and a["threshold"] >= 20 else None,
    "silu": lambda _: ("swish",),
    "rsqrt": lambda _: ("pow", -0.5),
    "reciprocal": lambda _: ("pow", -1),
}
"""Each gives the name of a post-op and its numbers, or None if there is none for these."""


@operator(*_POST_OPS)
def _renamed(call: Call) -> Value:
    if not (found := _POST_OPS[call.name](call.given)):
        raise UnsupportedError("no post-op takes these arguments")
    return unary(found[0], call.x, *found[1:])


@operator(
    "relu",
    "mish",
    "sigmoid",
    "tanh",
    "hardsigmoid",
    "hardswish",
    "abs",
    "exp",
    "log",
    "sqrt",
    "square",
)
def _post_op(call: Call) -> Value:
    return unary(call.name, call.x)


@operator("erf", "sin", "cos", "floor", "ceil")
def _function(call: Call) -> Value:
    return ops.pointwise(call.name, call.x)


@operator("neg")
def _neg(call: Call) -> Value:
    return binary("mul", call.x, -1)


@operator("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(call: Call) -> Value:
    x, low, high = (
        call.x,
        *(call.operand(end) if end in call.given else None for end in ("min", "max")),
    )
    if x.dtype in FLOATS and not isinstance(low, Value) and not isinstance(high, Value):
        return unary("clip", x, _or(low, -math.inf), _or(high, math.inf))
    x = x if low is None else binary("maximum", x, low)
    return x if high is None else binary("minimum", x, high)


@operator("prelu")
def _prelu(call: Call) -> Value:
    return ops.prelu(call.x, ops.reshape(call.tensor("weight"), [-1, *[1] * (call.x.ndim - 2)]))


@operator("add", "sub", "rsub", "mul", "div", "maximum", "minimum", "pow")
def _binary(call: Call) -> Value:
    if call.given.get("rounding_mode") or call.given.get("alpha", 1) != 1:
        raise UnsupportedError("it has an alpha or a rounding_mode")
    a, b = call.operand("input"), call.operand("exponent" if call.name == "pow" else "other")
    return binary("sub", b, a) if call.name == "rsub" else binary(call.name, a, b)


@operator("__and__", "bitwise_and", "logical_and", "__or__", "bitwise_or", "logical_or")
def _logical(call: Call) -> Value:
    return binary("and" if "and" in call.name else "or", call.x, call.operand("other"))


@operator("logical_not", "bitwise_not")
def _not(call: Call) -> Value:
    if call.dtype != "bool":
        raise UnsupportedError("it is not boolean")
    return ops.logical_not(call.x)


@operator("eq", "ne", "lt", "le", "gt", "ge")
def _compare(call: Call) -> Value:
    a, b = call.given["input"], call.given["other"]
    is_exact = (
        a.dtype == b.dtype
        if isinstance(b, Value)
        else a.dtype == "float32" or np.array(b, a.dtype) == b
    )
    if not is_exact:
        raise UnsupportedError("it compares values of two types")
    function = {"lt": "less", "gt": "less", "le": "less_equal", "ge": "less_equal"}.get(
        call.name, "equal"
    )
    found = binary(function, b, a) if call.name.startswith("g") else binary(function, a, b)
    return ops.logical_not(found) if call.name == "ne" else found


@operator("where", "masked_fill")
def _where(call: Call) -> Value:
    condition, *choices = (
        ("input", "self", "other") if call.name == "where" else ("mask", "value", "input")
    )
    a, b = (
        v if isinstance(v, Value) else constant(v, call.dtype) for v in map(call.operand, choices)
    )
    return ops.where(call.given[condition], a, b)
