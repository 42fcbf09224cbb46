"""Products of bytes whose zero points are known only at run time, as `quantize_dynamic` writes.

(a - s)(b - t) is ab less s sum(b - t) less t sum(a). Each of those is exact, and the first is a
product of uint8 by int8, which has an instruction.
"""

import math
from typing import Any

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.kernels import Conv
from hlprims.graph.ops import binary, cast
from hlprims.graph.ops.arithmetic import along
from hlprims.onnx.operators.fused_attention import FILTER, self_attention
from hlprims.onnx.operators.layers import Ints, window_of
from hlprims.onnx.operators.quantized import dynamic_quantize_linear
from hlprims.onnx.operators.recurrent import lstm
from hlprims.onnx.operators.table import operator, with_attributes_of
from hlprims.problems import dims
from hlprims.problems.tensor import ceil_div

EXACT_BYTES = 2**24 // 255
"""float32 holds any sum of so many bytes."""


def _wide(zero_point: Value | None) -> Value:
    return cast(zero_point, "int32") if zero_point else constant(0, np.int32)


def _signed(weights: Value, zero_point: Value) -> tuple[Value, Value]:
    if weights.dtype != "uint8":
        return weights, zero_point
    return cast(binary("xor", weights, 128), "int8"), binary("sub", zero_point, 128)


def _is_zero(value: Value) -> bool:
    return value.data is not None and not value.data.any()


def _less(y: Value, zero_point: Value, sums: Value) -> Value:
    return y if _is_zero(zero_point) else binary("sub", y, binary("mul", sums, zero_point))


def _ones(*shape: int) -> Value:
    return ops.expand(constant(1, np.int8), shape)


@operator("MatMulInteger")
def _mat_mul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    """A vector is a matrix of one row or one column, which the result then loses."""
    rows, columns = ops.unsqueeze(a, [0] * (a.ndim == 1)), ops.unsqueeze(b, [1] * (b.ndim == 1))
    (columns, t), s, terms = _signed(columns, _wide(b_zero)), _wide(a_zero), a.shape[-1]
    totals = ops.reduce(cast(columns, "int32"), "sum", [-2], True)
    y, s = ops.matmul(rows, columns), ops.unsqueeze(s, [1] * (s.ndim == 1))
    y = _less(y, s, binary("sub", totals, binary("mul", t, terms)))
    y = _less(y, t, ops.matmul(rows, _ones(terms, 1)))
    return ops.reshape(y, (*y.shape[:-2], *a.shape[-2:-1], *b.shape[1:][-1:]))


@operator("ConvInteger")
def _conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x, auto_pad, pads, strides, dilations)
    conv, terms = Conv(groups=group, **window), math.prod(w.shape[1:])
    s, t = ops.reshape(_wide(x_zero), ()), _wide(w_zero)
    if w.shape[1] == 1 and 255 * terms <= EXACT_BYTES:
        # With one channel to a sum, floats are as fast and need no corrections.
        pairs = (x, s), (w, along(t, 0, w.ndim))
        centred = (binary("sub", cast(v, "float32"), cast(zero, "float32")) for v, zero in pairs)
        return cast(ops.apply(conv, *centred), "int32")
    ops.apply(conv, x, _ones(*w.shape))  # This checks the shapes as the file has them.
    (w, t), x = _signed(w, along(t, 1, x.ndim)), _padded(x, cast(s, x.dtype), w, conv)
    conv = Conv(groups=group, stride=conv.stride, dilation=conv.dilation)
    totals = along(ops.reduce(cast(w, "int32"), "sum", range(1, w.ndim), False), 1, x.ndim)
    y = _less(ops.apply(conv, x, w), s, binary("sub", totals, binary("mul", t, terms)))
    windows = _window_sums(x, w, conv)
    owners = constant(np.arange(w.shape[0]) * group // w.shape[0])
    return _less(y, t, ops.take(windows, owners, 1) if group > 1 else windows)


def _window_sums(x: Value, w: Value, conv: Conv) -> Value:
    """Add up each group's channels first, so that the taps cost next to nothing."""
    (_, channels, *taps), groups = w.shape, conv.groups
    if math.prod(taps) == 1 or channels * math.prod(taps) > EXACT_BYTES:
        return ops.apply(conv, x, _ones(groups, channels, *taps))
    pixels = ops.apply(Conv(groups=groups), x, _ones(groups, channels, *[1] * len(taps)))
    factors = (cast(each, "float32") for each in (pixels, _ones(groups, 1, *taps)))
    return cast(ops.apply(conv, *factors), "int32")


def _padded(x: Value, fill: Value, w: Value, conv: Conv) -> Value:
    """Write out a window's padding, which holds the zero point."""
    strides, dilations = (
        np.broadcast_to(n, x.ndim - 2).tolist() for n in (conv.stride, conv.dilation)
    )
    for place, axis in reversed(list(enumerate(range(2, x.ndim)))):
        pair: Any = conv.padding
        if isinstance(pair, str):
            size, extent = x.shape[axis], (w.shape[axis] - 1) * dilations[place] + 1
            total = dims.maximum(
                (ceil_div(size, strides[place]) - 1) * strides[place] + extent - size, 0
            )
            pair = (total // 2, total - total // 2)[:: 1 if pair == "same" else -1]
        else:
            pair = pair[place]
        before, after = (ops.expand(fill, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in pair)
        x = ops.concat([before, x, after], axis)
    return x


@operator("com.microsoft.MatMulIntegerToFloat")
def scaled_product(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = cast(_mat_mul_integer(a, b, a_zero, b_zero), "float32")
    y = binary("mul", sums, binary("mul", a_scale, b_scale))
    return binary("add", y, bias) if bias else y


@operator("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    data, scale, zero_point = dynamic_quantize_linear(a)
    return scaled_product(data, b, scale, b_scale, zero_point, b_zero, bias)


@operator("com.microsoft.QAttention")
def _attention(
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """Only its projection is in bytes."""
    packed = scaled_product(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return self_attention(
        *(packed, mask, past, None, num_heads),
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )


@operator("com.microsoft.DynamicQuantizeLSTM")
@with_attributes_of("LSTM")
def _dynamic_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """The inputs of all the steps share one scale, and each step's states have their own."""
    weights = [w, w_scale, w_zero], [r, r_scale, r_zero]
    attributes["hidden_size"] = r.shape[1]
    return lstm(_dynamic_product, x, *weights, bias, lengths, h, c, peepholes, **attributes)
