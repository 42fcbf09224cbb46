"""Reductions, by NumPy's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.reduce import Reduce


def reduce(problem: Reduce, arrays: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any]]:
    result = getattr(np, problem.kind)(arrays["x"].astype(np.float64), problem.axes)
    return (np.asarray(result).reshape(problem.y.shape),)
