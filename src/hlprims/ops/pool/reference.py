"""Pooling, on an array of all windows. The backward passes scatter."""

import math

import numpy as np

from hlprims.ops import type_reference as types
from hlprims.ops.type_reference import Array, Arrays
from hlprims.ops.window_reference import windows_of
from hlprims.problems import window as windows
from hlprims.problems.pool import AvgPool, MaxPool, Pool
from hlprims.problems.types import BYTES

PADDING, OVERHANG = -1, -2


def max_pool(pool: MaxPool, arrays: Arrays) -> tuple[Array, ...]:
    places = _places(pool)
    values = np.where(places >= 0, _planes(arrays["x"])[..., places.clip(0)], -np.inf)
    y = values.max(-1)
    results = [y.clip(np.iinfo(pool.dtype).min) if pool.dtype in BYTES else y]
    if pool.indices:
        winners = ((values == y[..., None]) | np.isnan(values)) & (places >= 0)
        tap = winners.argmax(-1)
        index = tap if pool.indices == "window" else places[np.arange(len(places)), tap]
        results.append(np.where(winners.any(-1), index, -1).astype(pool.index_tensor.dtype))
    return tuple(result.reshape(pool.outputs[0].shape) for result in results)


def max_pool_backward(pool: MaxPool, arrays: Arrays) -> tuple[Array]:
    places = _places(pool)
    names = places if pool.indices == "plane" else np.arange(places.shape[1])
    chosen = _planes(arrays["indices"], np.int64)[..., None] == names
    return (_scatter(pool, np.where(chosen, _planes(arrays["dy"])[..., None], 0), places),)


def avg_pool(pool: AvgPool, arrays: Arrays) -> tuple[Array]:
    places = _places(pool)
    values = np.where(
        places >= 0, _planes(types.centred(pool.inputs[0], arrays))[..., places.clip(0)], 0
    )
    y = values.sum(-1, np.float64) / _divisors(pool, places)
    if pool.dtype in BYTES:
        y = np.rint(y) + arrays["x_zero_point"]
    return (y.reshape(pool.outputs[0].shape),)


def avg_pool_backward(pool: AvgPool, arrays: Arrays) -> tuple[Array]:
    places = _places(pool)
    parts = _planes(arrays["dy"]) / _divisors(pool, places)
    return (_scatter(pool, parts[..., None].repeat(places.shape[1], -1), places),)


def _places(pool: Pool) -> Array:
    """Return `(windows, taps)`: the place in a plane that each tap reads, or why it reads none."""
    shape = windows.in_shape(pool.window)
    plane = np.arange(math.prod(shape)).reshape(1, 1, *shape)
    return windows_of(plane, pool.window, PADDING, OVERHANG).reshape(-1, windows.taps(pool.window))


def _planes(images: Array, dtype: type = np.float32) -> Array:
    return images.astype(dtype).reshape(*images.shape[:2], math.prod(images.shape[2:]))


def _divisors(pool: AvgPool, places: Array) -> Array:
    least = {"exclude_padding": 0, "include_padding": PADDING, "window": OVERHANG}[pool.divisor]
    return np.asarray((places >= least).sum(-1).clip(1))


def _scatter(pool: Pool, gradients: Array, places: Array) -> Array:
    """Add the gradient of each tap to the element that it read."""
    real, elements = places >= 0, math.prod(windows.in_shape(pool.window))
    targets = places[real]
    planes = [np.bincount(targets, g[real], elements) for g in gradients.reshape(-1, *places.shape)]
    return np.reshape(planes, pool.outputs[0].shape)
