"""Sliding windows, as NumPy makes them."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hlprims.ops.type_reference import Array
from hlprims.problems.window import Window


def windows_of(images: Array, window: Window, fill: float, overhang: float = 0) -> Array:
    """Return `(N, C, *spatial)` as a view `(N, C, *outputs, *taps)` of a padded copy.

    `overhang` is what a window of `ceil_mode` finds past the padding.
    """
    pads = [(0, 0), (0, 0), *((axis.before, max(axis.after, 0)) for axis in window)]
    padded = np.pad(images, pads, constant_values=fill)
    padded = padded[(..., *(slice(axis.after if axis.after < 0 else None) for axis in window))]
    if any(axis.ceil for axis in window):
        more = [(0, 0), (0, 0), *((0, (axis.stride - 1) * axis.ceil) for axis in window)]
        padded = np.pad(padded, more, constant_values=overhang)
    extents = [(axis.kernel - 1) * axis.dilation + 1 for axis in window]
    every: Any = sliding_window_view(padded, extents, tuple(range(2, images.ndim)))
    outputs = [slice(None, axis.out * axis.stride, axis.stride) for axis in window]
    taps = [slice(None, None, axis.dilation) for axis in window]
    return np.asarray(every[(..., *outputs, *taps)])
