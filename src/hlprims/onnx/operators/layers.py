"""Convolution, pooling and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlprims.graph import ops, tracing
from hlprims.graph.einsum import einsum
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import AvgPool, Conv, ConvTranspose, MaxPool
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops import binary
from hlprims.graph.windows import fold
from hlprims.onnx.operators.double_layers import apply
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import Fixed, Known, ints, operator
from hlprims.ops.pool.functions import max_pool
from hlprims.problems import guards
from hlprims.problems.checks import one_of
from hlprims.problems.types import BYTES
from hlprims.problems.window import from_arguments, out_shape, taps

Ints = Sequence[int]
_AUTO_PADS = {"NOTSET": "", "": "", "VALID": "", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def window_of(
    x: Value, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> dict[str, Any]:
    rank, named = x.ndim - 2, _AUTO_PADS[one_of("auto_pad", auto_pad, _AUTO_PADS)]
    if len(pads) not in (0, 2 * rank):
        raise ValueError(f"an input of shape {x.shape} needs {2 * rank} pads, not {list(pads)}")
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    padding = named or list(zip(pads[:rank], pads[rank:], strict=True))
    return {"stride": tuple(strides) or 1, "padding": padding, "dilation": tuple(dilations) or 1}


@operator("Conv")
def _conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, auto_pad, pads, strides, dilations)
    if x.dtype == "float64":
        return apply(Conv(groups=group, **window), x, w, bias)
    return ops.convolve(x, w, bias, groups=group, **window)


@operator("ConvTranspose")
def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, auto_pad, pads, strides, dilations)
    extra = np.broadcast_to(output_padding or 0, x.ndim - 2)
    if output_shape or isinstance(window["padding"], str):
        # Both state the size of the result, and the padding follows from that.
        # With "same" it does not depend on the input's size.
        size = np.array(x.shape[2:], np.int64) if output_shape else np.ones_like(extra)
        whole = (
            (size - 1) * window["stride"]
            + (np.array(w.shape[2:]) - 1) * window["dilation"]
            + 1
            + extra
        )
        excess = whole - (output_shape[-len(size) :] or np.minimum(size * window["stride"], whole))
        trimmed, extra = excess.clip(0), extra - excess.clip(max=0)
        before = trimmed // 2 if auto_pad == "SAME_UPPER" else trimmed - trimmed // 2
        window["padding"] = list(zip(before.tolist(), (trimmed - before).tolist(), strict=True))
    return apply(
        ConvTranspose(groups=group, output_padding=tuple(extra.tolist()), **window), x, w, bias
    )


@operator("MaxPool")
def _max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: Sequence[str],
) -> list[Value]:
    window = window_of(x, auto_pad, pads, strides, dilations)
    window |= {"kernel": tuple(kernel_shape), "ceil_mode": bool(ceil_mode)}
    wide = ops.cast(x, "float32") if x.dtype in ("uint8", "int8") else x
    if not any(outputs[1:]):
        return [ops.cast(apply(MaxPool(**window), wide), x.dtype)]
    y, places = tracing.call(max_pool, wide, **window, return_indices=True)
    batch, channels, *size = x.shape
    if storage_order:  # The first axis of a plane is then the fastest.
        rest, places = places, constant(0)
        for side in reversed(size):
            places = binary("add", binary("mul", places, side), binary("mod", rest, side))
            rest = binary("div", rest, side)
    starts = ops.arange(batch * channels, 0, math.prod(size))
    starts = ops.reshape(starts, (batch, channels, *[1] * len(size)))
    return [ops.cast(y, x.dtype), binary("add", places, starts)]


@operator("MaxUnpool")
def _max_unpool(
    x: Value,
    indices: Value,
    output_shape: Known = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, "", pads, strides, ())
    axes = x.shape[2:], kernel_shape, strides or [1] * (x.ndim - 2), window["padding"]
    sides = ((n - 1) * stride + k - sum(pair) for n, k, stride, pair in zip(*axes, strict=True))
    shape = ints(output_shape) or (*x.shape[:2], *sides)
    zeros = ops.expand(constant(0, x.dtype), [math.prod(shape)])
    places, values = (ops.reshape(each, [x.size]) for each in (indices, x))
    return ops.reshape(ops.scatter(zeros, places, values, 0, counts_back=False), shape)


@operator("Col2Im")
def _col_to_im(
    x: Value,
    image_shape: Known,
    block_shape: Fixed,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sizes, (batch, rows, blocks) = ints(image_shape), x.shape
    options = window_of(Value((batch, rows, *sizes), x.dtype), "", pads, strides, dilations)
    window = from_arguments(sizes, ints(block_shape), **options)
    counts = out_shape(window)
    if any(count < 1 for count in counts) or not guards.agree_in_count([blocks], counts):
        raise ValueError(f"an image of {tuple(sizes)} has {counts} blocks, and not {blocks}")
    return fold(ops.reshape(x, (batch, rows // taps(window), taps(window), blocks)), window)


@operator("AveragePool")
def _average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, auto_pad, pads, strides, dilations)
    divisor = "include_padding" if count_include_pad else "exclude_padding"
    return apply(
        AvgPool(kernel=tuple(kernel_shape), ceil_mode=bool(ceil_mode), divisor=divisor, **window), x
    )


@operator("LpPool")
def _lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    powers = binary("pow", unary("abs", x), p)
    means = apply(AvgPool(kernel=tuple(kernel_shape), divisor="window", **window), powers)
    return binary("pow", binary("mul", means, math.prod(kernel_shape)), 1 / p)


@operator("GlobalAveragePool")
def _global_average_pool(x: Value) -> Value:
    return ops.reduce(x, "mean", range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def _global_lp_pool(x: Value, *, p: int = 2) -> Value:
    powers = binary("pow", unary("abs", x), p)
    return binary("pow", ops.reduce(powers, "sum", range(2, x.ndim), keepdims=True), 1 / p)


@operator("MatMul")
def _mat_mul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@operator("Gemm")
def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    broadcast: int = 0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = ops.matmul(ops.swap(a) if transA and a.ndim > 1 else a, ops.swap(b) if transB else b)
    if "int" in y.dtype and (alpha % 1 or beta % 1):
        raise UnsupportedError(f"it scales {y.dtype} by {alpha} and {beta}, which must be whole")
    y = y if alpha == 1 else binary("mul", y, alpha)
    return binary("add", y, c if beta == 1 else binary("mul", c, beta)) if c and beta else y


@operator("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    """A product of bytes is int32, and here it wraps."""
    wide = [ops.cast(each, "int32") if each.dtype in BYTES else each for each in operands]
    return ops.cast(einsum(equation, wide), operands[0].dtype)


@operator("GroupedMatMul")
def _grouped_mat_mul(
    x: Value, weights: Value, groups: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """A loop over the pairs of a row and a group, so only the weights that are chosen are read."""
    matrices = ops.swap(weights) if transB else weights
    (count, _, width), (rows, each) = matrices.shape, groups.shape
    if not guards.agree(x.shape, (rows, matrices.shape[1])):
        raise ValueError(f"{x.shape} does not suit {weights.shape} weights and {rows} rows")
    if not rows * each * width:
        return ops.expand(constant(0, x.dtype), (rows, each, width))

    def product(number: int, given: Sequence[Value]) -> list[Value]:
        group = ops.size_in(ops.apply(Slice(0, number, 1), given[0]), 0, count - 1)
        row, matrix = (
            ops.apply(Slice(0, at, 1), v)
            for at, v in ((number // each, given[1]), (group, given[2]))
        )
        return [ops.matmul(row, ops.reshape(matrix, matrix.shape[1:]))]

    chosen = ops.checked_indices(groups, count)
    (y,) = ops.loop(product, [], [ops.reshape(chosen, [rows * each]), x, matrices], rows * each)
    y = ops.reshape(y, (rows, each, width))
    return binary("add", y, ops.take(bias, chosen, 0)) if bias else y
