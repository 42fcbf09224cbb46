"""An elementwise chain, a post-op at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.ops import scalar_reference, type_reference
from hlprims.problems.elementwise import Elementwise
from hlprims.problems.types import FLOATS


def elementwise(problem: Elementwise, arrays: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any]]:
    x = arrays["x"]
    if not problem.is_copy and (problem.x.quantization or problem.x.dtype in FLOATS):
        x = type_reference.real(problem.x, arrays).astype(np.float64)
    whole = np.broadcast_to(x, problem.y.shape)
    return (np.asarray(scalar_reference.apply(problem.post, whole, arrays, problem.y)),)
