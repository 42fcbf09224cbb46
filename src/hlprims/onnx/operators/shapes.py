"""Operators that rearrange, and those that make constants."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.onnx.operators.table import Known, ints, operator
from hlprims.problems import dims, guards
from hlprims.problems.checks import axes_of, axis_of, one_of


@operator("Constant")
def _constant(
    *,
    value: Value | None = None,
    value_float: Known = None,
    value_floats: Known = None,
    value_int: Known = None,
    value_ints: Known = None,
) -> Value:
    floats, whole = (value_float, value_floats), (value_int, value_ints)
    for given, dtype in [*((v, np.float32) for v in floats), *((v, np.int64) for v in whole)]:
        if given is not None:
            return constant(given, dtype)
    if not isinstance(value, Value):
        raise ValueError("it has no value")
    return value


@operator("ConstantOfShape")
def _constant_of_shape(shape: Known, *, value: Value | None = None) -> Value:
    return ops.expand(ops.reshape(value or constant(0, np.float32), ()), ints(shape))


@operator("Range")
def _range(start: Known, limit: Known, delta: Known, *, stash_type: int = 1) -> Value:
    first, last, step = (each.item() for each in (start, limit, delta))
    if object in (start.dtype, limit.dtype, delta.dtype):
        dtype = next((a.dtype.name for a in (start, limit, delta) if a.dtype != object), "int64")
        count = dims.maximum(-((first - last) // step), 0)
        return ops.cast(ops.arange(count, first, step), dtype)
    count = max(math.ceil((last - first) / step), 0)
    ops.check_folded([count])
    return constant(first + np.arange(count) * step, start.dtype)


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.literal(x.shape[start:end])


@operator("Size")
def _size(x: Value) -> Value:
    return ops.literal(x.size)


@operator("Identity")
def _identity(x: Value) -> Value:
    return x


@operator("Dropout")
def _dropout(
    x: Value, ratio: Value | float | None = None, training_mode: Known = False, *, seed: int = 0
) -> list[Value]:
    if training_mode:
        raise UnsupportedError("it is in training mode")
    return [x, ops.expand(constant(True), x.shape)]


@operator("Reshape")
def _reshape(x: Value, shape: Known, *, allowzero: int = 0) -> Value:
    # A size that is the input's own needs no question: it is right even if it is 0.
    sizes = enumerate(ints(shape))
    return ops.reshape(
        x, [n if allowzero or (n,) == x.shape[a : a + 1] or n else x.shape[a] for a, n in sizes]
    )


@operator("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(x: Value, axes: Known = None) -> Value:
    gone = (
        axes_of(ints(axes), x.ndim)
        if ints(axes)
        else [a for a, n in enumerate(x.shape) if guards.equal(n, 1)]
    )
    return ops.reshape(x, [n for a, n in enumerate(x.shape) if a not in gone])


@operator("Unsqueeze")
def _unsqueeze(x: Value, axes: Known) -> Value:
    return ops.unsqueeze(x, ints(axes))


@operator("Transpose")
def _transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, range(x.ndim)[::-1] if perm is None else perm)


@operator("Concat")
def _concat(*parts: Value, axis: int = 1) -> Value:
    return ops.concat(parts, axis)


@operator("Split")
def _split(
    x: Value, split: Known = None, *, axis: int = 0, num_outputs: int = 0, outputs: Sequence[str]
) -> list[Value]:
    size = x.shape[axis_of(axis, x.ndim)]
    ends = (min(-(-size // len(outputs)) * part, size) for part in range(len(outputs) + 1))
    return ops.split(x, axis, ints(split) or [b - a for a, b in itertools.pairwise(ends)])


@operator("Slice")
def _slice(x: Value, starts: Known, ends: Known, axes: Known = None, steps: Known = None) -> Value:
    count = len(ints(starts))
    for axis, start, end, step in zip(
        ints(axes) or range(count),
        ints(starts),
        ints(ends),
        ints(steps) or [1] * count,
        strict=True,
    ):
        # A start before the first element is the first, even when going backwards.
        first = max(start, -x.shape[axis_of(axis, x.ndim)]) if step < 0 else start
        x = ops.cut(x, axis, slice(first, end, step))
    return x


@operator("Expand")
def _expand(x: Value, shape: Known) -> Value:
    return ops.expand(x, ints(shape))


@operator("Tile")
def _tile(x: Value, repeats: Known) -> Value:
    return ops.tile(x, ints(repeats))


@operator("Pad")
def _pad(
    x: Value, pads: Known, value: Known = None, axes: Known = None, *, mode: str = "constant"
) -> Value:
    padded, pairs = ints(axes) or range(x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(
        padded, ints(pads)[: len(padded)], ints(pads)[len(padded) :], strict=True
    ):
        pairs[axis_of(axis, x.ndim)] = before, after
    fill = value.item() if value is not None and value.size else 0
    return ops.pad(x, pairs, one_of("mode", mode, ("constant", "reflect", "edge", "wrap")), fill)


@operator("DepthToSpace")
def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return ops.depth_to_space(x, blocksize, one_of("mode", mode, ("DCR", "CRD")) == "CRD")


@operator("SpaceToDepth")
def _space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), side = x.shape, blocksize
    blocks = ops.reshape(x, (n, c, h // side, side, w // side, side))
    order = (
        (0, 3, 5, 1, 2, 4) if one_of("mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    return ops.reshape(ops.transpose(blocks, order), (n, c * side**2, h // side, w // side))
