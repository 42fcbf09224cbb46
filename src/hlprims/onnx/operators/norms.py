"""Norms and softmax."""

import math
from collections.abc import Sequence
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value
from hlprims.graph.kinds.kernels import GroupNorm, LayerNorm, Softmax
from hlprims.graph.ops import binary
from hlprims.onnx.files import type_name
from hlprims.onnx.operators.double_layers import apply
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import operator
from hlprims.problems.checks import axis_of


@operator("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
    opset: int,
    outputs: Sequence[str],
) -> Value:
    """Before opset 14, to have the statistics as outputs meant training."""
    if training_mode or (not is_test if opset < 7 else opset < 14 and len(outputs) > 1):
        raise UnsupportedError("it is in training mode")
    # With `spatial` 0 each element of an image has statistics of its own.
    channels = x if scale.ndim == 1 else ops.reshape(x, (x.shape[0], scale.size))
    return ops.reshape(ops.batch_norm(channels, scale, bias, mean, variance, epsilon), x.shape)


@operator("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return apply(GroupNorm(groups=x.shape[1], eps=epsilon), x, scale, bias)


@operator("GroupNormalization")
def _group_norm(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    if opset < 21:  # Until then there was a scale for each group.
        shape = (num_groups, x.shape[1] // num_groups)
        scale, bias = (
            ops.reshape(ops.expand(ops.unsqueeze(v, [1]), shape), [-1]) for v in (scale, bias)
        )
    return apply(GroupNorm(groups=num_groups, eps=epsilon), x, scale, bias)


@operator("LayerNormalization")
def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: Sequence[str],
) -> list[Value]:
    y = _normalized(x, scale, bias, axis, epsilon, stash_type)
    if not any(outputs[1:]):
        return [y]
    axes, x = range(axis_of(axis, x.ndim), x.ndim), ops.cast(x, type_name(stash_type))
    mean = ops.reduce(x, "mean", axes, True)
    variance = ops.reduce(unary("square", binary("sub", x, mean)), "mean", axes, True)
    return [y, mean, unary("pow", binary("add", variance, epsilon), -0.5)]


@operator("RMSNormalization")
def _rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return _normalized(x, scale, None, axis, epsilon, stash_type, rms=True)


def _normalized(
    x: Value, scale: Value, bias: Value | None, axis: int, eps: float, stash: int, rms: bool = False
) -> Value:
    """The `stash` type is that of the statistics, which the kernel has in float32."""
    if 0 in x.shape:
        return x
    rows = ops.cast(x, "float32") if (x.dtype, type_name(stash)) == ("float64", "float32") else x
    y = ops.cast(apply(LayerNorm(axis, eps, rms), rows), scale.dtype)
    y = binary("mul", y, scale)
    return binary("add", y, bias) if bias else y


@operator("MeanVarianceNormalization")
def _mean_variance_norm(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    centred = binary("sub", x, ops.reduce(x, "mean", axes or None, True))
    deviation = unary("sqrt", ops.reduce(unary("square", centred), "mean", axes or None, True))
    return binary("div", centred, binary("add", deviation, epsilon))


@operator("LpNormalization")
def _lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    total = ops.reduce(binary("pow", unary("abs", x), p), "sum", [axis], True)
    norm = binary("pow", total, 1 / p)
    return binary("div", x, binary("add", norm, ops.cast(binary("equal", norm, 0), x.dtype)))


@operator("LRN")
def _lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    """The channels go last, where they lie side by side, and a window's terms are shifted views."""
    order, channels = [0, *range(2, x.ndim), 1], x.shape[1]
    before, after = (min(reach, channels - 1) for reach in ((size - 1) // 2, size // 2))
    rows = ops.transpose(x, order)
    squares = ops.pad(unary("square", rows), [*[(0, 0)] * (x.ndim - 1), (before, after)])
    total = ops.cut(squares, -1, slice(channels))
    for start in range(1, before + after + 1):
        total = binary("add", total, ops.cut(squares, -1, slice(start, start + channels)))
    y = binary("mul", unary("pow", unary("linear", total, alpha / size, bias), -beta), rows)
    return ops.transpose(y, [order.index(axis) for axis in range(x.ndim)])


def _softmax(log: bool, x: Value, *, axis: int | None = None, opset: int) -> Value:
    """Before opset 13 it ran over all the axes from `axis` on."""
    along = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    if x.dtype == "float64" or 0 in x.shape:
        axes = [along] if opset >= 13 else range(along, x.ndim)
        x = binary("sub", x, ops.reduce(x, "max", axes, True))
        powers, total = unary("exp", x), partial(ops.reduce, kind="sum", axes=axes, keepdims=True)
        if not log:
            return binary("div", powers, total(powers))
        # As in the kernel, the maxima are counted apart from the small terms.
        ties = ops.cast(binary("equal", x, 0), x.dtype)
        excess = binary("add", binary("sub", total(ties), 1), total(binary("sub", powers, ties)))
        return binary("sub", x, ops.pointwise("log1p", excess))
    if opset >= 13 or math.prod(x.shape[along + 1 :]) == 1:
        return ops.apply(Softmax(axis=along, log=log), x)
    rows = ops.reshape(x, (*x.shape[:along], math.prod(x.shape[along:])))
    return ops.reshape(ops.apply(Softmax(axis=-1, log=log), rows), x.shape)


operator("Softmax")(partial(_softmax, False))
operator("LogSoftmax")(partial(_softmax, True))
