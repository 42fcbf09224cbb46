"""Quantise and dequantise, with a scale for a whole array, for each item or for each block."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hlprims.engine.arrays import Quantized
from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.low_bit import Coded, packed
from hlprims.graph.ops import binary, cast
from hlprims.onnx.files import type_name
from hlprims.onnx.operators import doubles
from hlprims.onnx.operators.table import OPERATORS, operator
from hlprims.problems.checks import axis_of, whole
from hlprims.problems.low_bit_gemm import LEAST_BLOCK
from hlprims.problems.tensor import ceil_div
from hlprims.problems.types import BYTES

_HELD_IN = {"int4": "int8", "uint4": "uint8", "int2": "int8", "uint2": "uint8"}
"""The bytes that hold the narrower types, except in the weights of a product."""
_ends: Any = ml_dtypes.iinfo
LONG_BLOCK = 128
"""Longer ones are cut, since a zero point that is taken off a long sum takes digits with it."""


def _spread(numbers: Value, x: Value, axis: int, block_size: int) -> Value:
    """Return scales or zero points as float32, in a shape that broadcasts to `x`."""
    numbers = cast(numbers, "float32")
    if numbers.size == 1:
        return ops.reshape(numbers, ())
    axis = axis_of(axis, x.ndim)
    if not block_size:
        along = (x.shape[axis], *[1] * (x.ndim - 1 - axis))
        return numbers if numbers.ndim > 1 else ops.reshape(numbers, along)
    places = binary("div", ops.arange(x.shape[axis]), whole("block_size", block_size, 1))
    return ops.take(numbers, places, axis)


def _for_kernels(scale: Value, zero_point: Value) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the scales and the zero points if kernels on bytes can take them."""
    if scale.data is None or zero_point.data is None or zero_point.dtype not in BYTES:
        return None
    is_normal = (scale.data >= np.finfo(np.float32).tiny) & np.isfinite(scale.data)
    is_usable = scale.dtype == "float32" and is_normal.all() and scale.size in (1, *scale.shape[:1])
    return (scale.data.ravel(), zero_point.data.ravel().astype(int)) if is_usable else None


def _zero_point(given: Value | None, dtype: str) -> Value:
    if "int" not in dtype:
        raise UnsupportedError(f"there are no kernels for {dtype}")
    return given or constant(0, dtype)


@operator("QuantizeLinear")
@operator("com.microsoft.QuantizeLinear")
def quantize_linear(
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
    is_usual = not precision or type_name(precision) == "float32"
    known = is_usual and scale.size == 1 and x.data is None and _for_kernels(scale, zero_point)
    if known:
        return ops.quantize(x, known[0].item(), known[1].item(), dtype)
    scales, shifts = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    if not is_usual:
        x, scales = _steps_in(precision, x, scales), constant(1, "float32")
    return _rounded(x, scales, shifts, dtype)


def _steps_in(precision: int, x: Value, scale: Value) -> Value:
    """Divide in another type, whose rounding can take a quotient to the other side of a tie."""

    def in_type(value: Value) -> Value:
        return OPERATORS["Cast"]([value], {"to": precision})[0]

    quotient = in_type(binary("div", in_type(x), in_type(scale)))
    return cast(doubles.unary("round", quotient), "float32")


def _rounded(x: Value, scale: Value, zero_point: Value, dtype: str) -> Value:
    if dtype not in (*_HELD_IN, *BYTES, "uint16", "int16"):
        raise UnsupportedError(f"there are no kernels for {dtype}")
    ends, steps = _ends(dtype), ops.unary("round", binary("div", x, scale))
    y = ops.unary("clip", binary("add", steps, zero_point), int(ends.min), int(ends.max))
    return cast(y, _HELD_IN.get(dtype, dtype)) if y.data is None else constant(y.data, dtype)


@operator("DequantizeLinear")
@operator("com.microsoft.DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    zero_point = _zero_point(zero_point, x.dtype)
    dtype = type_name(output_dtype) if output_dtype else scale.dtype
    y = _coded(x, scale, zero_point, axis, block_size)
    if not y:
        x, zero_point = (cast(v, _HELD_IN.get(v.dtype, v.dtype)) for v in (x, zero_point))
        y = _dequantized(x, scale, zero_point, axis, block_size)
    return cast(y, "float32" if dtype == "float16" else dtype)


def _dequantized(x: Value, scale: Value, zero_point: Value, axis: int, block_size: int) -> Value:
    scales, shifts = (_spread(each, x, axis, block_size) for each in (scale, zero_point))
    y = binary("mul", binary("sub", cast(x, "float32"), shifts), scales)
    if x.dtype not in BYTES or block_size or not (known := _for_kernels(scale, zero_point)):
        return y
    steps, zeros = known
    if x.data is None:
        return ops.dequantize(x, steps.item(), zeros.item()) if steps.size == 1 else y
    # Kernels take int8 weights.
    data, zeros = (x.data, zeros) if x.dtype == "int8" else ((x.data ^ 128).view("i1"), zeros - 128)
    if steps.size == 1:
        y.bytes = Quantized(data, steps.item(), zeros.item())
    elif scale.ndim == 1:
        y.bytes = Quantized(data, steps, zeros if zeros.any() else 0, axis_of(axis, x.ndim))
    return y


def as_codes(integers: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Return integers of up to 8 bits as unsigned bytes that count from the least, and the bits."""
    ends = _ends(integers.dtype)
    codes = integers.view(np.uint8) & (1 << ends.bits) - 1
    return codes ^ np.uint8(-int(ends.min)), ends.bits


def _coded(x: Value, scale: Value, zero_point: Value, axis: int, block_size: int) -> Value | None:
    """Return a matrix of weights that a product can take in its own few bits, if it is one."""
    if x.data is None or scale.data is None or zero_point.data is None or x.ndim != 2 or not x.size:
        return None
    if x.dtype not in (*_HELD_IN, *BYTES * bool(block_size)) or block_size % LEAST_BLOCK:
        return None
    # With a scale for each item along one axis, a block is the whole of the other.
    along = axis_of(axis, 2) if block_size else 0 if scale.size == 1 else 1 - axis_of(axis, 2)
    (codes, bits), (zeros, _) = as_codes(np.moveaxis(x.data, along, 1)), as_codes(zero_point.data)
    (rows, terms), size = codes.shape, math.gcd(block_size, LONG_BLOCK)
    length = whole("block_size", block_size or terms, 1)

    def by_block(numbers: NDArray[Any]) -> NDArray[Any]:
        table = np.moveaxis(numbers, along, 1) if numbers.ndim == 2 else numbers.reshape(-1, 1)
        table = np.broadcast_to(table, (rows, ceil_div(terms, length)))
        return table[:, np.arange(0, terms, size) // length]

    blocks = packed(codes, bits, size).reshape(rows, ceil_div(terms, size), -1)
    matrix = ops.apply(Coded(blocks, by_block(scale.data), by_block(zeros), bits, terms))
    return ops.swap(matrix, along, 1)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    low = binary("minimum", ops.reduce(x, "min", None, False), 0)
    span = binary("sub", binary("maximum", ops.reduce(x, "max", None, False), 0), low)
    scale = ops.where(binary("equal", span, 0), constant(1, np.float32), binary("div", span, 255))
    steps = ops.unary("round", binary("div", binary("mul", low, -1), scale))
    zero_point = ops.unary("clip", steps, 0, 255)
    return [_rounded(x, scale, zero_point, "uint8"), scale, cast(zero_point, "uint8")]
