"""Integers that an operator needs as sizes, such as a shape, though they are computed from data.

Each element becomes an expression, and what the data must tell becomes a symbol that a step binds.
Following the arithmetic keeps the constants of a shape constant, and related sizes related.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.graph.ir import Value
from hlprims.graph.kinds.kernels import Broadcast, Take, function_of
from hlprims.graph.kinds.memory import Concat, Reshape, Slice, Transpose
from hlprims.graph.ops.effects import bind, current_scope
from hlprims.graph.ops.nodes import MAX_SIZES, elements_of
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_RANK

MAX_DEPTH = 32
"""The nodes, one behind another, that are followed."""
EXACT = 2**24
"""float32 holds each whole number up to here."""
MAX_DENOMINATOR = 256


@dataclass(frozen=True)
class Ratio:
    """A float. It is exactly this if the denominator is a power of 2, and else it is rounded."""

    numerator: int
    denominator: int = 1


def size_in(x: Value, *ends: int) -> int:
    """Return the one element of an integer or a boolean. The caller may know its least and most."""
    if x.size != 1:
        raise ValueError(f"it needs a single number, and not shape {x.shape}")
    if ends and elements_of(x) is None:
        return bind(x, [0], *ends)[0]
    return sizes_in(x).item() + 0  # type: ignore[no-any-return]


def sizes_in(x: Value, depth: int = 0) -> NDArray[Any]:
    """Return the elements of integers or booleans. Some may be expressions."""
    if (known := elements_of(x)) is not None:
        return known
    if x not in (told := current_scope().sizes):
        told[x] = found = _followed(x, depth)
        places = [i for i, size in enumerate(found.flat) if size is None]
        found.flat[places] = np.fromiter(bind(x, places) if places else [], object)
    return told[x]


def _followed(x: Value, depth: int) -> NDArray[Any]:
    """Return the elements as far as they follow from the node's inputs, and None for the others."""
    is_guessed = guards.current().unseen(x.size)
    shape, node = tuple(map(int, x.shape)), x.node
    if is_guessed and math.prod(shape) > 2 * MAX_RANK:
        # No shape is so long, and the product of so many sizes could have countless terms.
        raise ValueError("the count of its sizes depends on data")
    reads = node.reads if node and depth < MAX_DEPTH else []
    if not (node and reads and all(dims.are_fixed(v.shape) and v.size <= MAX_SIZES for v in reads)):
        return np.full(shape, None)
    given = map(partial(_elements, depth=depth + 1), reads)
    match node.op:
        case Reshape():
            found = next(given).reshape(shape)
        case Transpose(axes):
            found = next(given).transpose(axes)
        case Broadcast():
            found = np.broadcast_to(next(given), shape)
        case Concat(axis):
            found = np.concatenate(list(given), axis)
        case Slice(axis, start, count, step) if dims.are_fixed([start]):
            found = next(given).take(start + step * np.arange(count), axis)
        case Take() if (places := reads[1].data) is not None:
            found = next(given).take(places, 1)
        case _ if (name := function_of(x)) in _FUNCTIONS:
            arguments = [*given, *map(_ratio_of, np.array(node.chain[-1].numbers, np.float32))]
            apply = np.frompyfunc(partial(_applied, name, x.dtype), len(arguments), 1)
            found = apply(*arguments)
        case _:
            found = np.full(shape, None)
    return np.array(found, object)


def _elements(x: Value, depth: int) -> NDArray[Any]:
    if x.dtype in ("int64", "int32"):
        return sizes_in(x, depth).astype(object)
    if x.data is None:
        return _followed(x, depth)
    return np.array(
        np.frompyfunc(_ratio_of, 1, 1)(x.data) if _is_float(x.dtype) else x.data, object
    )


def _applied(name: str, dtype: str, *arguments: Any) -> Any:
    if name == "where":
        condition, a, b = arguments
        return None if condition is None else a if condition else b
    if any(each is None for each in arguments):
        return None
    if name == "cast":
        return _cast(arguments[0], dtype)
    on_integers, on_floats = _FUNCTIONS[name]
    if isinstance(arguments[0], Ratio):
        is_exact = name in ("floor", "ceil") or all(map(_is_exact, arguments))
        return _held(on_floats(*arguments)) if on_floats and is_exact else None
    return on_integers(*arguments) if on_integers and dtype in ("int64", "int32", "bool") else None


def _cast(number: Any, dtype: str) -> Any:
    if _is_float(dtype):
        ratio = number if isinstance(number, Ratio) else Ratio(number + 0)
        return _held(ratio) if _is_exact(ratio) else None
    if dtype not in ("int64", "int32"):
        return None
    if isinstance(number, Ratio):
        return _quotient(number.numerator, number.denominator)
    return number + 0 if dtype == "int64" or _is_within(number, 2**31 - 1) else None


def _ratio_of(number: float) -> Ratio | None:
    ratio = Ratio(*float(number).as_integer_ratio()) if np.isfinite(number) else None
    return ratio if ratio and ratio.denominator <= MAX_DENOMINATOR else None


def _held(ratio: Ratio | None) -> Ratio | None:
    return ratio if ratio and _is_within(ratio.numerator, EXACT) else None


def _is_within(size: int, limit: int) -> bool:
    """A size is taken to be small, which leaves a guard. Data may well hold any number."""
    return dims.bounds(size)[0] > -(2**62) and -limit <= size <= limit


def _is_exact(ratio: Ratio) -> bool:
    return ratio.denominator.bit_count() == 1


def _is_float(dtype: str) -> bool:
    return dtype in ("float32", "float64")


def _quotient(a: int, b: int) -> int | None:
    """It rounds towards 0."""
    if not dims.are_fixed([b]) or b < 1:
        return None
    return a // b if b == 1 or dims.bounds(a)[0] >= 0 else None


def _decided(test: Callable[[int, int], bool], a: int, b: int) -> bool | None:
    low, high = dims.bounds(a - b)
    return test(low, 0) if low > 0 or high < 0 or low == high else None


def _sum(a: Ratio, b: Ratio, sign: int = 1) -> Ratio:
    common = max(a.denominator, b.denominator)
    first, second = (each.numerator * (common // each.denominator) for each in (a, b))
    return Ratio(first + sign * second, common)


def _divided(a: Ratio, b: Ratio) -> Ratio | None:
    """Rounding it never reaches a whole number, so its floor and its ceiling are still exact."""
    if not dims.are_fixed([b.numerator]) or b.numerator < 1:
        return None
    return Ratio(a.numerator * b.denominator, a.denominator * b.numerator)


_FUNCTIONS: dict[str, tuple[Callable[..., Any] | None, Callable[..., Ratio | None] | None]] = {
    "add": (operator.add, _sum),
    "sub": (operator.sub, partial(_sum, sign=-1)),
    "mul": (
        operator.mul,
        lambda a, b: Ratio(a.numerator * b.numerator, a.denominator * b.denominator),
    ),
    "div": (_quotient, _divided),
    "floor": (None, lambda a: Ratio(a.numerator // a.denominator)),
    "ceil": (None, lambda a: Ratio(-(-a.numerator // a.denominator))),
    "minimum": (dims.minimum, None),
    "maximum": (dims.maximum, None),
    "equal": (partial(_decided, operator.eq), None),
    "less": (partial(_decided, operator.lt), None),
    "where": (None, None),
    "cast": (None, None),
}
"""Each on integers and on floats."""
