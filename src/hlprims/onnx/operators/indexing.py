"""Operators that read or write elements by their indices, and those that find indices."""

import math
from collections.abc import Sequence

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops.arithmetic import along
from hlprims.onnx.operators.table import Known, ints, operator, standard
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT, axis_of, one_of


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


@operator("ReverseSequence")
def _reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"its axes must be 0 and 1, not {batch_axis} and {time_axis}")
    if not guards.agree(lengths.shape, [x.shape[batch_axis]]):
        raise ValueError(f"it has lengths of shape {lengths.shape} for shape {x.shape}")
    places, steps = _indices(x.shape[:2]), x.shape[time_axis]
    last = ops.binary("sub", along(ops.checked_indices(lengths, steps + 1), batch_axis, 2), 1)
    back = ops.binary("sub", last, places[time_axis])
    places[time_axis] = ops.where(ops.binary("less", back, 0), places[time_axis], back)
    rows = ops.reshape(x, (math.prod(x.shape[:2]), *x.shape[2:]))
    return ops.take(rows, ops.binary("add", ops.binary("mul", places[0], x.shape[1]), places[1]), 0)


@operator("OneHot")
def _one_hot(indices: Value, depth: Known, values: Value, *, axis: int = -1) -> Value:
    (count,), axis = ints(depth), axis_of(axis, indices.ndim + 1)
    if count < 0 or not guards.agree([values.size], [2]):
        raise ValueError(f"it needs a depth from 0 and two values, not {count} and {values.size}")
    given = ops.unsqueeze(ops.cast(indices, "int64"), [axis])
    given = ops.where(ops.binary("less", given, 0), ops.binary("add", given, count), given)
    off, on = ops.split(ops.reshape(values, [2]), 0, [1, 1])
    return ops.where(
        ops.binary("equal", along(ops.arange(count), axis, given.ndim), given), on, off
    )


@operator("EyeLike")
def _eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ValueError(f"it needs a matrix, and not shape {x.shape}")
    rows, columns = _indices(x.shape)
    eye = ops.binary("equal", ops.binary("sub", columns, rows), k)
    return standard("Cast", eye, to=dtype)[0] if dtype else ops.cast(eye, x.dtype)


@operator("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = _indices(x.shape[-2:])
    shift = k and ops.binary("minimum", ops.reshape(k, ()), MAX_EXTENT)  # so that no sum wraps
    diagonal = ops.binary("add", rows, shift) if shift else rows
    kept = ops.binary("less_equal", *((diagonal, columns) if upper else (columns, diagonal)))
    return ops.where(kept, x, constant(0, x.dtype))
