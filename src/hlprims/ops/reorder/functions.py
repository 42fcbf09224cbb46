"""Changes of layout."""

from collections.abc import Mapping
from typing import Any

from hlprims.engine.arrays import Array, dtype_of, layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.reorder.entry import DTYPES, REORDER, between
from hlprims.problems.reorder import Copy


@primitive
def reorder(
    x: Any, layout: str, *, out: Any = None, isa: str | None = None, schedule: Schedule = None
) -> Request:
    """Copy `x` (N, C, *spatial) into "plain", "channels_last", "blocked8" or "blocked16".

    The logical shape stays the same. A blocked result is an `hp.Blocked`.
    """
    return Request(REORDER, _describe, {"x": x}, (layout,), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], layout: str) -> Copy:
    x = arrays["x"]
    return between(x.shape, layout_of(x), layout, dtype_of("x", x, DTYPES))
