"""Sliding windows, as NumPy makes them."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hlprims.problems.window import Window


def windows_of(maps: NDArray[Any], window: Window, fill: float) -> NDArray[Any]:
    """Return `(N, C, *spatial)` as a view `(N, C, *outputs, *taps)` of a padded copy."""
    pads = [(0, 0), (0, 0), *((axis.before, max(axis.after, 0)) for axis in window)]
    padded = np.pad(maps, pads, constant_values=fill)
    padded = padded[(..., *(slice(axis.after if axis.after < 0 else None) for axis in window))]
    extents = [(axis.kernel - 1) * axis.dilation + 1 for axis in window]
    every: Any = sliding_window_view(padded, extents, tuple(range(2, maps.ndim)))
    steps = [axis.stride for axis in window] + [axis.dilation for axis in window]
    return np.asarray(every[(..., *(slice(None, None, step) for step in steps))])
