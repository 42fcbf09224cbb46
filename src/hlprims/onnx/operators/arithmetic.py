"""Operators on each element."""

import functools
import math
from collections.abc import Callable
from functools import partial

import ml_dtypes

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary, pointwise
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.doubles import expm1, remainder, unary
from hlprims.onnx.operators.table import operator
from hlprims.problems.checks import one_of
from hlprims.problems.scalar import TRIGONOMETRY
from hlprims.problems.types import FLOATS


def _of_one(name: str, function: Callable[[Value], Value]) -> None:
    @operator(name)
    def _(x: Value) -> Value:
        return function(x)


def _of_two(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(name)
    def _(a: Value, b: Value) -> Value:
        return function(a, b)


def _of_many(name: str, function: str) -> None:
    @operator(name)
    def _(first: Value, *others: Value) -> Value:
        total = functools.reduce(partial(binary, function), others, first)
        return binary("div", total, len(others) + 1) if name == "Mean" else total


def is_float(x: Value) -> bool:
    return x.dtype in (*FLOATS, "float64")


def absolute(x: Value) -> Value:
    return (
        unary("abs", x)
        if is_float(x)
        else x
        if x.dtype.startswith("u")
        else binary("maximum", x, _neg(x))
    )


def _neg(x: Value) -> Value:
    return binary("mul", x, -1)


def _is_nan(x: Value) -> Value:
    return ops.logical_not(binary("equal", x, x))


def _sign(x: Value) -> Value:
    one = constant(1, x.dtype)
    below = x if x.dtype.startswith("u") else pointwise("where", binary("less", x, 0), _neg(one), x)
    return pointwise("where", binary("less", 0, x), one, below)


for _name in ("Sqrt", "Exp", "Log", "Tanh", "Sigmoid", "Softplus", "Mish", "HardSwish", "Round"):
    _of_one(_name, partial(unary, _name.lower()))
for _name in ("Floor", "Ceil", "Erf", "Log1p", *map(str.title, set(TRIGONOMETRY) - {"tanh"})):
    _of_one(_name, partial(pointwise, _name.lower()))
_of_one("Relu", lambda x: unary("relu", x) if is_float(x) else binary("maximum", x, 0))
_of_one("Softsign", lambda x: binary("div", x, binary("add", absolute(x), 1)))
_of_one("Reciprocal", lambda x: unary("pow", x, -1))
_of_one("Expm1", expm1)
_of_one("Abs", absolute)
_of_one("Neg", _neg)
_of_one("Sign", _sign)
_of_one("IsNaN", _is_nan)
_of_one("Not", ops.logical_not)

for _name in ("Add", "Sub", "Mul", "Div", "Equal", "Less", "And", "Or", "Xor"):
    _of_two(_name, partial(binary, _name.lower()))
_of_two("LessOrEqual", partial(binary, "less_equal"))
_of_two("Greater", lambda a, b: binary("less", b, a))
_of_two("GreaterOrEqual", lambda a, b: binary("less_equal", b, a))

for _name, _function in {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}.items():
    _of_many(_name, _function)


@operator("Pow")
def _pow(x: Value, exponent: Value) -> Value:
    if is_float(x):
        return binary("pow", x, ops.cast(exponent, x.dtype))
    real = ops.cast(binary("pow", *(ops.cast(v, "float64") for v in (x, exponent))), x.dtype)
    # float64 would round a power of over 53 bits. Those that fit have an exponent of 6 bits.
    whole, power = ops.cast(exponent, "int64"), constant(1, x.dtype)
    for bit in reversed(range(6)):
        power, is_set = (
            binary("mul", power, power),
            ops.cast(binary("and", whole, 1 << bit), "bool"),
        )
        power = ops.where(is_set, binary("mul", power, x), power)
    is_small = binary("equal", ops.cast(binary("and", whole, 63), exponent.dtype), exponent)
    return ops.where(is_small, power, real)


@operator("Mod")
def _mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return (remainder if a.dtype == "float64" else binary)("fmod" if fmod else "mod", a, b)


@operator("IsInf")
def _is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    ends = (-math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan)
    return binary("or", *(binary("equal", x, end) for end in ends))


@operator("Where")
def _where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@operator("Cast")
def _cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> Value:
    """The two options concern types of 8 bits, which we lack."""
    dtype = type_name(to)
    if dtype.startswith(("float8", "float6_", "float4", "complex", "object")) or dtype.endswith(
        ("int4", "int2")
    ):
        raise UnsupportedError(f"there are no kernels for {dtype}")
    return _rounded(x, dtype)


@operator("CastLike")
def _cast_like(
    x: Value, like: Value, *, saturate: int = 1, round_mode: str = "", is_half: bool
) -> Value:
    return _rounded(x, "float16" if is_half else like.dtype)


def _rounded(x: Value, dtype: str) -> Value:
    """float16 is held in float32. A fused bfloat16 is wider than its type until it is stored."""
    if dtype == "float16":
        wide = x if x.dtype == "float64" else ops.cast(x, "float32")
        return ops.cast(pointwise("round_to_half", wide), "float32")
    return pointwise("cast", x, to=dtype) if dtype == "bfloat16" else ops.cast(x, dtype)


def largest_of(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


@operator("Clip")
def _clip(
    x: Value, min: Value | float | None = None, max: Value | float | None = None, *, is_half: bool
) -> Value:
    if is_float(x):
        largest = largest_of("float16" if is_half else x.dtype)
        min, max = -largest if min is None else min, largest if max is None else max
        low, high = (end.number if isinstance(end, Value) else end for end in (min, max))
        if low is not None and high is not None and low <= high:
            return unary("clip", x, low, high)
    for name, end in (("maximum", min), ("minimum", max)):
        x = x if end is None else binary(name, x, end)
    return x


@operator("PRelu")
def _prelu(x: Value, slopes: Value, *, opset: int) -> Value:
    if opset < 7 and slopes.ndim == 1:  # Then a vector ran along the channels.
        slopes = ops.reshape(slopes, [-1, *[1] * (x.ndim - 2)])
    return ops.prelu(x, slopes)


@operator("LeakyRelu")
def _leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return unary("relu", x, alpha)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Value, *, alpha: float = 1) -> Value:
    return pointwise("where", binary("less", alpha, x), x, constant(0, x.dtype))


@operator("Elu")
def _elu(x: Value, *, alpha: float = 1) -> Value:
    return unary("elu", x, alpha)


@operator("Selu")
def _selu(x: Value, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Value:
    return binary("mul", unary("elu", x, alpha), gamma)


@operator("Celu")
def _celu(x: Value, *, alpha: float = 1) -> Value:
    if not alpha:
        raise ValueError("its alpha is 0")
    if alpha > 0:
        return binary("mul", unary("elu", binary("div", x, alpha)), alpha)
    return ops.where(binary("less", 0, x), x, binary("mul", expm1(binary("div", x, alpha)), alpha))


@operator("Shrink")
def _shrink(x: Value, *, bias: float = 0, lambd: float = 0.5) -> Value:
    real = x if is_float(x) else ops.cast(x, "float64")
    y = ops.where(binary("less", lambd, real), binary("sub", real, bias), constant(0, real.dtype))
    return ops.cast(ops.where(binary("less", real, -lambd), binary("add", real, bias), y), x.dtype)


@operator("HardSigmoid")
def _hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return unary("clip", unary("linear", x, alpha, beta), 0, 1)


@operator("Swish")
def _swish(x: Value, *, alpha: float = 1) -> Value:
    return unary("swish", x, alpha)


@operator("Gelu")
def _gelu(x: Value, *, approximate: str = "none") -> Value:
    return unary("gelu", x, one_of("approximate", approximate, ("none", "tanh")) == "tanh")


@operator("SwiGLU")
def _swiglu(gate: Value, x: Value, *, alpha: float = 1) -> Value:
    return binary("mul", _swish(gate, alpha=alpha), x)


@operator("GeGLU")
def _geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return binary("mul", _gelu(gate, approximate=approximate), x)
