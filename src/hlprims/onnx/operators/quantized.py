"""Quantisation: pairs of quantise and dequantise, and the integer products of dynamic models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Quantized
from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary, cast
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.table import operator
from hlprims.problems.checks import axis_of
from hlprims.problems.types import BYTES


def _spread(numbers: Value, x: Value, axis: int, block_size: int) -> Value:
    """Return scales or zero points as float32, in a shape that broadcasts to `x`."""
    numbers = cast(numbers, "float32")
    if numbers.size == 1:
        return ops.reshape(numbers, ())
    axis = axis_of(axis, x.ndim)
    if block_size:
        return ops.take(numbers, binary("div", ops.arange(x.shape[axis]), block_size), axis)
    return ops.reshape(numbers, (x.shape[axis], *[1] * (x.ndim - 1 - axis)))


def _for_kernels(scale: Value, zero_point: Value) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the scales and the zero points if kernels on bytes can take them."""
    if scale.data is None or zero_point.data is None or zero_point.dtype not in BYTES:
        return None
    is_normal = (scale.data >= np.finfo(np.float32).tiny) & np.isfinite(scale.data)
    is_usable = scale.dtype == "float32" and is_normal.all()
    return (scale.data, zero_point.data.astype(int)) if is_usable else None


def _zero_point(given: Value | None, dtype: str) -> Value:
    if "int" not in dtype:
        raise UnsupportedError(f"there are no kernels for {dtype}")
    return given or constant(0, dtype)


@operator("QuantizeLinear")
def _quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero_point.dtype if zero_point else type_name(output_dtype) if output_dtype else "uint8"
    zero_point, x = _zero_point(zero_point, dtype), cast(x, "float32")
    if scale.size == 1 and x.data is None and (known := _for_kernels(scale, zero_point)):
        return ops.quantize(x, known[0].item(), known[1].item(), dtype)
    scales, shifts = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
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
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zero_point = _zero_point(zero_point, x.dtype)
    scales, shifts = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    y = binary("mul", binary("sub", cast(x, "float32"), shifts), scales)
    if x.dtype in BYTES and not block_size and (known := _for_kernels(scale, zero_point)):
        steps, zeros = known
        if x.data is not None:
            data, zeros = _signed(x.data, zeros)
            y.bytes = (
                Quantized(data, steps.item(), zeros.item())
                if steps.size == 1
                else Quantized(data, steps, zeros if zeros.any() else 0, axis_of(axis, x.ndim))
            )
        elif steps.size == 1:
            y = ops.dequantize(x, steps.item(), zeros.item())
    dtype = type_name(output_dtype) if output_dtype else scale.dtype
    return cast(y, "float32" if dtype == "float16" else dtype)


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
    """A vector is a matrix of one row or one column, which the result then loses."""
    rows, columns = ops.unsqueeze(a, [0] * (a.ndim == 1)), ops.unsqueeze(b, [1] * (b.ndim == 1))
    y = _centred_product(rows, columns, a_zero, b_zero)
    return ops.reshape(y, (*y.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))


def _centred_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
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
        "sub", y, binary("mul", ops.matmul(a, ops.expand(constant(1, np.int8), (terms, 1))), b_zero)
    )
