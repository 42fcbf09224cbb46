"""Quantised numbers, by their definition."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlprims.problems.problem import Problem
from hlprims.problems.tensor import Tensor

Array = NDArray[Any]
Arrays = Mapping[str, Array]


def parameters(tensor: Tensor, arrays: Arrays) -> tuple[Array, Array]:
    """Return the scale and the zero point, shaped to broadcast against the tensor."""
    quantization = tensor.quantization
    if not quantization:
        return np.array(1, np.float32), np.array(0)
    scale, zero = quantization.fixed or (arrays.get(name, 0) for name in quantization.names)
    shape = [-1 if axis == quantization.axis else 1 for axis in range(len(tensor.shape))]
    return np.reshape(scale, shape).astype(np.float32), np.reshape(zero, shape).astype(np.int64)


def centred(tensor: Tensor, arrays: Arrays) -> Array:
    """Return the data less its zero point, in float64, which holds sums of products exactly."""
    return np.asarray(arrays[tensor.name].astype(np.float64) - parameters(tensor, arrays)[1])


def real(tensor: Tensor, arrays: Arrays) -> Array:
    return np.asarray(centred(tensor, arrays).astype(np.float32) * parameters(tensor, arrays)[0])


def scaled(sums: Array, problem: Problem, arrays: Arrays, axis: int) -> Array:
    """Return what sums of products stand for. The weights' scales lie along `axis`, or repeat."""
    data, weights = problem.factors
    if not data.quantization:
        return sums.astype(np.int64).astype(np.int32) if data.dtype in ("uint8", "int8") else sums
    scales = parameters(data, arrays)[0].ravel() * parameters(weights, arrays)[0].ravel()
    if len(scales) > 1:
        scales = np.resize(scales, sums.shape[axis]).reshape(-1, *[1] * len(sums.shape[axis:][1:]))
    return np.asarray(sums.astype(np.float32) * (scales[0] if len(scales) == 1 else scales))


def quantized(values: Array, scale: ArrayLike, zero_point: ArrayLike, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        steps = np.rint(values.astype(np.float32) / np.asarray(scale, np.float32))
    steps = np.where(np.isnan(steps), 0, steps) + np.asarray(zero_point, np.float32)
    return np.asarray(steps.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))
