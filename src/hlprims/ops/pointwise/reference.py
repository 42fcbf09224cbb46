"""Pointwise functions, by NumPy's own."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.pointwise import Pointwise

Array = NDArray[Any]


def pointwise(problem: Pointwise, arrays: Mapping[str, Array]) -> tuple[Array]:
    return (evaluate(problem.function, [arrays[t.name] for t in problem.inputs], problem.y.dtype),)


@np.errstate(all="ignore")
def evaluate(function: str, arguments: list[Array], dtype: str) -> Array:
    wide = (a.astype(np.float32) if a.dtype.name == "bfloat16" else a for a in arguments)
    result = np.asarray((_OTHERS.get(function) or getattr(np, function))(*wide))
    is_narrowed = result.dtype.kind == "f" and np.dtype(dtype).kind in "iu"
    return (result.astype(np.int64) if is_narrowed and dtype != "uint64" else result).astype(dtype)


def _divided(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_OTHERS: dict[str, Callable[..., Any]] = {
    "cast": np.asarray,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "round_to_half": lambda a: a.astype(np.float16),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divided,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
