"""Views, concatenation, padding and lookups."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlprims.engine.arrays import Quantized
from hlprims.graph.ir import Link, Node, Value, constant
from hlprims.graph.kinds.kernels import Broadcast, Elementwise, Take
from hlprims.graph.kinds.memory import Concat, Pad, Reshape, Slice, Transpose
from hlprims.graph.ops.effects import is_negative, renamed, require
from hlprims.graph.ops.nodes import (
    Shape,
    apply,
    builtin,
    check_folded,
    elements_of,
    known_of,
    literal,
)
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT, axes_of, axis_of
from hlprims.problems.tensor import ceil_div


def reshape(x: Value, shape: Shape) -> Value:
    full = guards.simplified(tuple(n if isinstance(n, dims.Dim) else int(n) for n in shape))
    if -1 in full and (known := math.prod(size for size in full if size != -1)) != 0:
        full = tuple(x.size // known if size == -1 else size for size in full)
    if any(size < 0 for size in full) or not guards.agree_in_count(full, x.shape):
        raise ValueError(f"shape {x.shape} cannot become {tuple(np.array(shape).tolist())}")
    if (full := guards.simplified(full)) == x.shape:
        return x
    if arrays := known_of([x], full):
        return literal(arrays[0].reshape(full), x.dtype)
    source = x.node.inputs[0] if x.node and isinstance(x.op, Reshape) else x
    return source if source.shape == full else apply(Reshape(full), source)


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
    if arrays := known_of([x]):
        turned, stored = literal(arrays[0].transpose(order), x.dtype), x.bytes
        if stored:
            axis = None if stored.axis is None else order.index(stored.axis)
            data = np.asarray(stored.data).transpose(order)
            turned.bytes = Quantized(data, stored.scale, stored.zero_point, axis)
        return turned
    if x.node and isinstance(x.op, Transpose):
        return transpose(x.node.inputs[0], [x.op.axes[axis] for axis in order])
    return apply(Transpose(tuple(order)), x)


def swap(x: Value, first: int = -1, second: int = -2) -> Value:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return transpose(x, axes)


def cut(x: Value, axis: int, part: slice) -> Value:
    """Return `x[part]` along an axis."""
    axis, step = axis_of(axis, x.ndim), 1 if part.step is None else int(part.step)
    size, low = x.shape[axis], -(step < 0)
    if not step:
        raise ValueError("the step of a slice is 0")

    def within(end: int | None, default: int) -> int:
        if end is None:
            return default
        if dims.are_fixed([end]) and abs(end) >= MAX_EXTENT:
            return low + size * (end > 0)
        if dims.stage(end) and dims.bounds(end)[0] < 0:  # Only the data tell its sign.
            end = dims.maximum(dims.minimum(end, MAX_EXTENT), -MAX_EXTENT)
            end = dims.maximum(dims.minimum(end + is_negative(end) * size, size + low), low)
            return renamed(end, low, dims.bounds(size)[1])
        return _smaller(end, size + low) if end >= 0 else -_smaller(-end - size, -low)

    start, stop = (low, size + low)[:: 1 if step > 0 else -1]
    start, stop = within(part.start, start), within(part.stop, stop)
    count = ceil_div(-_smaller(start - stop if step > 0 else stop - start, 0), abs(step))
    return _cut(x, axis, start, count, step if count not in (0, 1) else 1)


def _cut(x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    if arrays := known_of([x], (start, count, 0)):
        stop = start + count * step
        index = slice(start, None if stop < 0 else stop, step) if count else slice(0)
        return literal(arrays[0][(*[slice(None)] * axis, index)], x.dtype)
    if step < 0:
        return take(x, arange(count, start, step), axis)
    return apply(Slice(axis, start, count, step), x)


def _smaller(a: int, b: int) -> int:
    """An answer keeps sizes simple, but about what a step binds it could differ each iteration."""
    if dims.stage(a - b):
        return dims.minimum(a, b)
    # Where the two are typically equal, the guard should still admit the larger sizes.
    a, b = sorted((a, b), key=dims.generic)
    return a if a <= b else b


def arange(count: int, start: int = 0, step: int = 1) -> Value:
    if dims.are_fixed([count, start, step]):
        check_folded([count])
        return constant(start + step * np.arange(count))
    pairs = (("mul", step, 1), ("add", start, 0))
    chain = [Link(name, (), literal(n), dtype="int64") for name, n, idle in pairs if n != idle]
    (numbers,) = builtin("iota", [], ([count], "int64"))
    return apply(Elementwise(), numbers, chain=chain) if chain else numbers


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    along = axis_of(axis, x.ndim)
    if not guards.agree([sum(sizes)], [x.shape[along]]) or any(size < 0 for size in sizes):
        raise ValueError(f"axis {axis} of shape {x.shape} cannot be split into {list(sizes)}")
    starts = itertools.accumulate(sizes, initial=0)
    return [_cut(x, along, start, size) for start, size in zip(starts, sizes, strict=False)]


def expand(x: Value, shape: Shape) -> Value:
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {tuple(shape)} has a negative size")
    full = guards.broadcast(x.shape, shape)
    if math.prod(full) == x.size:
        return reshape(x, full)
    if arrays := known_of([x], full):
        check_folded(full)
        return literal(np.broadcast_to(arrays[0], full), x.dtype)
    return apply(Broadcast(full), x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape] or parts
    op = Concat(axis_of(axis, parts[0].ndim))
    shape, dtype = op.result(Node(op, list(parts)))
    if arrays := known_of(parts, shape):
        check_folded(shape, parts)
        return literal(np.concatenate(arrays, op.axis), dtype)
    return parts[0] if len(parts) == 1 else apply(op, *parts)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def pad(x: Value, pads: Sequence[tuple[int, int]], mode: str = "constant", fill: Any = 0) -> Value:
    """`mode` is NumPy's. A negative pad trims."""
    shape = [size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)]
    if math.prod(shape) > MAX_EXTENT or not all(0 <= size <= MAX_EXTENT for size in shape):
        raise ValueError(f"the padded shape {shape} is negative, or over {MAX_EXTENT} elements")
    padded = _padded(x, shape, pads, mode, fill)
    for axis, size in enumerate(shape):
        # Pads whose signs only the data tell leave a long expression, for each later layer to bear.
        if any(dims.stage(end) and dims.bounds(end)[0] < 0 for end in pads[axis]):
            padded = _cut(padded, axis, 0, renamed(size, 0, MAX_EXTENT))
    return padded


def _padded(x: Value, shape: Shape, pads: Sequence[tuple[int, int]], mode: str, fill: Any) -> Value:
    trims = [tuple(-_smaller(end, 0) for end in pair) for pair in pads]
    for axis, (before, after) in enumerate(trims):
        x = cut(x, axis, slice(before, -_smaller(after - x.shape[axis], 0)))
    if mode == "constant" and x.size == 0:
        return expand(constant(fill, x.dtype), shape)
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, trims, strict=True))
    if mode == "constant" and x.data is None and any(pair != (0, 0) for pair in pads):
        return apply(Pad(pads, fill), x)
    if mode == "constant":
        return filled(x, pads, fill)
    for axis, pair in enumerate(pads):
        x = x if pair == (0, 0) else _continued(x, axis, *pair, mode)
    return x


def _continued(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    size = x.shape[axis]
    if mode == "edge" and size:
        ends = cut(x, axis, slice(1)), cut(x, axis, slice(-1, None))
        shapes = ([*x.shape[:axis], n, *x.shape[axis + 1 :]] for n in (before, after))
        first, last = map(expand, ends, shapes)
    elif mode == "reflect" and before < size > after:
        first, last = _cut(x, axis, before, before, -1), _cut(x, axis, size - 2, after, -1)
    elif mode == "wrap" and before <= size >= after:
        first, last = _cut(x, axis, size - before, before), _cut(x, axis, 0, after)
    else:
        places = np.pad(np.arange(int(size)), (int(before), int(after)), mode)  # type: ignore[call-overload]
        return take(x, constant(places), axis)
    return concat([first, x, last], axis)


def filled(x: Value, pads: Sequence[tuple[int, int]], fill: Any) -> Value:
    """Pad by concatenation, so that `x` can be written in its place."""
    for axis, pair in reversed(list(enumerate(pads))):
        shapes = ((*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in pair)
        before, after = (expand(constant(fill, x.dtype), shape) for shape in shapes)
        x = x if pair == (0, 0) else concat([before, x, after], axis)
    return x


def take(x: Value, indices: Value, axis: int) -> Value:
    axis, places = axis_of(axis, x.ndim), elements_of(indices)
    before, items, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    if 0 in indices.shape or (items == 0 and guards.agree([indices.size], [0])):
        return expand(constant(0, x.dtype), guards.simplified(shape))
    if places is not None and places.size == 1 and dims.stage(first := places.item()):
        # Its sign may change from one iteration to the next, and a branch may keep it in range.
        place = first + is_negative(first) * items
        require(dims.minimum(place, items - 1 - place), f"an index is out of range for axis {axis}")
        return reshape(_cut(x, axis, place, 1), shape)
    if places is not None and (places.size == 1 or (places.size and places.dtype != object)):
        first, (low, high) = places.item(0), np.array([places.min(), places.max()]).tolist()
        if not -items <= low <= high < items:
            raise ValueError(f"an index is out of range for the {items} items of axis {axis}")
        if places.dtype != object and (arrays := known_of([x], shape)):
            check_folded(shape, [x])
            return literal(arrays[0].take(places, axis), x.dtype)
        if (low >= 0) == (high >= 0) and np.all(np.diff(places.ravel().astype(object)) == 1):
            return reshape(_cut(x, axis, first + items * (low < 0), places.size), shape)
    rows = reshape(x, (math.prod(before), items, math.prod(after)))
    return reshape(apply(Take(), rows, reshape(indices, [indices.size])), shape)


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
