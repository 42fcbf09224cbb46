"""Running sums."""

import math

import numpy as np

from hlprims.graph.ir import Value
from hlprims.graph.ops.arithmetic import cast
from hlprims.graph.ops.nodes import builtin, known_of, literal
from hlprims.graph.ops.ordering import widened
from hlprims.graph.ops.rearranging import reshape
from hlprims.problems.checks import axis_of


def running_sums(
    x: Value, axis: int, is_exclusive: bool = False, is_reversed: bool = False
) -> Value:
    axis = axis_of(axis, x.ndim)
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    rows, way = reshape(widened(x), shape), -1 if is_reversed else 1
    if arrays := known_of([rows]):
        terms = np.insert(arrays[0][:, ::way], 0, 0, 1)
        sums = terms.cumsum(1, np.float64 if "float" in x.dtype else None)
        y = literal((sums[:, :-1] if is_exclusive else sums[:, 1:])[:, ::way], rows.dtype)
    else:
        options = literal([is_exclusive, is_reversed])
        (y,) = builtin("running_sums", [rows, options], (shape, rows.dtype))
    return cast(reshape(y, x.shape), x.dtype)
