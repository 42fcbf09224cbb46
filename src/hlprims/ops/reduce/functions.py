"""Reductions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hlprims.engine.arrays import Array
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops import strided
from hlprims.ops.arguments import flag
from hlprims.ops.reduce.entry import REDUCE
from hlprims.problems.checks import axes_of
from hlprims.problems.reduce import Reduce
from hlprims.problems.tensor import CHANNEL_BLOCKS


@primitive
def reduce(
    x: Any,
    kind: str,
    axis: int | Sequence[int] | None,
    *,
    keepdims: bool = False,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return the "sum", "mean", "max" or "min" over one axis, several, or with None all.

    NaN wins. A sum of any length is within about 1e-6 of the sum of its terms' magnitudes.
    """
    return Request(REDUCE, _describe, {"x": x}, (kind, axis, keepdims), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], kind: str, axis: Any, keepdims: bool) -> Reduce:
    x = strided.tensor_of("x", arrays)
    problem = Reduce.of(x, kind, axes_of(axis, len(x.shape)), flag("keepdims", keepdims))
    y = strided.as_out_lies(problem.y, arrays)
    return (problem if y.layout in CHANNEL_BLOCKS else replace(problem, y=y)).labelled()
