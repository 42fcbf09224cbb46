"""What takes a sort: the best few, the distinct items, and the boxes that no better one covers."""

import math

from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops.arithmetic import cast, widened
from hlprims.graph.ops.nodes import apply, builtin, literal
from hlprims.graph.ops.rearranging import reshape, swap, take, transpose
from hlprims.graph.ops.settings import size_in
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT, axis_of


def _entries(count: int) -> tuple[list[int], str]:
    """Scratch for keys with their indices."""
    return [count, 2], "int64"


def _first(count: Value, most: int, *lists: Value) -> list[Value]:
    """Return as many items of each list as a builtin has said that it wrote."""
    size = size_in(count, 0, min(dims.bounds(most)[1], MAX_EXTENT))
    return [apply(Slice(0, 0, size), each) for each in lists]


def top_k(x: Value, k: int, axis: int, is_largest: bool) -> list[Value]:
    """Return the values, best first, and their places. Of equals the first wins. NaN is largest."""
    turned = swap(widened(x), axis := axis_of(axis, x.ndim), -1)
    *others, length = turned.shape
    if dims.are_fixed([k, length]) and not 0 <= k <= length:
        raise ValueError(f"k is {k}, but the axis has {length} elements")
    # The builtin refuses a wrong k, but the room for its results is made before that.
    count = k if dims.are_fixed([k]) and k >= 0 else dims.minimum(dims.maximum(k, 0), length)
    rows, shape = reshape(turned, [math.prod(others), length]), [*others, count]
    outputs = (shape, rows.dtype), (shape, "int64"), _entries(3 * count + 1)
    values, places, _ = builtin("top_k", [rows, literal([k, int(is_largest)])], *outputs)
    return [cast(swap(values, axis, -1), x.dtype), swap(places, axis, -1)]


def unique(x: Value, axis: int, is_sorted: bool) -> list[Value]:
    """Return the distinct items along an axis, where each is first, which each is, and how many."""
    axis = axis_of(axis, x.ndim)
    turned = transpose(widened(x), [axis, *(other for other in range(x.ndim) if other != axis)])
    items, *others = turned.shape
    inputs = reshape(turned, [items, math.prod(others)]), literal(int(is_sorted))
    outputs = *[([items], "int64")] * 3, _entries(2 * items), ([], "int64")
    firsts, inverse, counts, _, total = builtin("unique", inputs, *outputs)
    firsts, counts = _first(total, items, firsts, counts)
    return [take(x, firsts, axis), firsts, inverse, counts]


def suppress(
    boxes: Value, scores: Value, most: Value, overlap: Value, threshold: Value | None, centred: bool
) -> Value:
    """Return the image, the class and the number of each box that survives, as rows.

    `most` limits those of one class in one image. A box is two corners, or its centre and its size.
    """
    if scores.ndim != 3 or not guards.agree(boxes.shape, (*scores.shape[::2], 4)):
        raise ValueError(
            "it needs boxes (images, boxes, 4) and scores (images, classes, boxes), "
            f"not {boxes.shape} and {scores.shape}"
        )
    images, classes, count = scores.shape
    each = count if most.data is None else dims.minimum(count, max(most.data.item(), 0))
    inputs = [
        *(cast(value, "float32") for value in (boxes, scores)),
        reshape(cast(most, "int64"), []),
        reshape(cast(overlap, "float32"), []),
        reshape(cast(threshold, "float32"), [1]) if threshold else constant([], "float32"),
        literal(int(centred)),
    ]
    room, scratch = images * classes * each, [_entries(3 * count), ([each + 8, 5], "float32")]
    selected, *_, total = builtin("suppress", inputs, ([room, 3], "int32"), *scratch, ([], "int64"))
    return cast(_first(total, room, selected)[0], "int64")
