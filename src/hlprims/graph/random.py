"""Random numbers. Each is a hash of a key and of its place, so no thread keeps a state.

The hash is that of SplitMix64 (Steele, Lea and Flood).
"""

import math
from collections.abc import Sequence

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops import binary, pointwise
from hlprims.graph.ops.effects import current_scope
from hlprims.graph.ops.nodes import builtin

_GOLDEN = 0x9E3779B97F4A7C15


def key_of(seed: float | None) -> Value:
    """Without a seed, each draw of each call has its own. Iterations of a loop always do."""
    scope = current_scope()
    if seed is None:
        (key,), steps = builtin("entropy", [], ([], "uint64")), [next(scope.draws)]
    else:
        key, steps = constant(np.float64(seed).view(np.uint64)), [0]
    for step in (*steps, *scope.iterations):
        key = _hashed(key, ops.literal(step))
    return key


def uniform(key: Value, shape: Sequence[int], dtype: str) -> Value:
    """Return float32 or float64 from 0 up to, but without, 1."""
    if any(size < 0 for size in shape):
        raise ValueError(f"the shape {tuple(shape)} has a negative size")
    # `arange` would make a constant of all the numbers, where the shape is fixed.
    (places,) = builtin("iota", [], ([math.prod(shape)], "int64"))
    digits = np.finfo(dtype).nmant + 1
    whole = binary("shift_right", _hashed(key, places), 64 - digits)
    whole = ops.cast(whole, "int32" if dtype == "float32" else "int64")
    return ops.reshape(binary("mul", ops.cast(whole, dtype), 2.0**-digits), shape)


def normal(key: Value, shape: Sequence[int], dtype: str) -> Value:
    """By Box and Muller's transform."""
    first, second = (uniform(_hashed(key, constant(i)), shape, dtype) for i in range(2))
    radius = pointwise("sqrt", binary("mul", pointwise("log", binary("sub", 1, first)), -2))
    return binary("mul", radius, pointwise("cos", binary("mul", second, 2 * math.pi)))


def _hashed(key: Value, places: Value) -> Value:
    z = binary("add", binary("mul", ops.cast(binary("add", places, 1), "uint64"), _GOLDEN), key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = binary("mul", binary("xor", z, binary("shift_right", z, shift)), factor)
    return binary("xor", z, binary("shift_right", z, 31))
