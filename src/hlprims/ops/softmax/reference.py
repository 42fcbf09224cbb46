"""Softmax, by its definition."""

import numpy as np

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.softmax import Softmax


def softmax(problem: Softmax, arrays: Arrays) -> tuple[Array]:
    x = arrays["x"].astype(np.float64)
    logarithm = x - np.logaddexp.reduce(x, problem.axes[0], keepdims=True)
    return (logarithm if problem.log else np.exp(logarithm),)
