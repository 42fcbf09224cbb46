"""Views, concatenation, padding and lookups."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlprims.engine.arrays import Quantized
from hlprims.graph.ir import Node, Value, constant
from hlprims.graph.ops.nodes import Shape, check_folded, computed, data_of, kernel, view_of
from hlprims.problems.checks import MAX_EXTENT, axes_of, axis_of


def reshape(x: Value, shape: Shape) -> Value:
    known = math.prod(size for size in shape if size != -1)
    full = tuple(x.size // known if size == -1 and known else int(size) for size in shape)
    if math.prod(full) != x.size or min(full, default=0) < 0:
        raise ValueError(f"shape {x.shape} cannot become {tuple(map(int, shape))}")
    if full == x.shape:
        return x
    if x.data is not None:
        return constant(x.data.reshape(full))
    source = x.node.inputs[0] if x.node and x.op == "reshape" else x
    return source if source.shape == full else view_of(x, full, Node("reshape", [source]))


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    new = axes_of(list(axes), rank)
    return reshape(x, [1 if axis in new else next(sizes) for axis in range(rank)])


def transpose(x: Value, axes: Sequence[int]) -> Value:
    order = [axis_of(axis, x.ndim) for axis in axes]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"{list(axes)} is no order of {x.ndim} axes")
    if order == sorted(order):
        return x
    if x.data is not None:
        turned, stored = constant(x.data.transpose(order)), x.bytes
        if stored:
            axis = None if stored.axis is None else order.index(stored.axis)
            data = np.asarray(stored.data).transpose(order)
            turned.bytes = Quantized(data, stored.scale, stored.zero_point, axis)
        return turned
    if x.node and x.op == "transpose":
        return transpose(x.node.inputs[0], [x.node.options["axes"][axis] for axis in order])
    return view_of(x, [x.shape[axis] for axis in order], Node("transpose", [x], {"axes": order}))


def swap(x: Value, first: int = -1, second: int = -2) -> Value:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return transpose(x, axes)


def cut(x: Value, axis: int, part: slice) -> Value:
    axis = axis_of(axis, x.ndim)
    kept = range(x.shape[axis])[part]
    if kept == range(x.shape[axis]):
        return x
    index = (*[slice(None)] * axis, part)
    if x.data is not None:
        return constant(x.data[index])
    if kept.step < 0:
        return take(x, constant(kept, np.int64), axis)
    shape = (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])
    return view_of(x, shape, Node("slice", [x], {"index": index}))


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if sum(sizes) != x.shape[axis_of(axis, x.ndim)] or min(sizes) < 0:
        raise ValueError(f"axis {axis} of shape {x.shape} cannot be split into {list(sizes)}")
    ends = np.cumsum(sizes).tolist()
    return [cut(x, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def expand(x: Value, shape: Shape) -> Value:
    full = np.broadcast_shapes(x.shape, tuple(shape))
    if math.prod(full) == x.size:
        return reshape(x, full)
    if x.data is not None:
        check_folded(full)
        return constant(np.broadcast_to(x.data, full))
    return computed(full, x.dtype, Node("copy", [x], {"shape": full}))


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.size] or parts
    axis, first = axis_of(axis, parts[0].ndim), parts[0]
    others = {(p.shape[:axis], p.shape[axis + 1 :], p.ndim, p.dtype) for p in parts}
    if len(others) > 1:
        raise ValueError(f"{[(p.shape, p.dtype) for p in parts]} do not fit along axis {axis}")
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    if arrays := data_of(parts):
        check_folded(shape, parts)
        return constant(np.concatenate(arrays, axis))
    return (
        first
        if len(parts) == 1
        else view_of(first, shape, Node("concat", list(parts), {"axis": axis}))
    )


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def pad(x: Value, pads: Sequence[tuple[int, int]], mode: str = "constant", fill: Any = 0) -> Value:
    """`mode` is NumPy's. A negative pad trims."""
    shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
    if math.prod(shape) > MAX_EXTENT or not all(0 <= size <= MAX_EXTENT for size in shape):
        raise ValueError(f"the padded shape {shape} is negative, or over {MAX_EXTENT} elements")
    for axis, (before, after) in enumerate(pads):
        x = cut(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
    if mode == "constant" and not x.size:
        return expand(constant(fill, x.dtype), shape)
    pads = [(max(before, 0), max(after, 0)) for before, after in pads]
    if mode == "constant" and x.data is None and any(map(sum, pads)):
        return view_of(x, shape, Node("pad", [x], {"pads": pads, "fill": fill}))
    if mode == "constant":
        return filled(x, pads, fill)
    for axis, pair in enumerate(pads):
        if any(pair):
            x = take(x, constant(np.pad(np.arange(x.shape[axis]), pair, mode)), axis)  # type: ignore[call-overload]
    return x


def filled(x: Value, pads: Sequence[tuple[int, int]], fill: Any) -> Value:
    """Pad by concatenation, so that `x` can be written in its place."""
    for axis, pair in reversed(list(enumerate(pads))):
        shapes = ((*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in pair)
        before, after = (constant(np.broadcast_to(np.asarray(fill, x.dtype), s)) for s in shapes)
        x = concat([before, x, after], axis) if any(pair) else x
    return x


def take(x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    before, items, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    if indices.data is not None and indices.size:
        if not -items <= indices.data.min() <= indices.data.max() < items:
            raise ValueError(f"an index is out of range for the {items} items of axis {axis}")
        if x.data is not None:
            check_folded(shape, [x])
            return constant(x.data.take(indices.data, axis))
        places = indices.data.ravel() % items
        if np.all(np.diff(places) == 1):
            return reshape(cut(x, axis, slice(int(places[0]), int(places[-1]) + 1)), shape)
    rows = reshape(x, (math.prod(before), items, math.prod(after)))
    return reshape(kernel("take", rows, reshape(indices, [indices.size])), shape)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    for axis, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        copies = expand(reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
        x = reshape(copies, (*before, count * size, *after))
    return x


def depth_to_space(x: Value, side: int, are_channels_outer: bool) -> Value:
    n, c, h, w = x.shape
    c //= side**2
    if are_channels_outer:
        blocks = transpose(reshape(x, (n, c, side, side, h, w)), (0, 4, 2, 5, 3, 1))
    else:
        blocks = transpose(reshape(x, (n, side, side, c, h, w)), (0, 4, 1, 5, 2, 3))
    # The one copy leaves it channels-last, for the convolution that follows.
    return transpose(reshape(blocks, (n, h * side, w * side, c)), (0, 3, 1, 2))
