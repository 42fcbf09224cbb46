"""The products, activations and norms that ONNX Runtime's optimisers fuse.

Each is spelled out again, and our own passes fuse it.
"""

from collections.abc import Sequence
from typing import Any

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import GroupNorm
from hlprims.graph.ops import binary
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import OPERATORS, operator, standard

Ints = Sequence[int]
_ACTIVATIONS = (
    *("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Clip", "Tanh"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Softsign"),
)


def _plus(x: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        x = binary("add", x, term)
    return x


def _activated(x: Value, name: str, *numbers: float, **named: float) -> Value:
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"its activation is {name!r}")
    in_order = zip(list(OPERATORS[name].parameters)[1:], numbers, strict=False)
    return standard(name, x, **dict(in_order), **named)[0]


@operator("com.microsoft.FusedConv")
def _fused_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    (y,) = standard("Conv", x, w, bias, group=group, **window)
    return _activated(_plus(y, residual), activation, *activation_params)


@operator("com.microsoft.FusedGemm")
def _fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    (y,) = standard("Gemm", a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    numbers = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(y, activation, **{k: n for k, n in numbers.items() if n is not None})


@operator("com.microsoft.TransposeMatMul")
@operator("com.microsoft.FusedMatMul")
def _fused_mat_mul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = ops.transpose(x, [*range(1, x.ndim - 1), 0, -1]) if has_rows_first else x
        return ops.swap(x) if is_transposed and x.ndim > 1 else x

    y = ops.matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB))
    return y if alpha == 1 else binary("mul", y, alpha)


@operator("com.microsoft.Gelu")
@operator("com.microsoft.BiasGelu")
def _gelu(x: Value, bias: Value | None = None) -> Value:
    return unary("gelu", _plus(x, bias))


@operator("com.microsoft.FastGelu")
def _fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return unary("gelu", _plus(x, bias), True)


@operator("com.microsoft.QuickGelu")
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return unary("swish", x, alpha)


@operator("com.microsoft.BiasSplitGelu")
def _bias_split_gelu(x: Value, bias: Value) -> Value:
    values, gates = ops.split(_plus(x, bias), -1, [x.shape[-1] // 2] * 2)
    return binary("mul", unary("gelu", gates), values)


@operator("com.microsoft.BiasAdd")
def _bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return _plus(x, bias, skip)


@operator("SimplifiedLayerNormalization")
def _simplified_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    (y,) = standard("RMSNormalization", x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    squares = ops.reduce(unary("square", x), "mean", range(x.ndim)[axis:], True)
    return [y, unary("pow", binary("add", squares, epsilon), -0.5)]


@operator("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    """The bias comes before the skip, so that it folds into the product that gives `x`."""
    total, wanted = _plus(x, bias, skip), ["y", "mean", "inverse deviation"]
    y = standard("LayerNormalization", total, scale, shift, epsilon=epsilon, outputs=wanted)
    return [*y, total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    y, inverse = _simplified_norm(total := _plus(x, bias, skip), scale, epsilon=epsilon)
    return [y, ops.expand(constant(0, inverse.dtype), inverse.shape), inverse, total]


@operator("com.microsoft.EmbedLayerNormalization")
def _embed_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """Its second output has the number of tokens that the mask keeps in each sequence."""
    place = (
        ops.take(positions, position_ids, 0)
        if position_ids
        else ops.cut(positions, 0, slice(ids.shape[1]))
    )
    if place.shape[-2] < ids.shape[1]:
        raise ValueError(f"it has {ids.shape[1]} tokens, and only {place.shape[-2]} positions")
    segment = ops.take(segments, segment_ids, 0) if segments and segment_ids else None
    total = _plus(ops.take(words, ids, 0), place, segment)
    kept = binary("equal", mask, 1) if mask else ops.expand(constant(False), (ids.shape[0], 1))
    lengths = ops.cast(ops.reduce(ops.cast(kept, "float32"), "sum", [1], False), "int32")
    return [ops.layer_norm(total, scale, shift, -1, epsilon), lengths, total]


@operator("com.microsoft.GroupNorm")
@operator("com.microsoft.SkipGroupNorm")
def _group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """The bias and a skip of two axes are for each channel. An activation of 1 is SiLU."""

    def spread(term: Any) -> Any:
        if term is None or term.ndim == 4:
            return term
        return ops.unsqueeze(term, [-3, -2] if channels_last else [-2, -1])

    total = _plus(x, spread(bias), spread(skip))
    maps = ops.transpose(total, (0, 3, 1, 2)) if channels_last else total
    y = ops.apply(GroupNorm(groups, epsilon), maps, scale, shift)
    y = unary("swish", y) if activation else y
    return [ops.transpose(y, (0, 2, 3, 1)) if channels_last else y, total]
