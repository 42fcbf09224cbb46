"""Sampling maps at any points."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hlprims.engine.arrays import Array, dtype_of
from hlprims.engine.requests import Request, primitive
from hlprims.engine.views import View
from hlprims.ops.grid_sample.entry import GRID_SAMPLE
from hlprims.problems import dims
from hlprims.problems.grid_sample import DTYPES, TAPS, GridSample

MANY_CHANNELS = 8
"""So many make a vector that is worth turning the maps for, if most of their elements are read."""


@primitive
def grid_sample(
    x: Any,
    grid: Any,
    mask: Any = None,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    coordinates: str = "edges",
    out: Any = None,
) -> Request:
    """Sample `x` (N, G, C, *spatial) at `grid` (N, G, P, axes), into (N, G, C, P)."""
    arrays = {"x": x, "grid": grid} | ({} if mask is None else {"mask": mask})
    return Request(GRID_SAMPLE, _describe, arrays, (mode, padding, coordinates), out, None, None)


def _describe(arrays: Mapping[str, Array], mode: str, padding: str, coordinates: str) -> GridSample:
    x, points = arrays["x"], arrays["grid"].shape[2]
    batch, groups, channels, *size = x.shape
    assert isinstance(x, np.ndarray | View)
    count, pixels, *strides = map(dims.generic, (points, math.prod(size), *x.strides[2:]))
    is_dense = 2 * count * TAPS.get(mode, 1) ** len(size) >= pixels
    is_last = dims.generic(channels) > 1 and strides[0] < min(strides[1:], default=0)
    is_last |= is_dense and dims.generic(channels) >= MANY_CHANNELS
    return GridSample(
        *(groups, channels, tuple(size), points, mode, padding, coordinates, "mask" in arrays),
        layout="channels_last" if is_last else "plain",
        dtype=dtype_of("x", x, DTYPES),
        batch=batch,
    )
