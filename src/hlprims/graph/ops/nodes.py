"""What every operation builds its result with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.ir import Alias, Link, Node, Op, Sizes, Value, constant
from hlprims.graph.kinds.control import Builtin, Result
from hlprims.graph.kinds.kernels import Elementwise, function_of
from hlprims.graph.kinds.memory import Concat, Pad
from hlprims.problems import dims

MAX_FOLDED_ELEMENTS = 1 << 28
"""In one constant that is worked out from smaller ones."""
MAX_SIZES = 64
"""The most elements of a value that are followed as expressions."""

Shape = Sequence[int]


def check_folded(shape: Shape, sources: Sequence[Value] = ()) -> None:
    if dims.are_fixed(shape) and math.prod(shape) > max(
        MAX_FOLDED_ELEMENTS, *(value.size for value in sources), 0
    ):
        raise ValueError(
            f"it makes a constant of shape {tuple(shape)}; "
            f"the limit is {MAX_FOLDED_ELEMENTS} elements"
        )


def apply(op: Op, *inputs: Value | None, chain: Sequence[Link] = ()) -> Value:
    """Return the result of a new node. Inputs that are None must come last."""
    node = Node(op, list(filter(None, inputs)), list(chain))
    shape, dtype = op.result(node)
    if 0 in shape and dims.are_fixed(shape):
        return constant(np.empty(shape, dtype))
    scale = node.inputs[0].scale if isinstance(op, Alias | Concat | Pad) else None
    return Value(shape, dtype, node, scale=scale)


def builtin(
    name: str, inputs: Sequence[Value], *outputs: tuple[Shape, str], in_place: bool = False
) -> list[Value]:
    """Call C for arrays of these shapes and types. Options are inputs, and scratch is an output."""
    call = apply(
        Builtin(name, [(tuple(shape), dtype) for shape, dtype in outputs], in_place), *inputs
    )
    return [apply(Result(index), call) for index in range(len(outputs))]


def literal(elements: Any, dtype: str = "int64") -> Value:
    """Return a constant, or integers of which some are expressions."""
    array = np.asarray(elements)
    if array.dtype != object or dims.are_fixed(array.flat):
        return constant(array, dtype)
    sizes = apply(Sizes(tuple(array.flat), array.shape))
    return (
        sizes
        if dtype == "int64"
        else apply(Elementwise(), sizes, chain=[Link("cast", dtype=dtype)])
    )


def elements_of(value: Value) -> NDArray[Any] | None:
    """Like `known`, and also for sizes that have been cast to int32, as TensorFlow's are."""
    source = value.node.inputs[0] if value.node and function_of(value) == "cast" else None
    if source and value.dtype == "int32" and isinstance(source.op, Sizes):
        return source.known if all(-(2**31) <= n < 2**31 for n in source.op.sizes) else None
    return value.known


def known_of(values: Sequence[Value], shape: Shape = ()) -> list[NDArray[Any]]:
    """Return their elements, if all are known and a result of this shape can be worked out now."""
    arrays = [array for array in map(elements_of, values) if array is not None]
    if len(arrays) < len(values) or not dims.are_fixed(shape):
        return []
    is_symbolic = any(array.dtype == object for array in arrays)
    return [] if is_symbolic and math.prod(shape) > MAX_SIZES else arrays


def data_of(values: Sequence[Value]) -> list[NDArray[Any]]:
    """Return their data if all have it."""
    arrays = [value.data for value in values if value.data is not None]
    return arrays if len(arrays) == len(values) else []
