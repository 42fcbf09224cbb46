"""Reductions, by NumPy's own."""

import numpy as np

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.reduce import Reduce


def reduce(problem: Reduce, arrays: Arrays) -> tuple[Array]:
    result = getattr(np, problem.kind)(arrays["x"].astype(np.float64), problem.axes)
    return (np.asarray(result).reshape(problem.y.shape),)
