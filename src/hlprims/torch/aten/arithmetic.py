"""Operations on each element."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value
from hlprims.graph.ops import binary, unary
from hlprims.problems.dims import typical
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


@operator("rsqrt")
def _rsqrt(call: Call) -> Value:
    """Unlike the power -1/2, this is -inf at -0 and NaN at -inf."""
    return unary("pow", unary("sqrt", call.x), -1)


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
    if call.name == "pow" and b == -0.5:
        return _rsqrt(call)  # PyTorch does so too.
    return binary("sub", b, a) if call.name == "rsub" else binary(call.name, a, b)


@operator("__and__", "bitwise_and", "logical_and", "__or__", "bitwise_or", "logical_or")
def _logical(call: Call) -> Value:
    return binary("and" if "and" in call.name else "or", call.x, call.tensor("other"))


@operator("logical_not", "bitwise_not")
def _not(call: Call) -> Value:
    if call.dtype != "bool":
        raise UnsupportedError("it is not boolean")
    return ops.logical_not(call.x)


def _promoted(*operands: Any) -> str:
    """Return the type in which PyTorch combines two tensors, or a tensor and a number."""
    examples = (
        torch.empty([1] * v.ndim, dtype=getattr(torch, v.dtype))
        if isinstance(v, Value)
        else typical(v)
        for v in operands
    )
    return str(torch.result_type(*examples)).removeprefix("torch.")


@operator("eq", "ne", "lt", "le", "gt", "ge")
def _compare(call: Call) -> Value:
    promoted = call._replace(dtype=_promoted(call.given["input"], call.given["other"]))
    a, b = promoted.x, promoted.tensor("other")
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
    return ops.where(call.given[condition], *map(call.tensor, choices))
