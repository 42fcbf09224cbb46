"""Operations on each element, and reductions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlprims import post
from hlprims.graph.ir import Link, Node, UnsupportedError, Value, constant
from hlprims.graph.ops.nodes import Shape, check_folded, computed, data_of, kernel
from hlprims.graph.ops.rearranging import concat, expand, reshape, split, take
from hlprims.ops import scalar_reference
from hlprims.problems import scalar as pointwise_problems
from hlprims.problems.checks import axes_of, axis_of
from hlprims.problems.scalar import BINARY
from hlprims.problems.types import FLOATS

_STEPS = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def unary(name: str, x: Value, *numbers: float) -> Value:
    """Apply the post-op of this name."""
    op = getattr(post, name)(*numbers).op
    if x.data is not None and (x.dtype in FLOATS or x.dtype == "float64"):
        return constant(scalar_reference.evaluate(op, x.data.astype(np.float64)), x.dtype)
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"it works on float32 and bfloat16, not {x.dtype}")
    return computed(x.shape, x.dtype, Node("elementwise", [x], chain=[Link(name, numbers)]))


def binary(name: str, a: Value | float, b: Value | float) -> Value:
    """Apply a function of two arrays of one type. Either may be a number."""
    dtype = (a if isinstance(a, Value) else b).dtype  # type: ignore[union-attr]
    wide = "float32" if dtype == "bfloat16" else dtype
    x, y = (v if isinstance(v, Value) else constant(v, wide) for v in (a, b))
    if dtype not in FLOATS or name not in (*BINARY, "pow") or data_of([x, y]):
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
    return computed(shape, dtype, Node("elementwise", [cast(x, dtype)], chain=[link]))


def pointwise(function: str, *arguments: Value, to: str = "") -> Value:
    if arrays := data_of(arguments):
        check_folded(np.broadcast_shapes(*(a.shape for a in arrays)), arguments)
        op = pointwise_problems.Op(function, dtype=to or arguments[-1].dtype)
        return constant(scalar_reference.evaluate(op, *arrays), op.result_type)
    for dtype in {to or "bool", *(a.dtype for a in arguments)} - set(
        pointwise_problems.INNER_DTYPES
    ):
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


def prelu(x: Value, slopes: Value) -> Value:
    """The slopes broadcast as in NumPy."""
    if slopes.number is not None and x.dtype in FLOATS:
        return unary("relu", x, slopes.number)
    aligned = (1,) * (x.ndim - slopes.ndim) + slopes.shape
    if x.ndim > 1 and aligned[1] == slopes.size and x.dtype in FLOATS:
        link = Link("prelu", (), reshape(slopes, [-1]))
        return computed(x.shape, x.dtype, Node("elementwise", [x], chain=[link]))
    return pointwise("where", binary("less", x, 0), binary("mul", x, slopes), x)


def flat_indices(indices: Sequence[Value], sizes: Shape) -> Value:
    """Join indices for several axes. Looking each up checks its range, and settles its sign."""
    if len(indices) == 1:
        return indices[0]
    tables = (constant(np.arange(size) * math.prod(sizes[a + 1 :])) for a, size in enumerate(sizes))
    terms = (take(table, each, 0) for table, each in zip(tables, indices, strict=True))
    return functools.reduce(functools.partial(binary, "add"), terms)


def quantize(x: Value, scale: float, zero_point: int, dtype: str) -> Value:
    return computed(x.shape, dtype, Node("quantize", [x], {"scale": (scale, zero_point)}))


def dequantize(x: Value, scale: float, zero_point: int) -> Value:
    return computed(x.shape, "float32", Node("dequantize", [x], {"scale": (scale, zero_point)}))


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


def arg_extreme(x: Value, kind: str, axis: int, keepdims: bool, is_last: bool = False) -> Value:
    """Return the place of the first or the last "max" or "min". NaN wins."""
    axis = axis_of(axis, x.ndim)
    if x.shape[axis] > 2**24:
        raise UnsupportedError(f"float32 may not hold the places of {x.shape[axis]} values")
    x = cast(x, "float32") if np.dtype(x.dtype).itemsize <= 2 else x
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis))
    is_best = binary("equal", x, reduce(x, kind, [axis], True))
    is_best = binary("or", is_best, logical_not(binary("equal", x, x)))
    never = constant(-1 if is_last else x.shape[axis], np.float32)
    found = pointwise("where", is_best, constant(places, np.float32), never)
    return cast(reduce(found, "max" if is_last else "min", [axis], keepdims), "int64")
