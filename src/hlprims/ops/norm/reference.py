"""The norms, by their definitions."""

import numpy as np

from hlprims.ops import scalar_reference
from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.norm import Norm


def norm(problem: Norm, arrays: Arrays) -> tuple[Array]:
    x, is_grouped = arrays["x"].astype(np.float64), problem.channel is not None
    terms = np.prod([problem.group, *(x.shape[axis] for axis in problem.axes)])
    rows = x.reshape(-1, terms)
    if not problem.rms:
        rows = rows - rows.mean(1, keepdims=True)
    y = (rows / np.sqrt(np.square(rows).mean(1, keepdims=True) + problem.eps)).reshape(x.shape)
    shape = (*problem.affine_shape, *[1] * len(problem.axes) * is_grouped)
    weight, bias = (
        arrays[name].astype(np.float64).reshape(shape) if name in arrays else usual
        for name, usual in (("weight", 1), ("bias", 0))
    )
    return (scalar_reference.apply(problem.post, y * weight + bias, arrays, problem.y),)
