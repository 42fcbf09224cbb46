"""Softmax."""

from collections.abc import Mapping
from typing import Any

from hlprims.engine.arrays import Array
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops import strided
from hlprims.ops.arguments import flag
from hlprims.ops.softmax.entry import SOFTMAX
from hlprims.problems.checks import axis_of
from hlprims.problems.softmax import Softmax


@primitive
def softmax(
    x: Any,
    axis: int = -1,
    *,
    log: bool = False,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return e^x over its sum along `axis`, or with `log` the logarithm of that.

    The largest value is subtracted first. A row of only -inf gives NaN.
    """
    return Request(SOFTMAX, _describe, {"x": x}, (axis, log), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], axis: int, log: bool) -> Softmax:
    x = strided.tensor_of("x", arrays)
    y = strided.as_out_lies(strided.result_like(x), arrays)
    return Softmax(x, y, (axis_of(axis, len(x.shape)),), log=flag("log", log)).labelled()
