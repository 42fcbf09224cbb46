"""What every operation builds its result with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.calls import result_of
from hlprims.graph.ir import Node, Value, constant

MAX_FOLDED_ELEMENTS = 1 << 28
"""In one constant that is worked out from smaller ones."""

Shape = Sequence[int]


def check_folded(shape: Shape, sources: Sequence[Value] = ()) -> None:
    if math.prod(shape) > max(MAX_FOLDED_ELEMENTS, *(value.size for value in sources), 0):
        raise ValueError(
            f"it makes a constant of shape {tuple(shape)}; "
            f"the limit is {MAX_FOLDED_ELEMENTS} elements"
        )


def kernel(op: str, *inputs: Value | None, **options: Any) -> Value:
    """Call one of `calls.FUNCTIONS`. Inputs that are None must come last."""
    result = result_of(op, list(filter(None, inputs)), options)
    return computed(result.shape, result.dtype, result.node)


def data_of(values: Sequence[Value]) -> list[NDArray[Any]]:
    """Return their data if all have it."""
    arrays = [value.data for value in values if value.data is not None]
    return arrays if len(arrays) == len(values) else []


def computed(shape: Shape, dtype: str, node: Node | None) -> Value:
    """A result with no elements needs no node."""
    return Value(tuple(shape), dtype, node) if all(shape) else constant(np.empty(shape, dtype))


def view_of(x: Value, shape: Shape, node: Node) -> Value:
    made = computed(shape, x.dtype, node)
    made.scale = x.scale
    return made
