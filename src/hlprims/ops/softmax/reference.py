"""Softmax, by its definition."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.softmax import Softmax


def softmax(problem: Softmax, arrays: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any]]:
    x = arrays["x"].astype(np.float64)
    logarithm = x - np.logaddexp.reduce(x, problem.axes[0], keepdims=True)
    return (logarithm if problem.log else np.exp(logarithm),)
