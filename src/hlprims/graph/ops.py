"""The operations that front ends build a graph from. Those on constants are done at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims import post
from hlprims.engine.arrays import Quantized
from hlprims.graph.calls import result_of
from hlprims.graph.ir import Link, Node, UnsupportedError, Value, constant
from hlprims.ops import post_reference
from hlprims.ops.pointwise.reference import evaluate
from hlprims.problems import pointwise as pointwise_problems
from hlprims.problems.checks import MAX_EXTENT, axes_of, axis_of
from hlprims.problems.post import BINARY
from hlprims.problems.types import BYTES, FLOATS

MAX_FOLDED_ELEMENTS = 1 << 28
"""In one constant that is worked out from smaller ones."""

Shape = Sequence[int]
_STEPS = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def check_folded(shape: Shape, sources: Sequence[Value] = ()) -> None:
    if math.prod(shape) > max(MAX_FOLDED_ELEMENTS, *(value.size for value in sources), 0):
        raise ValueError(
            f"it makes a constant of shape {tuple(shape)}; "
            f"the limit is {MAX_FOLDED_ELEMENTS} elements"
        )


def kernel(op: str, *inputs: Value | None, **options: Any) -> Value:
    """Call one of `calls.FUNCTIONS`. Inputs that are None must come last."""
    result = result_of(op, list(filter(None, inputs)), options)
    return _made(result.shape, result.dtype, result.node)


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
    return source if source.shape == full else _view(x, full, Node("reshape", [source]))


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
    return _view(x, [x.shape[axis] for axis in order], Node("transpose", [x], {"axes": order}))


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
    return _view(x, shape, Node("slice", [x], {"index": index}))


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
    return _made(full, x.dtype, Node("copy", [x], {"shape": full}))


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if part.size] or parts
    axis, first = axis_of(axis, parts[0].ndim), parts[0]
    others = {(p.shape[:axis], p.shape[axis + 1 :], p.ndim, p.dtype) for p in parts}
    if len(others) > 1:
        raise ValueError(f"{[(p.shape, p.dtype) for p in parts]} do not fit along axis {axis}")
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    if arrays := _constants(parts):
        check_folded(shape, parts)
        return constant(np.concatenate(arrays, axis))
    return (
        first
        if len(parts) == 1
        else _view(first, shape, Node("concat", list(parts), {"axis": axis}))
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
        return _view(x, shape, Node("pad", [x], {"pads": pads, "fill": fill}))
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


def flat_indices(indices: Sequence[Value], sizes: Shape) -> Value:
    """Join indices for several axes. Looking each up checks its range, and settles its sign."""
    if len(indices) == 1:
        return indices[0]
    tables = (constant(np.arange(size) * math.prod(sizes[a + 1 :])) for a, size in enumerate(sizes))
    terms = (take(table, each, 0) for table, each in zip(tables, indices, strict=True))
    return functools.reduce(functools.partial(binary, "add"), terms)


def unary(name: str, x: Value, *numbers: float) -> Value:
    """Apply the post-op of this name."""
    op = getattr(post, name)(*numbers).op
    if x.data is not None and (x.dtype in FLOATS or x.dtype == "float64"):
        return constant(post_reference.evaluate(op, x.data.astype(np.float64)), x.dtype)
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"it works on float32 and bfloat16, not {x.dtype}")
    return _made(x.shape, x.dtype, Node("elementwise", [x], chain=[Link(name, numbers)]))


def binary(name: str, a: Value | float, b: Value | float) -> Value:
    """Apply a function of two arrays of one type. Either may be a number."""
    dtype = (a if isinstance(a, Value) else b).dtype  # type: ignore[union-attr]
    wide = "float32" if dtype == "bfloat16" else dtype
    x, y = (v if isinstance(v, Value) else constant(v, wide) for v in (a, b))
    if dtype not in FLOATS or name not in (*BINARY, "pow") or _constants([x, y]):
        return pointwise(name, *(v if v in (a, b) else cast(v, dtype) for v in (x, y)))
    if x.dtype != y.dtype and isinstance(a, Value) and isinstance(b, Value):
        raise TypeError(f"{name} takes arrays of one type, not {x.dtype} and {y.dtype}")
    shape = np.broadcast_shapes(x.shape, y.shape)
    if name == "pow":
        is_simple = y.number is not None and math.isfinite(y.number) and x.shape == shape
        return (
            unary("pow", x, y.number)
            if is_simple and y.number
            else pointwise(name, cast(x, dtype), cast(y, dtype))
        )
    if name not in ("sub", "div") and (
        x.data is not None or (x.shape != shape == y.shape and y.data is None)
    ):
        x, y = y, x
    if name == "sub" and x.data is not None:
        return binary("add", binary("mul", y, -1), a)
    link = (
        Link(name, (y.number,)) if y.number is not None and x.shape == shape else Link(name, (), y)
    )
    return _made(shape, dtype, Node("elementwise", [cast(x, dtype)], chain=[link]))


def pointwise(function: str, *arguments: Value, to: str = "") -> Value:
    if arrays := _constants(arguments):
        check_folded(np.broadcast_shapes(*(a.shape for a in arrays)), arguments)
        is_test = function in pointwise_problems.COMPARISONS
        return constant(
            evaluate(function, arrays, to or ("bool" if is_test else arguments[-1].dtype))
        )
    for dtype in {to or "bool", *(a.dtype for a in arguments)} - set(pointwise_problems.DTYPES):
        raise UnsupportedError(f"there are no kernels for {dtype}")
    return kernel("pointwise", *arguments, function=function, to=to)


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else pointwise("cast", x, to=dtype)


def logical_not(x: Value) -> Value:
    return binary("equal", x, 0)


def where(condition: Value, a: Value, b: Value) -> Value:
    if condition.data is not None and (condition.data.all() or not condition.data.any()):
        shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
        return expand(a if condition.data.any() else b, shape)
    return pointwise("where", condition, a, b)


def matmul(a: Value, b: Value) -> Value:
    """Bytes give int32."""
    if a.dtype not in (*FLOATS, *BYTES):
        raise UnsupportedError(f"it multiplies floats and bytes, not {a.dtype}")
    product = kernel("gemm", a, b)
    if a.dtype == "float32" and (arrays := _constants([a, b])):
        check_folded(product.shape, [a, b])
        return constant(np.matmul(*arrays))
    return product


def reduce(x: Value, kind: str, axes: Sequence[int] | None, keepdims: bool) -> Value:
    """`kind` may also be "prod". With no axes it does nothing, and with None it takes them all."""
    over = axes_of(None if axes is None else list(axes), x.ndim)
    kept = [1 if a in over else n for a, n in enumerate(x.shape) if keepdims or a not in over]
    if all(x.shape[axis] == 1 for axis in over):
        return reshape(x, kept)
    if not x.size:
        return expand(constant(_of_nothing(kind, x.dtype), x.dtype), kept)
    if x.data is not None:
        wide = x.data.astype(np.float64) if x.dtype in FLOATS else x.data
        return constant(getattr(np, kind)(wide, over, keepdims=keepdims), x.dtype)
    if x.dtype in FLOATS and kind != "prod":
        return kernel("reduce", x, kind=kind, axis=over, keepdims=keepdims)
    if kind in ("max", "min") and np.dtype(x.dtype).itemsize <= 2:
        return cast(reduce(cast(x, "float32"), kind, over, keepdims), x.dtype)
    # The rest are rare, and small. Each step halves an axis.
    step, count = _STEPS[kind], x.size // math.prod(kept)
    for axis in over:
        while (size := x.shape[axis]) > 1:
            first, odd, second = split(x, axis, [size // 2, size % 2, size // 2])
            x = concat([binary(step, first, second), odd], axis)
    return reshape(binary("div", x, count) if kind == "mean" else x, kept)


def _of_nothing(kind: str, dtype: str) -> Any:
    if kind not in ("max", "min"):
        return {"sum": 0, "prod": 1, "mean": math.nan}[kind]
    if "int" in dtype:
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    return kind == "min" if dtype == "bool" else -math.inf if kind == "max" else math.inf


def layer_norm(
    x: Value, weight: Value | None, bias: Value | None, axis: int, eps: float, rms: bool = False
) -> Value:
    """The weight and the bias may broadcast in any way. Constants fold into the kernel's own."""
    y = kernel("layer_norm", x, axis=axis, eps=eps, rms=rms)
    y = binary("mul", y, weight) if weight else y
    return binary("add", y, bias) if bias else y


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


def arg_extreme(x: Value, kind: str, axis: int, keepdims: bool, is_last: bool = False) -> Value:
    """Return the place of the first or the last "max" or "min". NaN wins."""
    axis, is_exact = axis_of(axis, x.ndim), x.dtype in FLOATS or np.dtype(x.dtype).itemsize <= 2
    if not is_exact or x.shape[axis] > 2**24:
        raise UnsupportedError(f"float32 may not hold its {x.dtype} values or their places")
    x, places = cast(x, "float32"), np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    is_best = binary("equal", x, reduce(x, kind, [axis], True))
    is_best = binary("or", is_best, logical_not(binary("equal", x, x)))
    never = constant(-1 if is_last else x.shape[axis], np.float32)
    found = pointwise("where", is_best, constant(places, np.float32), never)
    return cast(reduce(found, "max" if is_last else "min", [axis], keepdims), "int64")


def batch_norm(
    x: Value, weight: Value, bias: Value, mean: Value, variance: Value, eps: float
) -> Value:
    """It is a factor and a term for each channel, which fold into a layer before them."""
    wide = "float64" if _constants([weight, bias, mean, variance]) else x.dtype
    weight, bias, mean, variance = (
        reshape(cast(v, wide), [-1, *[1] * (x.ndim - 2)]) for v in (weight, bias, mean, variance)
    )
    factor = binary("div", weight, unary("sqrt", binary("add", variance, eps)))
    term = binary("sub", bias, binary("mul", mean, factor))
    if wide == x.dtype:
        return binary("add", binary("mul", x, factor), term)
    for name, operand in (("mul", factor), ("add", term)):
        link = Link(name, (), cast(operand, "float32"))
        x = _made(
            np.broadcast_shapes(x.shape, operand.shape),
            x.dtype,
            Node("elementwise", [x], chain=[link]),
        )
    return x


def prelu(x: Value, slopes: Value) -> Value:
    """The slopes broadcast as in NumPy."""
    if slopes.number is not None:
        return unary("relu", x, slopes.number)
    aligned = (1,) * (x.ndim - slopes.ndim) + slopes.shape
    if x.ndim > 1 and aligned[1] == slopes.size and x.dtype in FLOATS:
        link = Link("prelu", (), reshape(slopes, [-1]))
        return _made(x.shape, x.dtype, Node("elementwise", [x], chain=[link]))
    return pointwise("where", binary("less", x, 0), binary("mul", x, slopes), x)


def convolve(x: Value, w: Value, bias: Value | None, **options: Any) -> Value:
    """A pointwise layer on maps of one pixel, as in a gate, is a matrix product."""
    result = kernel("conv", x, w, bias, **options)
    if (
        any(v.size != v.shape[0] * v.shape[1] for v in (x, w, result))
        or options["groups"] > 1
        or w.bytes
    ):
        return result
    if np.any(options["padding"]) and not isinstance(options["padding"], str):
        return result
    product = matmul(reshape(x, x.shape[:2]), swap(reshape(w, w.shape[:2])))
    return reshape(binary("add", product, bias) if bias else product, result.shape)


def quantize(x: Value, scale: float, zero_point: int, dtype: str) -> Value:
    return _made(x.shape, dtype, Node("quantize", [x], {"scale": (scale, zero_point)}))


def dequantize(x: Value, scale: float, zero_point: int) -> Value:
    return _made(x.shape, "float32", Node("dequantize", [x], {"scale": (scale, zero_point)}))


def _constants(values: Sequence[Value]) -> list[NDArray[Any]]:
    """Return their data if all have it."""
    arrays = [value.data for value in values if value.data is not None]
    return arrays if len(arrays) == len(values) else []


def _made(shape: Shape, dtype: str, node: Node | None) -> Value:
    """A result with no elements needs no node."""
    return Value(tuple(shape), dtype, node) if all(shape) else constant(np.empty(shape, dtype))


def _view(x: Value, shape: Shape, node: Node) -> Value:
    made = _made(shape, x.dtype, node)
    made.scale = x.scale
    return made
