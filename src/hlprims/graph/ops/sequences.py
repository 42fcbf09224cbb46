"""Sequences of tensors.

One whose length is known is a list of values, and costs nothing when the model runs. Any other is
packed into two values, so that branches and loops need know nothing of it.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Broadcast
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops.arithmetic import binary, cast
from hlprims.graph.ops.effects import bind, renamed
from hlprims.graph.ops.nodes import apply, builtin, elements_of, literal
from hlprims.graph.ops.rearranging import arange, concat, expand, reshape, split, stack, transpose
from hlprims.graph.ops.settings import size_in, sizes_in
from hlprims.problems import dims
from hlprims.problems.checks import MAX_EXTENT, axis_of

MAX_LISTED = 64
"""A split into more parts is packed, so that planning does not grow with them."""

Common = tuple[int | None, ...]
"""The sizes that all items have, and None where they may differ."""


@dataclass(frozen=True)
class Packed:
    shape: Common
    data: Value
    """The elements of the items, one item after another."""
    table: Value
    """A row for each item: where it ends, and then its shape."""

    @property
    def dtype(self) -> str:
        return self.data.dtype

    @property
    def length(self) -> int:
        return self.table.shape[0]


@dataclass(frozen=True)
class Listed:
    dtype: str
    """Without one, it is empty and takes any."""
    items: Sequence[Value]
    packed: Packed | None = None
    """The same, if it was packed outside the loop that reads it."""

    @property
    def length(self) -> int:
        return len(self.items)


Tensors: TypeAlias = Listed | Packed


def common(a: Common, b: Common) -> Common:
    if len(a) != len(b):
        raise UnsupportedError(
            f"a sequence has items of ranks {len(a)} and {len(b)}, so its length and the positions "
            "in it must be constants"
        )
    return tuple(m if m == n else None for m, n in zip(a, b, strict=True))


def listed(items: Sequence[Value]) -> Listed:
    if len(dtypes := {item.dtype for item in items}) != 1:
        raise TypeError(f"the items of a sequence must have one type, not {sorted(dtypes)}")
    return Listed(items[0].dtype, items)


def packed(sequence: Tensors, rank: int = 0) -> Packed:
    """`rank` is for one that has no items to tell it."""
    if isinstance(sequence, Packed):
        return sequence
    if sequence.packed:
        return sequence.packed
    if not sequence.items:
        table = constant(np.empty((0, 1 + rank), np.int64))
        return Packed((None,) * rank, constant([], sequence.dtype), table)
    shapes: list[Common] = [item.shape for item in sequence.items]
    shape = functools.reduce(common, shapes)
    ends = itertools.accumulate(item.size for item in sequence.items)
    table = literal([[end, *item.shape] for end, item in zip(ends, sequence.items, strict=True)])
    return Packed(shape, concat(list(map(_flat, sequence.items)), 0), table)


def item_at(sequence: Tensors, position: Value) -> Value:
    if isinstance(sequence, Listed) and (place := _place(sequence, position)) is not None:
        return sequence.items[place]
    whole = packed(sequence)
    _, start, shape = _located(whole, position)
    return reshape(_part(whole.data, start, math.prod(shape)), shape)


def inserted(sequence: Tensors, item: Value, position: Value | None = None) -> Tensors:
    if sequence.dtype not in ("", item.dtype):
        raise TypeError(f"a sequence of {sequence.dtype} cannot take {item.dtype}")
    if isinstance(sequence, Listed):
        items = sequence.items
        place = _place(sequence, position, may_follow=True) if position else len(items)
        if place is not None:
            return Listed(item.dtype, [*items[:place], item, *items[place:]])
    whole = packed(sequence, item.ndim)
    shape = item.shape if whole.length == 0 else common(whole.shape, item.shape)
    if position:
        place, start, _ = _located(whole, position, may_follow=True)
        return _spliced(whole, shape, place, start, 0, 0, [item])
    row = literal([[whole.data.size + item.size, *item.shape]])
    return Packed(shape, concat([whole.data, _flat(item)], 0), concat([whole.table, row], 0))


def erased(sequence: Tensors, position: Value) -> Tensors:
    if isinstance(sequence, Listed) and (place := _place(sequence, position)) is not None:
        return Listed(sequence.dtype, [*sequence.items[:place], *sequence.items[place + 1 :]])
    whole = packed(sequence)
    place, start, shape = _located(whole, position)
    return _spliced(whole, whole.shape, place, start, 1, math.prod(shape), [])


def joined(sequence: Tensors, axis: int, is_new_axis: bool) -> Value:
    if isinstance(sequence, Listed):
        if not sequence.items:
            raise ValueError("the sequence is empty")
        return (stack if is_new_axis else concat)(sequence.items, axis)
    rank, count = len(sequence.shape), sequence.length
    axis = axis_of(axis, rank + is_new_axis)
    options = literal([sequence.data.size, -1 if is_new_axis else axis])
    (sizes,) = builtin("joined_shape", [sequence.table, options], ([1 + rank], "int64"))
    total, *first = bind(sizes, range(1 + rank), 0, MAX_EXTENT)
    shape = [own if n is None else n for own, n in zip(first, sequence.shape, strict=True)]
    if is_new_axis or sequence.shape[axis] is not None:
        items = reshape(_part(sequence.data, 0, count * math.prod(shape)), [count, *shape])
        items = transpose(items, [*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
        return items if is_new_axis else reshape(items, _replaced(shape, axis, count * shape[axis]))
    shape = _replaced(shape, axis, total)
    matrix = math.prod(shape[:axis]), math.prod(shape[axis:])
    if matrix[0] == 1:
        return reshape(_part(sequence.data, 0, matrix[1]), shape)
    (y,) = builtin("join", [sequence.table, sequence.data], (matrix, sequence.dtype))
    return reshape(y, shape)


def cut_up(x: Value, axis: int, lengths: Value | None, keeps_axis: bool) -> Tensors:
    """`lengths` has that of each part, or is that of all but the last. Without it each is 1."""
    axis = axis_of(axis, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    kept: Common
    if lengths and lengths.ndim:
        if dims.are_fixed([lengths.size]) and lengths.size <= MAX_LISTED:
            return Listed(x.dtype, split(x, axis, sizes_in(lengths).ravel().tolist()))
        kept, lengths = (_repeated(lengths),), _flat(cast(lengths, "int64"))
    else:
        if (each := size_in(lengths) if lengths else 1) < 1:
            raise ValueError("the length of its parts must be positive")
        kept = (each if size % each == 0 else None,) if lengths or keeps_axis else ()
        count = -(-size // each)
        if dims.are_fixed([count]) and count <= MAX_LISTED:
            parts = split(x, axis, [dims.minimum(each, size - i * each) for i in range(count)])
            return Listed(x.dtype, [p if kept else reshape(p, (*before, *after)) for p in parts])
        lengths = binary("minimum", arange(count, size, -each), literal(each))
    count = lengths.size
    rows = reshape(x, (math.prod(before), size, math.prod(after)))
    outputs = ([x.size], x.dtype), ([count], "int64"), ([1], "bool")
    data, ends, _ = builtin("split", [rows, lengths], *outputs)
    shape = (*before, *kept, *after)
    columns = [lengths if n is None else expand(literal(n), [count]) for n in shape]
    return Packed(shape, data, stack([ends, *columns], 1))


def _repeated(x: Value) -> int | None:
    """Return the number that all the elements are known to be, if there is one."""
    source = x.node.inputs[0] if x.node and isinstance(x.op, Broadcast) else x
    numbers = np.unique([] if source.data is None else source.data)
    return int(numbers[0]) if len(numbers) == 1 and numbers[0] >= 0 else None


def _replaced(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def _flat(x: Value) -> Value:
    return reshape(x, [x.size])


def _part(x: Value, start: int, count: int) -> Value:
    """It asks nothing about these sizes, which a builtin has checked."""
    return apply(Slice(0, start, count), x)


def _place(sequence: Listed, position: Value, may_follow: bool = False) -> int | None:
    """Return the number of an item, if it is a constant."""
    known, count = elements_of(position), sequence.length
    if known is None or not dims.are_fixed(known.flat):
        if count or may_follow:
            return None
        raise ValueError("the sequence is empty")
    if not -count <= (place := int(known.item())) < count + may_follow:
        raise ValueError(f"position {place} is out of range for a sequence of {count}")
    return place + count * (place < 0)


def _located(
    whole: Packed, position: Value, may_follow: bool = False
) -> tuple[int, int, list[int]]:
    """Return an item's number, where it starts, and its shape."""
    options = literal([whole.data.size, int(may_follow)])
    inputs = [whole.table, reshape(cast(position, "int64"), []), options]
    (found,) = builtin("locate", inputs, ([2 + len(whole.shape)], "int64"))
    free = [2 + axis for axis, size in enumerate(whole.shape) if size is None]
    place, start = bind(found, [0, 1], 0, MAX_EXTENT, typical=0)
    sizes = iter(bind(found, free, 0, MAX_EXTENT) if free else ())
    return place, start, [next(sizes) if size is None else size for size in whole.shape]


def _spliced(
    whole: Packed, shape: Common, place: int, start: int, rows: int, size: int, new: Sequence[Value]
) -> Packed:
    """Replace so many rows and elements with at most one item."""

    def around(x: Value, first: int, gone: int) -> tuple[Value, Value]:
        left = renamed(x.shape[0] - first - gone, 0, MAX_EXTENT, is_guessed=True)
        return _part(x, 0, first), _part(x, first + gone, left)

    (head, tail), (upper, lower) = around(whole.data, start, size), around(whole.table, place, rows)
    shift = literal([sum(item.size for item in new) - size, *[0] * len(shape)])
    middle = [literal([[start + item.size, *item.shape]]) for item in new]
    table = concat([upper, *middle, binary("add", lower, shift)], 0)
    return Packed(shape, concat([head, *map(_flat, new), tail], 0), table)
