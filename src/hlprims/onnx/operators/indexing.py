"""Operators that pick elements by their indices. All come down to `take`."""

from collections.abc import Sequence

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops.arithmetic import along
from hlprims.onnx.operators.table import Fixed, known, operator
from hlprims.problems.checks import axis_of


@operator("Gather")
def _gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    places = _indices(indices.shape)
    places[axis_of(axis, x.ndim)] = indices
    return ops.take(ops.reshape(x, [x.size]), ops.flat_indices(places, x.shape), 0)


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
    rows = ops.reshape(x, (-1, *x.shape[batch_dims + indices.shape[-1] :]))
    return ops.take(rows, _rows(x.shape, indices, batch_dims), 0)


@operator("ScatterND")
def _scatter_nd(x: Value, indices: Fixed, updates: Value, *, reduction: str = "none") -> Value:
    """This is how exporters write an assignment to a slice."""
    if reduction != "none":
        raise UnsupportedError(f"its reduction is {reduction!r}")
    old, new = (ops.reshape(v, (-1, *x.shape[indices.shape[-1] :])) for v in (x, updates))
    sources = np.arange(int(old.shape[0]))
    sources[known(_rows(x.shape, constant(indices, np.int64))).ravel()] = int(
        old.shape[0]
    ) + np.arange(int(new.shape[0]))
    return ops.reshape(ops.take(ops.concat([old, new], 0), constant(sources), 0), x.shape)


@operator("NonZero")
def _non_zero(x: Value) -> Value:
    return ops.non_zero(x)


@operator("Trilu")
def _trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    rows, columns = _indices(x.shape[-2:])
    diagonal = ops.binary("add", rows, ops.reshape(k, ())) if k else rows
    kept = ops.binary("less_equal", *((diagonal, columns) if upper else (columns, diagonal)))
    return ops.where(kept, x, constant(0, x.dtype))
