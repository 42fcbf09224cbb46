"""ONNX Runtime's operators on weights of a few bits, which have a scale for each block."""

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.low_bit import Array, Coded, packed, unpacked
from hlprims.graph.ops import binary, cast
from hlprims.onnx.operators.quantized import as_codes, dequantize_linear
from hlprims.onnx.operators.table import Known, operator
from hlprims.problems.checks import axis_of, one_of, whole
from hlprims.problems.low_bit_gemm import BITS, LEAST_BLOCK
from hlprims.problems.tensor import ceil_div

INT8_LEVEL = 4
"""The `accuracy_level` that allows bytes. Those of float16 and bfloat16 get float32."""
_LEVELS = {
    "0": [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)],
    "1": [
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
}
"""What the codes of bitsandbytes stand for: FP4, and NF4."""


@operator("com.microsoft.MatMulNBits")
def _mat_mul_n_bits(
    a: Value,
    b: Known,
    scales: Known,
    zero_points: Known = None,
    g_idx: Known = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    _check_bits(bits)
    blocks = ceil_div(whole("K", K, 1), whole("block_size", block_size, LEAST_BLOCK))
    if weight_prepacked:
        raise UnsupportedError("its weights are packed for a GPU")
    if not b.size:  # A file leaves an optional layer out so.
        y = ops.expand(constant(0, np.float32), (*a.shape[:-1], N))
    else:
        codes, scales = b.reshape(N, blocks, block_size * bits // 8), scales.reshape(N, blocks)
        if g_idx is not None:
            a, codes = _by_block(g_idx[:K], a, codes, bits)
        if zero_points is None:
            zero_points = np.broadcast_to(1 << bits - 1, scales.shape)
        elif zero_points.dtype == np.uint8:
            zero_points = unpacked(zero_points.reshape(N, ceil_div(blocks * bits, 8)), bits)
            zero_points = zero_points[:, :blocks]
        zeros, rounds_a = zero_points.reshape(scales.shape), accuracy_level == INT8_LEVEL
        weights = ops.apply(Coded(codes, scales, zeros, bits, K, rounds_a))
        y = ops.matmul(cast(a, "float32"), ops.swap(weights))
    return cast(binary("add", y, cast(bias, "float32")) if bias else y, a.dtype)


def _by_block(owners: Array, a: Value, codes: Array, bits: int) -> tuple[Value, Array]:
    """GPTQ scatters the terms of each block. Put them side by side, in both factors."""
    order, size = np.argsort(owners, kind="stable"), codes.shape[-1] * 8 // bits
    if np.any(owners[order] != np.arange(a.shape[-1]) // size):
        raise UnsupportedError(f"its g_idx does not give each block {size} terms")
    if np.all(owners[order] == owners):
        return a, codes
    terms = unpacked(codes.reshape(len(codes), -1), bits)[:, order]
    return ops.take(a, constant(order), -1), packed(terms, bits, size).reshape(codes.shape)


@operator("com.microsoft.MatMulBnb4")
def _mat_mul_bnb4(
    a: Value,
    b: Known,
    tops: Known,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """Its levels are unevenly spaced, which no product of integers takes, so they become floats."""
    levels = np.array(_LEVELS[one_of("quant_type", str(quant_type), _LEVELS)], np.float32)
    steps = levels[unpacked(b.reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]]
    scales = tops[np.arange(steps.size) // whole("block_size", block_size, 1)]
    weights = constant((steps * scales).reshape(N, K), a.dtype)
    return ops.matmul(a, ops.swap(weights) if transB else weights)


@operator("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(
    data: Known,
    indices: Value,
    scales: Value,
    zero_points: Known = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """The items are taken as bytes, and only those are unpacked. An index out of range gives 0."""
    rank, along, axis = data.ndim, *(axis_of(a, data.ndim) for a in (gather_axis, quantize_axis))
    if data.dtype == np.uint8:
        _check_bits(bits)
        codes, zeros = data, np.full(scales.shape, 1 << bits - 1, np.uint8)
        zeros = zeros if zero_points is None else unpacked(zero_points, bits)
        zeros, length = zeros[..., : scales.shape[-1]], data.shape[-1] * 8 // bits
    else:
        zero_points = np.zeros(scales.shape, data.dtype) if zero_points is None else zero_points
        (codes, bits), (zeros, _) = as_codes(data), as_codes(zero_points)
        codes, length = packed(codes, bits), data.shape[-1]

    def items(table: Value) -> Value:
        return ops.take(table, places, along)

    def decoded(axis: int, codes: Value, scales: Value, zeros: Value) -> Value:
        factors = constant(1 << np.arange(0, 8, bits), np.uint8)
        digits = binary("div", ops.unsqueeze(codes, [-1]), factors)
        digits = binary("and", digits, (1 << bits) - 1)
        row = ops.reshape(digits, (*codes.shape[:-1], codes.shape[-1] * 8 // bits))
        row = ops.cut(row, -1, slice(length))
        return dequantize_linear(row, scales, zeros, axis=axis, block_size=block_size)

    count = length if along == rank - 1 else data.shape[along]
    places = binary("minimum", binary("maximum", indices, -count), count - 1)
    tables = constant(codes), scales, constant(zeros)
    if along in (axis, rank - 1):
        y = items(decoded(axis, *tables))
    else:
        y = decoded(axis + (indices.ndim - 1) * (axis > along), *map(items, tables))
    is_inside = ops.reshape(
        binary("equal", places, indices), (*indices.shape, *[1] * (rank - 1 - along))
    )
    return ops.where(is_inside, y, constant(0, y.dtype))


def _check_bits(bits: int) -> None:
    if bits not in BITS:
        raise UnsupportedError(f"its weights have {bits} bits, and not 2, 4 or 8")
