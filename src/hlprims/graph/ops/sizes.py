"""Arithmetic on integers that are expressions of sizes, such as the result of Shape."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlprims.graph.ir import Value
from hlprims.graph.ops.nodes import known_of, literal
from hlprims.problems import dims, guards


def _quotient(a: int, b: int) -> int:
    """It rounds towards 0."""
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "mod")},
    "div": _quotient,
    "fmod": lambda a, b: a - b * _quotient(a, b),
    "minimum": dims.minimum,
    "maximum": dims.maximum,
    "where": lambda condition, a, b: a if condition else b,
    "cast": lambda a: a,
}
_TESTS: dict[str, Callable[..., bool]] = {
    "equal": guards.equal,
    "less": operator.lt,
    "less_equal": operator.le,
    "cast": bool,
}


def folded(function: str, arguments: Sequence[Value], dtype: str) -> Value | None:
    """Return a function of sizes as another expression, or None to leave it to a kernel."""
    arrays = known_of(arguments, guards.broadcast(*(each.shape for each in arguments)))
    sizes = [size for array in arrays if array.dtype == object for size in array.flat]
    table = _TESTS if dtype == "bool" else _ARITHMETIC if dtype in ("int64", "int32") else {}
    if not sizes or function not in table:
        return None
    # A question about a size that a step binds could have another answer at each iteration.
    if dtype == "bool" and any(map(dims.stage, sizes)):
        differences = arrays[0].astype(object) - (arrays[1].astype(object) if arrays[1:] else 0)
        if any(low <= 0 <= high != low for low, high in map(dims.bounds, np.ravel(differences))):
            return None
    apply = np.frompyfunc(table[function], len(arrays), 1)
    return literal(apply(*(array.astype(object) for array in arrays)), dtype)
