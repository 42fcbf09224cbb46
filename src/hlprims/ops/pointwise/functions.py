"""Functions of arrays of any type."""

from collections.abc import Mapping
from typing import Any

from hlprims.engine.arrays import Array
from hlprims.engine.requests import Request, primitive
from hlprims.ops import strided
from hlprims.ops.pointwise.entry import POINTWISE
from hlprims.problems.pointwise import INNER_DTYPES, Pointwise


@primitive
def pointwise(*arrays: Any, function: str, to: str = "", out: Any = None) -> Request:
    """Apply one of `problems.pointwise.FUNCTIONS` to arrays that broadcast together."""
    named = dict(zip(("x", "second", "third"), arrays, strict=False))
    return Request(POINTWISE, _describe, named, (function, to), out, None, None)


def _describe(arrays: Mapping[str, Array], function: str, to: str) -> Pointwise:
    arguments = [strided.tensor_of(name, arrays, INNER_DTYPES) for name in arrays if name != "out"]
    y = strided.as_out_lies(Pointwise.of(function, arguments, to).y, arrays)
    return Pointwise.of(function, arguments, to, y.layout).labelled()
