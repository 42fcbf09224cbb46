"""ROI pooling, a box at a time."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.roi import END_OF_LIST, RoiAlign, RoiPool

LARGEST = float(np.finfo(np.float32).max)


def roi_pool(roi: RoiPool, arrays: Arrays) -> tuple[Array, ...]:
    x = np.ascontiguousarray(np.moveaxis(arrays["x"], 1, -1), np.float32)
    y = np.zeros((roi.boxes, *roi.bins, roi.channels), np.float32)
    indices = np.full(y.shape if roi.indices else 0, -1)
    places = np.arange(math.prod(roi.size)).reshape(roi.size)
    for box, image, spans in _boxes(arrays["rois"]):
        if roi.method == "bilinear":
            down, across = map(_weights, spans, roi.size, roi.bins)
            y[box] = across @ np.tensordot(down, x[image], 1)
            continue
        rows, columns = (_bins(roi, *axis) for axis in zip(spans, roi.size, roi.bins, strict=True))
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            elements = x[image, row, column].reshape(-1, roi.channels)
            if len(elements):
                y[box, i, j] = elements.max(0)
                if roi.indices:
                    indices[box, i, j] = places[row, column].ravel()[elements.argmax(0)]
    return tuple(np.moveaxis(result, -1, 1) for result in [y, indices][: len(roi.outputs)])


def roi_pool_backward(roi: RoiPool, arrays: Arrays) -> tuple[Array]:
    dx = np.zeros(roi.outputs[0].shape)
    for box, image, spans in _boxes(arrays["rois"]):
        dy = arrays["dy"][box].astype(np.float64)
        if roi.method == "bilinear":
            down, across = map(_weights, spans, roi.size, roi.bins)
            dx[image] += down.T @ dy @ across
        else:
            indices = arrays["indices"][box]
            real = (indices >= 0) & (indices < math.prod(roi.size))
            elements = np.unravel_index(indices[real], roi.size)
            np.add.at(dx[image], (np.nonzero(real)[0], *elements), dy[real])
    return (dx,)


def _boxes(rois: Array) -> Iterator[tuple[int, int, list[Array]]]:
    """Yield each box's number, its image, and its (y1, y2) and (x1, x2)."""
    for box, row in enumerate(rois.astype(np.float32)):
        if row[0] == END_OF_LIST:
            return
        yield box, int(row[0]), [row[2::2], row[1::2]]


@np.errstate(over="ignore")
def _bins(roi: RoiPool, span: Array, size: int, count: int) -> list[slice]:
    scaled = (span * np.float32(roi.spatial_scale)).clip(-LARGEST, LARGEST).tolist()
    first, last = (int(Fraction(v) + Fraction(1 if v > 0 else -1, 2)) for v in scaled)
    length = max(last - first + 1, 1)
    marks: list[Any] = [Fraction(p * length, count) for p in range(count + 1)]
    if roi.edges == "float":
        step = np.float32(min(length, LARGEST)) / np.float32(count)
        marks = (np.arange(count + 1, dtype=np.float32) * step).clip(max=LARGEST).tolist()
    edges = [(first + math.floor(a), first + math.ceil(b)) for a, b in itertools.pairwise(marks)]
    return [slice(*(min(max(edge, 0), size) for edge in pair)) for pair in edges]


@np.errstate(over="ignore", invalid="ignore")
def _weights(span: Array, size: int, count: int) -> Array:
    """Return the matrix that interpolates `count` samples from `size` elements."""
    (first, last), top = span, np.float32(size - 1)
    if count == 1:
        samples = np.array([(first + last) * top / 2])
    else:
        step = (last - first) * top / np.float32(count - 1)
        samples = np.append(np.arange(count - 1, dtype=np.float32) * step + first * top, last * top)
    tents = (1 - np.abs(samples[:, None].astype(np.float64) - np.arange(size))).clip(0)
    return np.where(((samples >= 0) & (samples <= top))[:, None], tents, 0)


def roi_align(roi: RoiAlign, arrays: Arrays) -> tuple[Array]:
    y = np.zeros(roi.outputs[0].shape)
    for box, image, spans in _boxes(arrays["rois"]):
        down, across = (_tents(roi, *axis) for axis in zip(spans, roi.size, roi.bins, strict=True))
        maps = arrays["x"][image].astype(np.float64)
        if not (down.size and across.size):
            continue
        if roi.method == "bilinear":
            y[box] = down.mean(1) @ maps @ across.mean(1).T
            continue
        for i, j in np.ndindex(roi.bins):
            y[box, :, i, j] = np.max([_largest(maps, a, b) for a in down[i] for b in across[j]], 0)
    return (y,)


def _largest(maps: Array, down: Array, across: Array) -> Array:
    """A sample has four terms, of which those that lie on no element are 0."""
    weights = np.outer(down, across)
    terms = (maps * weights)[:, weights > 0]
    return np.asarray(terms.max(1, initial=-np.inf if terms.shape[1] == 4 else 0))


def _tents(roi: RoiAlign, span: Array, size: int, bins: int) -> Array:
    """Return the weight of each of `size` elements, in each sample of each bin."""
    start, end = span.astype(np.float64) * float(np.float32(roi.spatial_scale)) - 0.5 * roi.aligned
    length = end - start if roi.aligned else max(end - start, 1)
    count = max(roi.sampling_ratio or math.ceil(length / bins), 0)
    samples = start + (np.arange(bins * count) + 0.5) * length / (bins * count)
    tents = (1 - np.abs(samples.clip(0, size - 1)[:, None] - np.arange(size))).clip(0)
    tents[(samples < -1) | (samples > size)] = 0
    return np.asarray(tents.reshape(bins, count, size))
