"""From floats to bytes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hlprims.engine.arrays import Array, as_array, constant, dtype_of
from hlprims.engine.memory import layout_of
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops.quantize.entry import QUANTIZE
from hlprims.problems import types
from hlprims.problems.checks import axis_of
from hlprims.problems.quantize import Quantize
from hlprims.problems.tensor import Tensor


@primitive
def quantize(
    x: Any,
    scale: Any = None,
    zero_point: Any = 0,
    *,
    dtype: Any = np.uint8,
    axis: int | None = None,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return `x` as a `Quantized`: divide, round half to even, add the zero point and saturate.

    With `axis` there is a scale for each item along it. Without a scale, it comes from the finite
    values of `x`: uint8 spans their range with a zero point, and int8 is symmetric about 0.
    """
    dtype, shape, arrays = types.byte_type(dtype), as_array("x", x).shape, {"x": x}
    axis = None if axis is None else axis_of(axis, len(shape))
    if scale is not None:
        given = types.checked_parameters(scale, zero_point, dtype, shape, axis)
        arrays |= {"y_scale": constant(given[0]), "y_zero_point": constant(given[1])}
    elif np.any(zero_point):
        raise ValueError("a zero point needs a scale; without one, both come from the data's range")
    return Request(QUANTIZE, _describe, arrays, (dtype, axis), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], dtype: str, axis: int | None) -> Quantize:
    x = arrays["x"]
    source = Tensor("x", x.shape, layout_of(x), dtype_of("x", x, types.FLOATS))
    return Quantize.of(source, dtype, axis, "y_scale" not in arrays)
