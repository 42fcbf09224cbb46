"""Operators that rearrange, and those that make constants."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary
from hlprims.graph.ops.effects import is_negative, renamed, require
from hlprims.onnx.operators.containers import Thing
from hlprims.onnx.operators.table import Fixed, Known, ints, operator
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT, axes_of, axis_of, one_of


@operator("Constant")
def _constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: Known = None,
    value_floats: Known = None,
    value_int: Known = None,
    value_ints: Known = None,
) -> Value:
    floats, whole = (value_float, value_floats), (value_int, value_ints)
    for given, dtype in [*((v, np.float32) for v in floats), *((v, np.int64) for v in whole)]:
        if given is not None:
            return constant(given, dtype)
    if not isinstance(value := value or sparse_value, Value):
        raise ValueError("it has no value")
    return value


@operator("ConstantOfShape")
def _constant_of_shape(shape: Known, *, value: Value | None = None) -> Value:
    return ops.expand(ops.reshape(value or constant(0, np.float32), ()), ints(shape))


@operator("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    dtype = start.dtype
    if "int" in dtype:
        first, last, step = map(ops.size_in, (start, limit, delta))
        if not step:
            raise ValueError("its delta is 0")
        sign = 1 - 2 * is_negative(step)
        count = -((first - last) * sign // dims.maximum(dims.maximum(step, -step), 1))
        return ops.cast(ops.arange(dims.maximum(count, 0), first, step), dtype)
    if delta.number == 0:
        raise ValueError("its delta is 0")
    start, limit, delta = (ops.cast(ops.reshape(v, ()), "float64") for v in (start, limit, delta))
    steps = ops.pointwise("ceil", ops.binary("div", ops.binary("sub", limit, start), delta))
    if steps.number is not None:
        count = math.ceil(steps.number)
    else:
        count = ops.size_in(ops.cast(steps, "int64"))
    places = ops.cast(ops.arange(dims.maximum(count, 0)), "float64")
    return ops.cast(ops.binary("add", ops.binary("mul", places, delta), start), dtype)


@operator("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.literal(x.shape[start:end])


@operator("Size")
def _size(x: Value) -> Value:
    return ops.literal(x.size)


@operator("Identity")
def _identity(x: Thing) -> Thing:
    return x


@operator("Reshape")
def _reshape(x: Value, shape: Known, *, allowzero: int = 0) -> Value:
    sizes = ints(shape)
    is_open = any(dims.stage(n) and dims.bounds(n)[0] < 0 for n in sizes)
    if is_open and math.prod(sizes) != x.size:
        return ops.reshape(x, _resolved(sizes, () if allowzero else x.shape, x.size))
    # A size that is the input's own needs no question: it is right even if it is 0.
    kept = [bool(allowzero or (n,) == x.shape[a : a + 1] or n) for a, n in enumerate(sizes)]
    if not all(kept[x.ndim :]):
        raise ValueError(f"a 0 in {tuple(sizes)} copies an axis that shape {x.shape} lacks")
    return ops.reshape(x, [sizes[a] if is_kept else x.shape[a] for a, is_kept in enumerate(kept)])


def _resolved(sizes: Sequence[int], copied: Sequence[int], count: int) -> list[int]:
    """Where the data give a 0 or a -1, arithmetic puts the size that it stands for."""
    missing = [is_negative(n) - is_negative(dims.minimum(n, 0) + 1) for n in sizes]
    given = []
    for n, own, is_missing in zip(sizes, [*copied, *[0] * len(sizes)], missing, strict=False):
        is_zero = is_negative(dims.minimum(n, 1) - 1) - is_negative(n)
        given.append(renamed(n + is_zero * own + 2 * is_missing))
    rest = count // dims.maximum(math.prod(given), 1)
    pairs = zip(given, missing, strict=True)
    return [
        n if is_missing == 0 else renamed(n + is_missing * (rest - 1)) for n, is_missing in pairs
    ]


@operator("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(x: Value, axes: Fixed = None) -> Value:
    gone = (
        axes_of(ints(axes), x.ndim)
        if ints(axes)
        else [a for a, n in enumerate(x.shape) if guards.equal(n, 1)]
    )
    return ops.reshape(x, [n for a, n in enumerate(x.shape) if a not in gone])


@operator("Unsqueeze")
def _unsqueeze(x: Value, axes: Fixed) -> Value:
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
    if num_outputs not in (0, len(outputs)):
        raise ValueError(f"it has {len(outputs)} outputs, but num_outputs is {num_outputs}")
    size = x.shape[axis_of(axis, x.ndim)]
    ends = (min(-(-size // len(outputs)) * part, size) for part in range(len(outputs) + 1))
    return ops.split(x, axis, ints(split) or [b - a for a, b in itertools.pairwise(ends)])


@operator("Slice")
def _slice(x: Value, starts: Known, ends: Known, axes: Fixed = None, steps: Fixed = None) -> Value:
    count = len(ints(starts))
    for axis, start, end, step in zip(
        ints(axes) or range(count),
        ints(starts),
        ints(ends),
        ints(steps) or [1] * count,
        strict=True,
    ):
        # A start before the first element is the first, even when going backwards.
        larger = dims.maximum if dims.stage(start) else max
        first = larger(start, -x.shape[axis_of(axis, x.ndim)]) if step < 0 else start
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
    x: Value,
    pads: Known,
    value: Value | float | None = None,
    axes: Fixed = None,
    *,
    mode: str = "constant",
) -> Value:
    padded, pairs = ints(axes) or range(x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(
        padded, ints(pads)[: len(padded)], ints(pads)[len(padded) :], strict=True
    ):
        pairs[axis_of(axis, x.ndim)] = before, after
    mode = one_of("mode", mode, ("constant", "reflect", "edge", "wrap"))
    for axis, pair in enumerate(pairs):
        if mode != "constant" and any(map(dims.stage, pair)):
            x, pairs[axis] = _looked_up(x, axis, *pair, mode), (0, 0)
    fill = value.data if isinstance(value, Value) else np.asarray(value or 0)
    if fill is not None or mode != "constant":
        return ops.pad(x, pairs, mode, fill.item() if fill is not None and fill.size else 0)
    assert isinstance(value, Value)
    is_inside = ops.pad(ops.expand(constant(True), x.shape), pairs)
    return ops.where(is_inside, ops.pad(x, pairs), ops.reshape(value, ()))


def _looked_up(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Pad by a lookup, whose one plan serves pads of any sign and length that the data give."""
    trimmed, count = dims.maximum(-before, 0), x.shape[axis] + before + after
    kept = x.shape[axis] - trimmed + dims.minimum(after, 0)
    require(count, f"its pads leave axis {axis} a negative size")
    require(dims.maximum(kept - 1, -count), f"axis {axis} has no element left to repeat")
    places = ops.arange(renamed(count, 0, MAX_EXTENT), -dims.maximum(before, 0))
    if mode == "edge":
        places = binary("minimum", binary("maximum", places, 0), ops.literal(kept - 1))
    elif mode == "wrap":
        places = binary("mod", places, ops.literal(kept))
    else:
        places = binary("mod", places, period := ops.literal(dims.maximum(2 * kept - 2, 1)))
        places = binary("minimum", places, binary("sub", period, places))
    return ops.take(x, binary("add", places, ops.literal(trimmed)), axis)


@operator("CenterCropPad")
def _center_crop_pad(x: Value, shape: Known, *, axes: Sequence[int] = ()) -> Value:
    """Whether it crops or pads is arithmetic, so that one plan serves both."""
    pads = [(0, 0)] * x.ndim
    for axis, size in zip(axes or range(x.ndim), ints(shape), strict=True):
        own = x.shape[axis := axis_of(axis, x.ndim)]
        kept = dims.minimum(own, size)
        x = ops.split(x, axis, [(own - kept) // 2, kept, own - kept - (own - kept) // 2])[1]
        pads[axis] = (size - kept) // 2, size - kept - (size - kept) // 2
    return ops.filled(x, pads, 0)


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
