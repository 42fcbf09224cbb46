"""Taking items by their indices."""

from collections.abc import Mapping
from typing import Any

from hlprims.engine.arrays import Array, dtype_of
from hlprims.engine.requests import Request, primitive
from hlprims.ops.take.entry import TAKE
from hlprims.problems.scalar import INNER_DTYPES
from hlprims.problems.take import INDEX_TYPES, Take


@primitive
def take(x: Any, indices: Any, *, out: Any = None) -> Request:
    """Return `x[:, indices]`, for `x` of three axes and indices of one."""
    return Request(TAKE, _describe, {"x": x, "indices": indices}, (), out, None, None)


def _describe(arrays: Mapping[str, Array]) -> Take:
    (outer, items, inner), (count,) = arrays["x"].shape, arrays["indices"].shape
    dtypes = (
        dtype_of("x", arrays["x"], INNER_DTYPES),
        dtype_of("indices", arrays["indices"], INDEX_TYPES),
    )
    return Take(items, inner, count, *dtypes, batch=outer)
