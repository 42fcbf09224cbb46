"""Convolution, as one matrix product per tap."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.problems.conv import Conv
from hlprims.references import post
from hlprims.references.window import windows_of


def conv(problem: Conv, arrays: Mapping[str, NDArray[Any]]) -> tuple[NDArray[Any]]:
    x, w = (arrays[name].astype(np.float64) for name in "xw")
    patches = windows_of(x, problem.window, 0)
    size = patches.shape[2 : x.ndim]
    y = np.zeros((len(x), problem.groups, len(w) // problem.groups, int(np.prod(size))))
    for tap in np.ndindex(w.shape[2:]):
        filters = w[(..., *tap)].reshape(problem.groups, -1, w.shape[1])
        cells = patches[(..., *tap)].reshape(len(x), problem.groups, w.shape[1], y.shape[-1])
        y += filters @ cells
    y = y.reshape(len(x), len(w), *size)
    if problem.bias:
        y += arrays["bias"].reshape(-1, *[1] * len(size))
    return (post.apply(problem.post, y, arrays),)
