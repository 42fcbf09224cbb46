"""Operators along whole axes: reductions, running totals and determinants."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import Value
from hlprims.graph.ops import binary
from hlprims.graph.ops.arithmetic import along
from hlprims.graph.ops.effects import require
from hlprims.graph.ops.nodes import builtin
from hlprims.onnx.operators.arithmetic import absolute, is_float, largest_of
from hlprims.onnx.operators.doubles import unary
from hlprims.onnx.operators.table import Fixed, ints, operator
from hlprims.problems import dims, guards
from hlprims.problems.checks import axis_of


def _reduction(name: str, formula: Callable[[Value, Sequence[int]], Value]) -> None:
    """The formula keeps the axes that it reduces."""

    @operator(f"Reduce{name}")
    def _(
        x: Value, axes: Fixed = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        over = [axis_of(axis, x.ndim) for axis in ints(axes)]
        over = over if over or noop_with_empty_axes else list(range(x.ndim))
        y = formula(x, over)
        return (
            y if keepdims else ops.reshape(y, [n for a, n in enumerate(y.shape) if a not in over])
        )


def _real_reduction(name: str, formula: Callable[[Value, Sequence[int]], Value]) -> None:
    """Integers go through float64."""

    def on_any(x: Value, axes: Sequence[int]) -> Value:
        return ops.cast(formula(x if is_float(x) else ops.cast(x, "float64"), axes), x.dtype)

    _reduction(name, on_any)


def _by(kind: str, x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce(x, kind, axes, keepdims=True)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    largest = largest_of(x.dtype)
    top = unary("clip", _by("max", x, axes), -largest, largest)
    return binary("add", unary("log", _by("sum", unary("exp", binary("sub", x, top)), axes)), top)


for _name in ("Sum", "Mean", "Max", "Min", "Prod"):
    _reduction(_name, partial(_by, _name.lower()))
_reduction("L1", lambda x, axes: _by("sum", absolute(x), axes))
_reduction("SumSquare", lambda x, axes: _by("sum", binary("mul", x, x), axes))
_real_reduction("L2", lambda x, axes: unary("sqrt", _by("sum", unary("square", x), axes)))
_real_reduction("LogSum", lambda x, axes: unary("log", _by("sum", x, axes)))
_real_reduction("LogSumExp", _log_sum_exp)


def _place_of(
    kind: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    y = ops.arg_extreme(x, kind, axis, bool(keepdims), bool(select_last_index))
    count, complaint = x.shape[axis], f"axis {axis} is empty, so it has no {kind}imum"
    if dims.stage(count):
        require(dims.maximum(count - 1, -y.size), complaint)
    elif not count and y.size:
        raise ValueError(complaint)
    return y


operator("ArgMax")(partial(_place_of, "max"))
operator("ArgMin")(partial(_place_of, "min"))


@operator("Hardmax")
def _hardmax(x: Value, *, axis: int | None = None, opset: int) -> Value:
    """Before opset 13 it ran over all the axes from `axis` on."""
    axis = axis_of((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    if 0 in x.shape:
        return x
    rows = x if opset >= 13 else ops.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    places = along(ops.arange(rows.shape[axis]), axis, rows.ndim)
    is_best = binary("equal", places, ops.arg_extreme(rows, "max", axis, True))
    return ops.reshape(ops.cast(is_best, x.dtype), x.shape)


def _running(step: str, x: Value, axis: Fixed, *, exclusive: int = 0, reverse: int = 0) -> Value:
    over = axis_of(int(axis.item()), x.ndim)
    y = ops.accumulate(x, step, over, bool(reverse))
    if not exclusive:
        return y
    pads = [((0, 1) if reverse else (1, 0)) if each == over else (0, 0) for each in range(x.ndim)]
    shifted = ops.pad(y, pads, fill=int(step == "mul"))
    return ops.cut(shifted, over, slice(1, None) if reverse else slice(-1))


operator("CumSum")(partial(_running, "add"))
operator("CumProd")(partial(_running, "mul"))


@operator("LogCumSumExp")
def _log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return ops.accumulate(x, "log_add_exp", axis_of(axis, x.ndim))


@operator("Det")
def _det(x: Value) -> Value:
    if x.ndim < 2 or not guards.agree(x.shape[-1:], x.shape[-2:-1]):
        raise ValueError(f"it needs square matrices, and not shape {x.shape}")
    batch, square = x.shape[:-2], x.shape[-2:]
    matrices = ops.reshape(ops.cast(x, "float64"), (math.prod(batch), *square))
    _, y = builtin("determinant", [matrices], (square, "float64"), (batch, "float64"))
    return ops.cast(y, x.dtype)
