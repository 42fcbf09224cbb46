"""Quantisation, by its definition."""

import numpy as np

from hlprims.ops import type_reference as types
from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.quantize import Quantize


def quantize(problem: Quantize, arrays: Arrays) -> tuple[Array, ...]:
    x, found = arrays["x"].astype(np.float64), {}
    if problem.finds_range:
        others = tuple(axis for axis in range(x.ndim) if axis != problem.axis)
        least = x.min(others, initial=0, where=np.isfinite(x))
        most = x.max(others, initial=0, where=np.isfinite(x))
        step = (most - least) / 255 if problem.dtype == "uint8" else np.maximum(most, -least) / 127
        scale = np.where(step > 0, step.clip(np.finfo(np.float32).tiny), 1).astype(np.float32)
        lowest = np.asarray(-least * (problem.dtype == "uint8"))
        found = {"y_scale": scale, "y_zero_point": types.quantized(lowest, scale, 0, problem.dtype)}
    scale, zero_point = types.parameters(problem.result, {**arrays, **found})
    return types.quantized(x, scale, zero_point, problem.dtype), *found.values()
