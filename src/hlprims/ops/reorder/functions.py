"""Changes of layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hlprims.engine.arrays import Array, Quantized, layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.arguments import data_type
from hlprims.ops.reorder.entry import DTYPES, REORDER, between
from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import Quantization


@primitive
def reorder(
    x: Any, layout: str, *, out: Any = None, isa: str | None = None, schedule: Schedule = None
) -> Request:
    """Copy `x` (N, C, *spatial) into "plain", "channels_last", "blocked8" or "blocked16".

    The logical shape stays the same. A blocked result is an `hp.Blocked`, and a `Quantized` keeps
    its scale and zero point.
    """
    return Request(REORDER, _describe, {"x": x}, (layout,), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], layout: str) -> Copy:
    x = arrays["x"]
    copy = between(x.shape, layout_of(x), layout, data_type("x", x, DTYPES))
    if not isinstance(x, Quantized):
        return copy
    return replace(copy, source=replace(copy.source, quantization=Quantization(axis=x.axis)))
