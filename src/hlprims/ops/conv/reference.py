"""Convolution, as one matrix product per tap."""

import math

import numpy as np

from hlprims.ops import scalar_reference
from hlprims.ops import type_reference as types
from hlprims.ops.type_reference import Array, Arrays
from hlprims.ops.window_reference import windows_of
from hlprims.problems.conv import Conv, ConvBackwardData, ConvBackwardWeights, DataPass


def conv(problem: Conv, arrays: Arrays) -> tuple[Array]:
    x, w = (types.centred(tensor, arrays) for tensor in problem.factors)
    patches = windows_of(x, problem.window, 0)
    size = patches.shape[2 : x.ndim]
    y = np.zeros((len(x), problem.groups, len(w) // problem.groups, int(np.prod(size))))
    for tap in np.ndindex(w.shape[2:]):
        filters = w[(..., *tap)].reshape(problem.groups, -1, w.shape[1])
        elements = patches[(..., *tap)].reshape(len(x), problem.groups, w.shape[1], y.shape[-1])
        y += filters @ elements
    return _finish(problem, y.reshape(len(x), len(w), *size), arrays)


def conv_backward_data(problem: ConvBackwardData, arrays: Arrays) -> tuple[Array]:
    """Number the input's elements, and scatter to whichever numbers the forward windows hold."""
    dy, w = (types.centred(tensor, arrays) for tensor in problem.factors)
    batch, channels, *size = problem.outputs[0].shape
    elements = math.prod(size)
    numbers = windows_of(np.arange(elements).reshape(1, 1, *size), problem.window, elements)
    dx = np.zeros((batch, channels, elements + 1))  # the last takes what falls on padding
    dy = dy.reshape(batch, problem.groups, len(w) // problem.groups, math.prod(dy.shape[2:]))
    for tap in np.ndindex(w.shape[2:]):
        filters = w[(..., *tap)].reshape(problem.groups, -1, w.shape[1])
        parts = (filters.mT @ dy).reshape(batch, channels, dy.shape[-1])
        dx[..., numbers[(..., *tap)].ravel()] += parts
    return _finish(problem, dx[..., :elements].reshape(batch, channels, *size), arrays)


def conv_backward_weights(problem: ConvBackwardWeights, arrays: Arrays) -> tuple[Array, Array]:
    x, dy = (arrays[name].astype(np.float64) for name in ("x", "dy"))
    patches = windows_of(x, problem.window, 0)
    dw = np.zeros(problem.outputs[0].shape)

    def by_group(images: Array) -> Array:
        return images.swapaxes(0, 1).reshape(problem.groups, images.shape[1] // problem.groups, -1)

    gradients = by_group(dy)
    for tap in np.ndindex(dw.shape[2:]):
        dw[(..., *tap)] = (gradients @ by_group(patches[(..., *tap)]).mT).reshape(dw.shape[:2])
    return dw, gradients.sum(-1).ravel()


def _finish(problem: DataPass, sums: Array, arrays: Arrays) -> tuple[Array]:
    y = types.scaled(sums, problem, arrays, axis=1)
    if problem.bias:
        y = y + arrays["bias"].astype(y.dtype).reshape(-1, *[1] * (y.ndim - 2))
    return (scalar_reference.apply(problem.post, y, arrays, problem.outputs[0]),)
