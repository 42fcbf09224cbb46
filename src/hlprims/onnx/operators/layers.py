"""Convolution, pooling and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlprims.graph import ops
from hlprims.graph.einsum import einsum
from hlprims.graph.ir import UnsupportedError, Value
from hlprims.graph.kinds.kernels import AvgPool, ConvTranspose, MaxPool, RoiAlign
from hlprims.graph.ops import binary
from hlprims.onnx.operators.table import operator
from hlprims.problems.checks import one_of

Ints = Sequence[int]
_AUTO_PADS = {"NOTSET": "", "": "", "VALID": "", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def _window(x: Value, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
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
    return ops.convolve(x, w, bias, groups=group, **_window(x, auto_pad, pads, strides, dilations))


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
    window = _window(x, auto_pad, pads, strides, dilations)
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
    return ops.apply(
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
) -> Value:
    window = _window(x, auto_pad, pads, strides, dilations)
    wide = ops.cast(x, "float32") if x.dtype in ("uint8", "int8") else x
    return ops.cast(
        ops.apply(MaxPool(kernel=tuple(kernel_shape), ceil_mode=bool(ceil_mode), **window), wide),
        x.dtype,
    )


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
    window = _window(x, auto_pad, pads, strides, dilations)
    divisor = "include_padding" if count_include_pad else "exclude_padding"
    return ops.apply(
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
    window = _window(x, auto_pad, pads, strides, dilations) | {"ceil_mode": bool(ceil_mode)}
    powers = binary("pow", ops.unary("abs", x), p)
    means = ops.apply(AvgPool(kernel=tuple(kernel_shape), divisor="window", **window), powers)
    return binary("pow", binary("mul", means, math.prod(kernel_shape)), 1 / p)


@operator("GlobalAveragePool")
def _global_average_pool(x: Value) -> Value:
    return ops.reduce(x, "mean", range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def _global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
def _global_lp_pool(x: Value, *, p: int = 2) -> Value:
    powers = binary("pow", ops.unary("abs", x), p)
    return binary("pow", ops.reduce(powers, "sum", range(2, x.ndim), keepdims=True), 1 / p)


@operator("RoiAlign")
def _roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    opset: int,
) -> Value:
    if mode != "avg":
        raise UnsupportedError(f"its mode is {mode!r}, and only 'avg' is supported")
    aligned = opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    rois = ops.concat([ops.unsqueeze(ops.cast(images, boxes.dtype), [1]), boxes], 1)
    size = output_height, output_width
    return ops.apply(
        RoiAlign(
            output_size=size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
        ),
        x,
        rois,
    )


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
    y = ops.matmul(ops.swap(a) if transA else a, ops.swap(b) if transB else b)
    y = y if alpha == 1 else binary("mul", y, alpha)
    return binary("add", y, c if beta == 1 else binary("mul", c, beta)) if c and beta else y


@operator("Einsum")
def _einsum(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)
