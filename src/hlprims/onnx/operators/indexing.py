"""Operators that read or write elements by their indices, and those that find indices."""

import math
from collections.abc import Sequence

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops.arithmetic import along
from hlprims.onnx.operators.table import Known, ints, operator
from hlprims.problems import dims, guards
from hlprims.problems.checks import axis_of, one_of


@operator("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(ops.reshape(x, [x.size]), _elements(x, indices, axis), 0)


def _elements(x: Value, indices: Value, axis: int) -> Value:
    """Return the element that each index names, among all of them."""
    places = _indices(indices.shape)
    places[axis_of(axis, x.ndim)] = indices
    return ops.flat_indices(places, x.shape)


def _indices(shape: Sequence[int]) -> list[Value]:
    """Return the coordinates along each axis, in shapes that broadcast."""
    return [along(ops.arange(size), axis, len(shape)) for axis, size in enumerate(shape)]


def _rows(shape: tuple[int, ...], indices: Value, batch_dims: int = 0) -> Value:
    """Return the row that each tuple of indices names, among those of the axes that it covers."""
    *listed, count = indices.shape
    places = _indices(listed)[:batch_dims]
    places += [ops.reshape(column, listed) for column in ops.split(indices, -1, [1] * count)]
    return ops.flat_indices(places, shape[: len(places)])


@operator("GatherND")
def _gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    covered = batch_dims + indices.shape[-1]
    rows = ops.reshape(x, (math.prod(x.shape[:covered]), *x.shape[covered:]))
    return ops.take(rows, _rows(x.shape, indices, batch_dims), 0)


@operator("Scatter")
@operator("ScatterElements")
def _scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = axis_of(axis, x.ndim)
    if indices.ndim != x.ndim or not guards.agree(indices.shape, updates.shape):
        raise ValueError(
            f"{indices.shape} indices and {updates.shape} updates do not suit {x.shape}"
        )
    if all(x.shape[other] == indices.shape[other] for other in range(x.ndim) if other != axis):
        return ops.scatter(x, indices, updates, axis, reduction)
    old, places, new = (ops.reshape(v, [v.size]) for v in (x, _elements(x, indices, axis), updates))
    return ops.reshape(ops.scatter(old, places, new, 0, reduction), x.shape)


@operator("ScatterND")
def _scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """This is also how exporters write an assignment to a slice."""
    *listed, covered = indices.shape
    count, row = math.prod(listed), x.shape[covered:]
    if covered > x.ndim or not guards.agree(updates.shape, (*listed, *row)):
        raise ValueError(
            f"{indices.shape} indices and {updates.shape} updates do not suit {x.shape}"
        )
    old = ops.reshape(x, (math.prod(x.shape[:covered]), math.prod(row)))
    places = ops.reshape(_rows(x.shape, indices), (count, 1))
    new = ops.reshape(updates, (count, math.prod(row)))
    return ops.reshape(ops.scatter(old, places, new, 0, reduction), x.shape)


@operator("TensorScatter")
def _tensor_scatter(
    cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = axis_of(axis, cache.ndim)
    places = along(ops.arange(update.shape[axis]), axis, cache.ndim)
    if write_indices:
        places = ops.binary("add", along(write_indices, 0, cache.ndim), places)
    if one_of("mode", mode, ("linear", "circular")) == "circular":
        places = ops.binary("mod", places, cache.shape[axis])
    return ops.scatter(cache, places, update, axis, counts_back=False)


@operator("TopK")
def _top_k(x: Value, k: Known, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    if k.size != 1:
        raise ValueError(f"k must be a single number, and not of shape {k.shape}")
    return ops.top_k(x, ints(k)[0], axis, bool(largest))


@operator("Unique")
def _unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    return ops.unique(ops.reshape(x, [x.size]) if axis is None else x, axis or 0, bool(sorted))


@operator("NonZero")
def _non_zero(x: Value) -> Value:
    return ops.non_zero(x)


@operator("Compress")
def _compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    """As in ONNX Runtime, what the condition has beyond the axis is ignored."""
    x, axis = (ops.reshape(x, [x.size]), 0) if axis is None else (x, axis_of(axis, x.ndim))
    mask = ops.reshape(condition, [condition.size])
    places = ops.non_zero(ops.cut(mask, 0, slice(dims.minimum(mask.size, x.shape[axis]))))
    return ops.take(x, ops.reshape(places, places.shape[1:]), axis)


@operator("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = _indices(x.shape[-2:])
    diagonal = ops.binary("add", rows, ops.reshape(k, ())) if k else rows
    kept = ops.binary("less_equal", *((diagonal, columns) if upper else (columns, diagonal)))
    return ops.where(kept, x, constant(0, x.dtype))
