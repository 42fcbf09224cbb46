"""Layers on float64, which their kernels lack, spelled out in lookups, products and reductions."""

import math
from dataclasses import replace

from hlprims.graph import ops
from hlprims.graph.ir import Node, Op, Value, constant
from hlprims.graph.kinds import kernels
from hlprims.graph.ops import binary, pointwise
from hlprims.graph.ops.arithmetic import along
from hlprims.graph.windows import fold, unfold
from hlprims.problems.checks import axis_of
from hlprims.problems.window import Axis, from_arguments, taps


def apply(op: Op, x: Value, *others: Value | None) -> Value:
    """Like `ops.apply`, and also on float64."""
    if x.dtype != "float64":
        return ops.apply(op, x, *others)
    given = list(filter(None, others))
    # The kernel still checks the sizes, and states the result's.
    shape, _ = op.result(Node(op, [Value(each.shape, "float32") for each in (x, *given)]))
    if 0 in shape:
        return ops.expand(constant(0, x.dtype), shape)
    match op:
        case kernels.Convolution():
            y = _convolved(op, shape, x, given.pop(0))
            return binary("add", y, along(given[0], 1, x.ndim)) if given else y
        case kernels.Pool():
            return ops.reshape(_pooled(op, x), shape)
        case kernels.GroupNorm(groups, eps):
            rows = ops.reshape(x, (shape[0], groups, math.prod(shape[1:]) // groups))
            scale, bias = (along(each, 1, x.ndim) for each in given)
            return binary(
                "add", binary("mul", ops.reshape(_normal(rows, 2, eps), shape), scale), bias
            )
    assert isinstance(op, kernels.LayerNorm)
    return _normal(x, axis_of(op.axis, x.ndim), op.eps, op.rms)


def _convolved(op: kernels.Convolution, shape: tuple[int, ...], x: Value, w: Value) -> Value:
    is_transposed, (batch, channels, *sizes) = isinstance(op, kernels.ConvTranspose), x.shape
    large = shape[2:] if is_transposed else sizes
    window = from_arguments(large, w.shape[2:], op.stride, op.padding, op.dilation)
    matrices = ops.reshape(w, (op.groups, w.shape[0] // op.groups, math.prod(w.shape[1:])))
    if not is_transposed:
        columns = unfold(x, window)
        grouped = ops.reshape(columns, (batch, op.groups, matrices.shape[2], columns.shape[3]))
        return ops.reshape(ops.matmul(matrices, grouped), shape)
    # Padding of the output may leave room for more windows than the input has pixels.
    pairs = zip(window, sizes, strict=True)
    window = tuple(replace(a, after=a.reach(n) - a.size - a.before) for a, n in pairs)
    grouped = ops.reshape(x, (batch, op.groups, channels // op.groups, math.prod(sizes)))
    columns = ops.matmul(ops.swap(matrices), grouped)
    return fold(ops.reshape(columns, (*shape[:2], taps(window), math.prod(sizes))), window)


def _pooled(op: kernels.Pool, x: Value) -> Value:
    plain = from_arguments(x.shape[2:], op.kernel, op.stride or op.kernel, op.padding, op.dilation)
    window = tuple(replace(axis, ceil=op.ceil_mode) for axis in plain)
    if not isinstance(op, kernels.AvgPool):
        return ops.reduce(unfold(x, window, -math.inf), "max", [2], False)
    if op.divisor == "window":
        return ops.reduce(unfold(x, window), "mean", [2], False)
    counted = window
    if op.divisor == "include_padding":
        counted = tuple(_with_padding(axis) for axis in window)
    ones = ops.expand(constant(1, x.dtype), (1, 1, *(axis.size for axis in counted)))
    sums, counts = (
        ops.reduce(unfold(*each), "sum", [2], False) for each in ((x, window), (ones, counted))
    )
    return binary("div", sums, binary("maximum", counts, 1))


def _with_padding(axis: Axis) -> Axis:
    """Return one with the same windows, whose padding is part of its input."""
    size = axis.before + axis.size + axis.after
    return Axis(size, axis.kernel, axis.stride, axis.dilation, after=axis.reach(axis.out) - size)


def _normal(x: Value, axis: int, eps: float, rms: bool = False) -> Value:
    axes = range(axis, x.ndim)
    x = x if rms else binary("sub", x, ops.reduce(x, "mean", axes, True))
    variance = ops.reduce(binary("mul", x, x), "mean", axes, True)
    return binary("div", x, pointwise("sqrt", binary("add", variance, eps)))
