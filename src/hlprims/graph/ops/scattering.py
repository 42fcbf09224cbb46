"""Writes to the places that indices name."""

import math

import numpy as np

from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.kernels import Broadcast
from hlprims.graph.ops.arithmetic import binary, cast, widened
from hlprims.graph.ops.nodes import builtin, known_of, literal
from hlprims.graph.ops.rearranging import expand, reshape
from hlprims.problems import guards
from hlprims.problems.checks import one_of

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")
"""In the order of `runtime/c/builtins/scatter.c`, which has all but the last."""


def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    axis: int,
    reduction: str = "none",
    counts_back: bool = True,
) -> Value:
    """Return `x` with the updates put along an axis in turn, or reduced with what is there.

    The indices broadcast to the updates, which are like `x` along the other axes. One that is out
    of range fails the call, and so does a negative one unless it `counts_back` from the end.
    """
    before, items, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = updates.shape[axis] if updates.ndim == x.ndim else 0
    if updates.dtype != x.dtype or not guards.agree(updates.shape, (*before, count, *after)):
        raise ValueError(f"{updates.dtype} {updates.shape} cannot update {x.dtype} {x.shape}")
    if one_of("reduction", reduction, _REDUCTIONS) == "mean":
        return _mean(x, indices, updates, axis)
    arrays = known_of([x, indices, updates], x.shape) if reduction == "none" else []
    if arrays and indices.data is not None and np.all((arrays[1] >= 0) & (arrays[1] < items)):
        result = arrays[0].astype(np.result_type(arrays[0], arrays[2]))
        np.put_along_axis(result, arrays[1], arrays[2], axis)
        return literal(result, x.dtype)

    # Exporters repeat an index for each element of a row, which can move as a whole.
    if indices.node and isinstance(indices.op, Broadcast):
        (indices,) = indices.node.inputs
    shape = (1,) * (x.ndim - indices.ndim) + indices.shape
    outer, inner = (
        own if math.prod(own) == 1 else whole
        for own, whole in ((shape[:axis], before), (shape[axis + 1 :], after))
    )
    indices = expand(cast(indices, "int64"), (*outer, count, *inner))
    old, new = (value if reduction == "none" else widened(value) for value in (x, updates))
    old, indices, new = (
        reshape(v, (math.prod(v.shape[:axis]), v.shape[axis], math.prod(v.shape[axis + 1 :])))
        for v in (old, indices, new)
    )
    options = literal([_REDUCTIONS.index(reduction), int(counts_back)])
    (y,) = builtin("scatter", [old, indices, new, options], (x.shape, old.dtype), in_place=True)
    return cast(y, x.dtype)


def _mean(x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """What was there counts as one of the terms. The mean of integers is rounded down."""
    wide = "float64" if "float" in x.dtype else widened(x).dtype
    terms = [cast(value, wide) for value in (x, updates)]

    def total(old: Value, new: Value) -> Value:
        return scatter(old, indices, new, axis, "add")

    counts = total(*(expand(constant(1, wide), value.shape) for value in terms))
    if wide == "float64":
        return cast(binary("div", total(*terms), counts), x.dtype)
    # The upper and the lower halves are added up apart, so that no sum overflows.
    highs, lows = zip(*(_divided(value, constant(2**32, wide)) for value in terms), strict=True)
    high, carried = _divided(total(*highs), counts)
    low = binary("div", binary("add", binary("mul", carried, 2**32), total(*lows)), counts)
    return cast(binary("add", binary("mul", high, 2**32), low), x.dtype)


def _divided(a: Value, b: Value) -> tuple[Value, Value]:
    """Return what Python's `divmod` does."""
    remainder = binary("mod", a, b)
    return binary("div", binary("sub", a, remainder), b), remainder
