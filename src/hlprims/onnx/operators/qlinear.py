"""Operators from bytes to bytes, as `quantize_static` writes in its QOperator format.

Each is the float operator between a dequantise and a quantise, which the passes keep in bytes.
"""

from collections.abc import Sequence
from typing import Any

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.layouts import channels_last as last_order
from hlprims.graph.ops import binary
from hlprims.onnx.operators.quantized import dequantize_linear as real
from hlprims.onnx.operators.quantized import quantize_linear
from hlprims.onnx.operators.table import OPERATORS, operator, standard, with_attributes_of


def _bytes(y: Value, scale: Value, zero_point: Value | None, like: Value) -> Value:
    return quantize_linear(y, scale, zero_point or constant(0, like.dtype))


def _on_maps(name: str, is_last: int, x: Value, *others: Value | None, **attributes: Any) -> Value:
    """Apply a standard operator to maps whose channels may come last."""
    order = last_order(x.ndim) if is_last else range(x.ndim)
    maps = ops.transpose(x, sorted(range(x.ndim), key=order.__getitem__))
    return ops.transpose(standard(name, maps, *others, **attributes)[0], order)


def _of_one(name: str) -> None:
    @operator(f"com.microsoft.QLinear{name}")
    @with_attributes_of(name)
    def _(
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        y = _on_maps(name, channels_last, real(x, x_scale, x_zero), **attributes)
        return _bytes(y, y_scale, y_zero, x)


def _of_two(name: str) -> None:
    @operator(f"com.microsoft.QLinear{name}")
    def _(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = binary(name.lower(), real(a, a_scale, a_zero), real(b, b_scale, b_zero))
        return _bytes(y, y_scale, y_zero, a)


def _convolution(name: str, channel_axis: int) -> None:
    @operator(f"com.microsoft.QLinear{name}")
    @with_attributes_of(name)
    def _(
        x: Value,
        x_scale: Value,
        x_zero: Value,
        w: Value,
        w_scale: Value,
        w_zero: Value,
        y_scale: Value,
        y_zero: Value,
        bias: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        factors = real(x, x_scale, x_zero), real(w, w_scale, w_zero, axis=channel_axis)
        term = bias and real(bias, binary("mul", x_scale, w_scale), axis=0)
        y = _on_maps(name, channels_last, *factors, term, **attributes)
        return _bytes(y, y_scale, y_zero, x)


for _name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    _of_one(_name)
_of_two("Add")
_of_two("Mul")
_convolution("Conv", 0)
_convolution("ConvTranspose", 1)
OPERATORS["QLinearConv"] = OPERATORS["com.microsoft.QLinearConv"]


@operator("QLinearMatMul")
def _mat_mul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = ops.matmul(real(a, a_scale, a_zero, axis=-2), real(b, b_scale, b_zero, axis=-1))
    return _bytes(y, y_scale, y_zero, a)


@operator("com.microsoft.QGemm")
def _gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """`c` is added to the integer sums. Without a scale, the result is float32."""
    b_scale = binary("mul", b_scale, alpha)
    factors = real(a, a_scale, a_zero), real(b, b_scale, b_zero, axis=0 if transB else 1)
    term = c and binary("mul", ops.cast(c, "float32"), binary("mul", a_scale, b_scale))
    (y,) = standard("Gemm", *factors, term, transA=transA, transB=transB)
    return _bytes(y, y_scale, y_zero, a) if y_scale else y


@operator("com.microsoft.QLinearSoftmax")
def _softmax(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
    axis: int | None = None,
) -> Value:
    """Its `opset` is an attribute, which gives that of the Softmax."""
    (y,) = OPERATORS["Softmax"]([real(x, x_scale, x_zero)], {"axis": axis}, opset=opset)
    return _bytes(y, y_scale, y_zero, x)


@operator("com.microsoft.QLinearReduceMean")
def _reduce_mean(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
) -> Value:
    y = ops.reduce(real(x, x_scale, x_zero), "mean", axes or None, bool(keepdims))
    return _bytes(y, y_scale, y_zero, x)


@operator("com.microsoft.QEmbedLayerNormalization")
def _embed_norm(
    ids: Value, segment_ids: Value | None, *others: Value | None, epsilon: float = 1e-12
) -> Sequence[Value]:
    """It has five tables, a mask, the tables' scales and their zero points."""
    triples = zip(others[:5], others[6:11], others[11:], strict=True)
    tables = [x and scale and real(x, scale, zero) for x, scale, zero in triples]
    inputs = ids, segment_ids, *tables, others[5]
    return standard("com.microsoft.EmbedLayerNormalization", *inputs, epsilon=epsilon)[:2]


def _reals(triples: Sequence[Value]) -> list[Value]:
    if not triples or len(triples) % 3:
        raise ValueError("each of its arrays needs a scale and a zero point")
    return [real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]


@operator("com.microsoft.QLinearConcat")
def _concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    return quantize_linear(ops.concat(_reals(triples), axis), y_scale, y_zero)


@operator("com.microsoft.QLinearWhere")
def _where(condition: Value, *others: Value) -> Value:
    *triples, y_scale, y_zero = others
    return quantize_linear(ops.where(condition, *_reals(triples)), y_scale, y_zero)
