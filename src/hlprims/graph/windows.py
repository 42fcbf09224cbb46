"""A map's windows as columns, and back: im2col and col2im, for any type."""

import math

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.ops.arithmetic import along
from hlprims.problems import dims
from hlprims.problems.window import Window, out_shape, taps


def unfold(x: Value, window: Window, fill: float = 0) -> Value:
    """Return (batch, channels, taps, windows)."""
    pads = [
        (a.before, size - a.size - a.before)
        for a, size in zip(window, _padded(window), strict=True)
    ]
    padded = ops.filled(x, [(0, 0), (0, 0), *pads], fill)
    planes = ops.reshape(padded, (*x.shape[:2], math.prod(padded.shape[2:])))
    return ops.take(planes, _places(window), 2)


def fold(columns: Value, window: Window) -> Value:
    """Add each element to the place that `unfold` would take it from."""
    (batch, channels, *_), padded, places = columns.shape, _padded(window), _places(window)
    zeros = ops.expand(constant(0, columns.dtype), (batch * channels, math.prod(padded)))
    terms = ops.reshape(columns, (batch * channels, places.size))
    sums = ops.scatter(zeros, ops.reshape(places, [places.size]), terms, 1, "add")
    y = ops.reshape(sums, (batch, channels, *padded))
    for axis, (each, size) in enumerate(zip(window, padded, strict=True), 2):
        y = ops.split(y, axis, [each.before, each.size, size - each.size - each.before])[1]
    return y


def _padded(window: Window) -> list[int]:
    return [dims.maximum(axis.before + axis.size, axis.reach(axis.out)) for axis in window]


def _places(window: Window) -> Value:
    """Return where in a padded plane each tap of each window lies."""
    places, rank = constant(0), len(window)
    for i, (axis, size) in enumerate(zip(window, _padded(window), strict=True)):
        offsets = along(ops.arange(axis.kernel, 0, axis.dilation), i, 2 * rank)
        starts = along(ops.arange(axis.out, 0, axis.stride), rank + i, 2 * rank)
        places = ops.binary(
            "add", ops.binary("mul", places, size), ops.binary("add", offsets, starts)
        )
    return ops.reshape(places, (taps(window), math.prod(out_shape(window))))
