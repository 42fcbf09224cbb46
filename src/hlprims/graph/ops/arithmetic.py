"""Operations on each element, and reductions."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlprims import post
from hlprims.graph.ir import Link, UnsupportedError, Value, constant
from hlprims.graph.kinds.kernels import Elementwise, Reduce
from hlprims.graph.kinds.memory import Dequantize, Quantize
from hlprims.graph.ops import sizes as of_sizes
from hlprims.graph.ops.nodes import Shape, apply, builtin, check_folded, data_of, known_of, literal
from hlprims.graph.ops.rearranging import arange, cut, expand, pad, reshape, take
from hlprims.ops import scalar_reference
from hlprims.problems import dims, guards, scalar
from hlprims.problems.checks import axes_of, axis_of
from hlprims.problems.types import FLOATS

_STEPS = {"sum": "add", "mean": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_RUNNING: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "log_add_exp": np.logaddexp,
}
"""In the order of `runtime/c/builtins/accumulate.c`."""


def unary(name: str, x: Value, *numbers: float) -> Value:
    """Apply the post-op of this name."""
    op = getattr(post, name)(*numbers).op
    if x.data is not None and (x.dtype in FLOATS or x.dtype == "float64"):
        return constant(scalar_reference.evaluate(op, x.data.astype(np.float64)), x.dtype)
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"it works on float32 and bfloat16, not {x.dtype}")
    return apply(Elementwise(), x, chain=[Link(name, numbers)])


def binary(name: str, a: Value | float, b: Value | float) -> Value:
    """Apply a function of two arrays of one type. Either may be a number."""
    dtype = (a if isinstance(a, Value) else b).dtype  # type: ignore[union-attr]
    wide = "float32" if dtype == "bfloat16" else dtype
    x, y = (v if isinstance(v, Value) else _number(v, wide) for v in (a, b))
    if dtype not in FLOATS or name not in (*scalar.BINARY, "pow") or data_of([x, y]):
        return pointwise(name, *(v if v is a or v is b else cast(v, dtype) for v in (x, y)))
    if x.dtype != y.dtype and isinstance(a, Value) and isinstance(b, Value):
        raise TypeError(f"{name} takes arrays of one type, not {x.dtype} and {y.dtype}")
    shape = guards.broadcast(x.shape, y.shape)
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
    return apply(Elementwise(), cast(x, dtype), chain=[link])


def _number(number: float, dtype: str) -> Value:
    return literal(number, dtype) if isinstance(number, dims.Dim) else constant(number, dtype)


def pointwise(function: str, *arguments: Value, to: str = "") -> Value:
    op = scalar.Op(function, dtype=to or arguments[-1].dtype)
    if arrays := data_of(arguments):
        check_folded(np.broadcast_shapes(*(a.shape for a in arrays)), arguments)
        return constant(scalar_reference.evaluate(op, *arrays), op.result_type)
    if folded := of_sizes.folded(function, arguments, op.result_type):
        return folded
    if len({each.dtype for each in arguments[-2:]}) > 1:
        raise TypeError(f"{function} takes arrays of one type, not {[a.dtype for a in arguments]}")
    if scalar.computed_type(op.dtype) not in scalar.FUNCTIONS[function].dtypes and not to:
        raise UnsupportedError(f"there is no kernel for {function} of {op.dtype}")
    for dtype in {to or "bool", *(a.dtype for a in arguments)} - set(scalar.STORED_DTYPES):
        raise UnsupportedError(f"there are no kernels for {dtype}")
    x, *operands = arguments
    dtype = to or scalar.computed_type(op.dtype)
    if function != "where":
        link = Link(function, (), operands[0] if operands else None, dtype=dtype)
        return apply(Elementwise(), x, chain=[link])
    chain = [
        Link("load", (), operands[0], (), dtype),
        Link("where", (), operands[1], (0, 1), dtype),
    ]
    return apply(
        Elementwise(), x, chain=chain + [Link("cast", dtype=op.dtype)] * (op.dtype != dtype)
    )


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else pointwise("cast", x, to=dtype)


def logical_not(x: Value) -> Value:
    return binary("equal", x, 0)


def where(condition: Value, a: Value, b: Value) -> Value:
    if condition.data is not None and (condition.data.all() or not condition.data.any()):
        shape = guards.broadcast(condition.shape, a.shape, b.shape)
        return expand(a if condition.data.any() else b, shape)
    return pointwise("where", condition, a, b)


def prelu(x: Value, slopes: Value) -> Value:
    """The slopes broadcast as in NumPy."""
    if slopes.number is not None and x.dtype in FLOATS:
        return unary("relu", x, slopes.number)
    aligned = (1,) * (x.ndim - slopes.ndim) + slopes.shape
    if x.ndim > 1 and aligned[1] == slopes.size and x.dtype in FLOATS:
        link = Link("prelu", (), reshape(slopes, [-1]))
        return apply(Elementwise(), x, chain=[link])
    return pointwise("where", binary("less", x, 0), binary("mul", x, slopes), x)


def flat_indices(indices: Sequence[Value], sizes: Shape) -> Value:
    """Join indices for several axes. Looking each up checks its range, and settles its sign."""
    if len(indices) == 1:
        return indices[0]
    tables = (arange(size, 0, math.prod(sizes[a + 1 :])) for a, size in enumerate(sizes))
    terms = (take(table, each, 0) for table, each in zip(tables, indices, strict=True))
    return functools.reduce(functools.partial(binary, "add"), terms)


def checked_indices(indices: Value, count: int) -> Value:
    """Return them as int64, and fail the call unless each is from 0 and below `count`."""
    indices = cast(indices, "int64")
    return take(arange(count), where(binary("less", indices, 0), literal(count), indices), 0)


def quantize(x: Value, scale: float, zero_point: int, dtype: str) -> Value:
    return apply(Quantize(scale, zero_point, dtype), x)


def dequantize(x: Value, scale: float, zero_point: int) -> Value:
    return apply(Dequantize(scale, zero_point), x)


def reduce(x: Value, kind: str, axes: Sequence[int] | None, keepdims: bool) -> Value:
    """`kind` may also be "prod". With no axes it does nothing, and with None it takes them all."""
    over = axes_of(None if axes is None else list(axes), x.ndim)
    kept = [1 if a in over else n for a, n in enumerate(x.shape) if keepdims or a not in over]
    if all(x.shape[axis] == 1 for axis in over):
        return reshape(x, kept)
    if unsure := [a for a in over if dims.stage(n := x.shape[a]) and not guards.is_given(n - 1)]:
        # Data may leave such an axis empty, so it gets an element that changes nothing.
        inner, count = kind.replace("mean", "sum"), math.prod(x.shape[axis] for axis in over)
        x = pad(x, [(0, int(a in unsure)) for a in range(x.ndim)], fill=_of_nothing(inner, x.dtype))
        y = reduce(x, inner, over, keepdims)
        return binary("div", y, count) if kind == "mean" else y
    if x.size == 0 or not all(x.shape[axis] for axis in over):
        return expand(constant(_of_nothing(kind, x.dtype), x.dtype), kept)
    if x.data is not None:
        wide = x.data.astype(np.float64) if x.dtype in FLOATS else x.data
        return constant(getattr(np, kind)(wide, over, keepdims=keepdims), x.dtype)
    if x.dtype in FLOATS and kind != "prod":
        return apply(Reduce(kind, over, keepdims), x)
    if kind in ("sum", "prod") and (arrays := known_of([x])):
        return literal(getattr(np, kind)(arrays[0], over, keepdims=keepdims), x.dtype)
    if kind in ("max", "min") and np.dtype(x.dtype).itemsize <= 2:
        return cast(reduce(cast(x, "float32"), kind, over, keepdims), x.dtype)
    y, count = widened(x), math.prod(x.shape[axis] for axis in over)
    for axis in over:
        y = cut(accumulate(y, _STEPS[kind], axis), axis, slice(-1, None))
    return reshape(cast(binary("div", y, count) if kind == "mean" else y, x.dtype), kept)


def accumulate(x: Value, step: str, axis: int, is_reversed: bool = False) -> Value:
    """Return the running sums along an axis, or what another of `_RUNNING` makes of them."""
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    columns, way = reshape(widened(x), shape), -1 if is_reversed else 1
    arrays = known_of([columns], shape) if step in ("add", "mul") else data_of([columns])
    if arrays:
        terms = arrays[0][:, ::way]
        with np.errstate(all="ignore"):
            totals = _RUNNING[step].accumulate(terms, 1, float if "float" in x.dtype else None)
            y = literal(totals[:, ::way], columns.dtype)
    else:
        options = literal([[*_RUNNING].index(step), int(is_reversed)])
        (y,) = builtin("accumulate", [columns, options], (shape, columns.dtype))
    return cast(reshape(y, x.shape), x.dtype)


def widened(x: Value) -> Value:
    """Return the same numbers in one of the four types that builtins compute with."""
    if x.dtype in ("float64", "uint64"):
        return x
    return cast(x, "float32" if "float" in x.dtype else "int64")


def doublings(size: int) -> int:
    """Return how often 1 must be doubled to reach a size. One answer serves many of a symbol's."""
    if dims.are_fixed([size]):
        return max(size - 1, 0).bit_length()
    return next(count for count in itertools.count(9, 3) if size <= 1 << count)


def _of_nothing(kind: str, dtype: str) -> Any:
    if kind not in ("max", "min"):
        return {"sum": 0, "prod": 1, "mean": math.nan}[kind]
    if "int" in dtype:
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    return kind == "min" if dtype == "bool" else -math.inf if kind == "max" else math.inf


def along(vector: Value, axis: int, rank: int) -> Value:
    """Return a vector in the shape that broadcasts it along an axis."""
    return reshape(vector, (vector.size, *[1] * (rank - 1 - axis)))


def arg_extreme(x: Value, kind: str, axis: int, keepdims: bool, is_last: bool = False) -> Value:
    """Return the place of the first or the last "max" or "min". NaN wins."""
    axis = axis_of(axis, x.ndim)
    if x.shape[axis] > 2**24:
        raise UnsupportedError(f"float32 may not hold the places of {x.shape[axis]} values")
    x = cast(x, "float32") if np.dtype(x.dtype).itemsize <= 2 else x
    places = cast(along(arange(x.shape[axis]), axis, x.ndim), "float32")
    is_best = binary("equal", x, reduce(x, kind, [axis], True))
    is_best = binary("or", is_best, logical_not(binary("equal", x, x)))
    never = constant(-1 if is_last else 2**24, np.float32)
    found = pointwise("where", is_best, places, never)
    return cast(reduce(found, "max" if is_last else "min", [axis], keepdims), "int64")
