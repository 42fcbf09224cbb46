"""Quantisation: pairs of quantise and dequantise, and the integer products of dynamic models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Quantized
from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary, cast
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.table import Known, operator
from hlprims.problems.checks import axis_of
from hlprims.problems.types import BYTES


def _spread(numbers: NDArray[Any], x: Value, axis: int, block_size: int) -> NDArray[Any]:
    """Return scales or zero points in a shape that broadcasts to `x`."""
    if numbers.size == 1:
        return numbers.reshape(())
    axis = axis_of(axis, x.ndim)
    if block_size:
        return numbers.take(np.arange(x.shape[axis]) // block_size, axis)
    return numbers.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


def _are_usable(scales: NDArray[Any]) -> bool:
    return bool(scales.dtype == np.float32 and np.all((scales > 0) & np.isfinite(scales)))


def _zeros(zero_point: NDArray[Any] | None, dtype: str) -> NDArray[Any]:
    if "int" not in dtype:
        raise UnsupportedError(f"there are no kernels for {dtype}")
    return np.zeros((), int) if zero_point is None else zero_point.astype(int)


@operator("QuantizeLinear")
def _quantize_linear(
    x: Value,
    scale: Known,
    zero_point: Known = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = (
        zero_point.dtype.name
        if zero_point is not None
        else type_name(output_dtype)
        if output_dtype
        else "uint8"
    )
    zeros, x = _zeros(zero_point, dtype), cast(x, "float32")
    if scale.size == 1 and dtype in BYTES and _are_usable(scale) and x.data is None:
        return ops.quantize(x, scale.item(), zeros.item(), dtype)
    scales, shifts = (constant(_spread(n, x, axis, block_size), np.float32) for n in (scale, zeros))
    return _rounded(x, scales, shifts, dtype)


def _rounded(x: Value, scale: Value, zero_point: Value, dtype: str) -> Value:
    if dtype not in (*BYTES, "uint16", "int16"):
        raise UnsupportedError(f"there are no kernels for {dtype}")
    whole, ends = (
        binary("add", ops.unary("round", binary("div", x, scale)), zero_point),
        np.iinfo(dtype),
    )
    return cast(ops.unary("clip", whole, ends.min, ends.max), dtype)


@operator("DequantizeLinear")
def _dequantize_linear(
    x: Value,
    scale: Known,
    zero_point: Known = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zeros = _zeros(zero_point, x.dtype)
    is_usual = x.dtype in BYTES and _are_usable(scale) and not block_size
    if is_usual and scale.size == 1 and x.data is None:
        return ops.dequantize(x, scale.item(), zeros.item())
    scales, shifts = (constant(_spread(n, x, axis, block_size), np.float32) for n in (scale, zeros))
    y = binary("mul", binary("sub", cast(x, "float32"), shifts), scales)
    if is_usual and x.data is not None:
        data, zeros = _signed(x.data, zeros)
        if scale.size == 1:
            y.bytes = Quantized(data, scale.item(), zeros.item())
        else:
            y.bytes = Quantized(data, scale, zeros if zeros.any() else 0, axis_of(axis, x.ndim))
    return y


def _signed(weights: NDArray[Any], zero_point: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Kernels take int8 weights."""
    return (
        (weights, zero_point)
        if weights.dtype == np.int8
        else ((weights ^ 128).view(np.int8), zero_point - 128)
    )


@operator("DynamicQuantizeLinear")
def _dynamic_quantize_linear(x: Value) -> list[Value]:
    low = binary("minimum", ops.reduce(x, "min", None, False), 0)
    span = binary("sub", binary("maximum", ops.reduce(x, "max", None, False), 0), low)
    scale = ops.where(binary("equal", span, 0), constant(1, np.float32), binary("div", span, 255))
    zero_point = _rounded(binary("mul", low, -1), scale, constant(0, np.float32), "uint8")
    return [_rounded(x, scale, cast(zero_point, "float32"), "uint8"), scale, zero_point]


@operator("MatMulInteger")
def _mat_mul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """(a - s)(b - t) is ab less s sum(b - t) less t sum(a), and each of those is exact."""
    a_zero, b_zero = (
        cast(zero, "int32") if zero else constant(0, np.int32) for zero in (a_zero, b_zero)
    )
    if b.dtype == "uint8":
        b, b_zero = cast(binary("xor", b, 128), "int8"), binary("sub", b_zero, 128)
    terms = a.shape[-1]
    a_zero = ops.unsqueeze(a_zero, [1]) if a_zero.ndim == 1 else a_zero
    columns = ops.reduce(cast(b, "int32"), "sum", [-2], True)
    y = binary(
        "sub",
        ops.matmul(a, b),
        binary("mul", a_zero, binary("sub", columns, binary("mul", b_zero, terms))),
    )
    if b_zero.data is not None and not b_zero.data.any():
        return y
    return binary(
        "sub", y, binary("mul", ops.matmul(a, constant(np.ones((terms, 1), np.int8))), b_zero)
    )
