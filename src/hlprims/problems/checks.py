"""Checks of single arguments. Each error names the argument, what it got and what would work."""

import difflib
import numbers
import operator
from collections.abc import Collection
from typing import Any

from hlprims.problems.dims import Dim

MAX_EXTENT = 2**31 - 1
"""Halide keeps extents, strides and coordinates in 32 bits."""
MAX_RANK = 8


def whole(name: str, value: Any, least: int, most: int = MAX_EXTENT) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | Dim):
        raise TypeError(f"{name} must be an int, not {value!r}")
    number = value if isinstance(value, Dim) else operator.index(value)
    if not least <= number <= most:
        limit = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} must be {limit}, not {number}")
    return number


def axis_of(value: Any, rank: int) -> int:
    """Return an axis counted from the front. A negative one counts from the back."""
    axis = whole("axis", value, -MAX_EXTENT)
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for an array with {rank} axes")
    return axis % rank


def axes_of(value: Any, rank: int) -> tuple[int, ...]:
    """Return one axis or several in order, or all of them for None."""
    given = range(rank) if value is None else value if isinstance(value, list | tuple) else [value]
    axes = sorted(axis_of(axis, rank) for axis in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={value} names an axis twice")
    return tuple(axes)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    near = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f"; did you mean {near[0]!r}?" if near else ""
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}{hint}")
