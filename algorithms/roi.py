"""ROI pooling, forward and backward. The result at `[x, y, c, n]` is bin `[x, y]` of box `n`.

    best[x, y, c, n] = max(best[x, y, c, n], source[ix, iy, c, image[n]])  for [ix, iy] in the bin

The bilinear method takes one sample for each bin instead. Backward, each bin adds its gradient to
the elements that it was made from.
"""

import math
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, c, domain, func, n, x, y
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.algorithms.forms.boxes import HERE, Boxes
from hlprims.problems.roi import RoiPool


def maximum(roi: RoiPool, inputs: Inputs) -> "RoiStages":
    best, boxes = hl.Func("best"), Boxes(roi, inputs)
    left, right, top, bottom = boxes.edges()
    at = domain(ix=boxes.width, iy=boxes.height)
    for is_in_bin in (at.x >= left, at.x < right, at.y >= top, at.y < bottom):
        at.where(is_in_bin)
    element = boxes.source(at.x, at.y)

    is_empty = (left >= right) | (top >= bottom)
    start = maxima.select_bits(is_empty, 0.0, -math.inf)
    if not roi.indices:
        best[x, y, c, n] = start
        best[x, y, c, n] = maxima.largest([best[x, y, c, n], element])
        result = func("result", HERE, dtypes.narrowed(best[x, y, c, n], roi.dtype))
        return RoiStages((result,), boxes.tables, best, at)

    best[x, y, c, n] = (start, hl.select(is_empty, -1, top * boxes.width + left))
    value, index = hl.f32(best[x, y, c, n][0]), hl.i32(best[x, y, c, n][1])
    best[x, y, c, n] = maxima.first_largest([(value, index), (element, at.y * boxes.width + at.x)])
    result = func("result", HERE, dtypes.narrowed(value, roi.dtype))
    return RoiStages((result, func("indices", HERE, hl.i64(index))), boxes.tables, best, at)


def bilinear(roi: RoiPool, inputs: Inputs) -> "RoiStages":
    boxes = Boxes(roi, inputs)
    column, row = boxes.samples(x, y, n)

    top = column.between(boxes.source(column.low, row.low), boxes.source(column.high, row.low))
    bottom = column.between(boxes.source(column.low, row.high), boxes.source(column.high, row.high))
    value = hl.select(column.inside & row.inside, row.between(top, bottom), 0.0)
    return RoiStages((func("result", HERE, dtypes.rounded(value, roi.dtype)),), boxes.tables)


def maximum_backward(roi: RoiPool, inputs: Inputs) -> "RoiStages":
    boxes = Boxes(roi, inputs)
    at, last = boxes.all_bins(corners=1), boxes.width * boxes.height - 1
    # An index outside the map passes no gradient.
    index = dtypes.as_index(inputs["indices"][HERE])
    clamped = hl.clamp(index, 0, last)
    bins = func("bins", HERE, (clamped, hl.select(clamped == index, _dy(roi, inputs), 0.0)))

    place, gradient = (bins[at.y, at.z, c, at.w][i] for i in range(2))
    total, result = boxes.scatter(at, hl.unsafe_promise_clamped(hl.i32(place), 0, last), gradient)
    return RoiStages((result,), boxes.tables, total, at, bins)


def bilinear_backward(roi: RoiPool, inputs: Inputs) -> "RoiStages":
    boxes, bins = Boxes(roi, inputs), func("bins", HERE, _dy(roi, inputs))
    at = boxes.all_bins(corners=4)
    column, row = boxes.samples(at.y, at.z, at.w)
    at.where(column.inside & row.inside)

    (ix, x_weight), (iy, y_weight) = column.end(at.x % 2 == 1), row.end(at.x >= 2)
    gradient = bins[at.y, at.z, c, at.w] * (x_weight * y_weight)
    total, result = boxes.scatter(at, iy * boxes.width + ix, gradient)
    return RoiStages((result,), boxes.tables, total, at, bins)


def _dy(roi: RoiPool, inputs: Inputs) -> hl.Expr:
    return dtypes.widened(inputs["dy"][HERE], roi.dtype)


@dataclass(frozen=True)
class RoiStages(Stages):
    tables: tuple[hl.Func, ...]
    """Small, and the same for all channels."""
    accumulator: hl.Func | None = None
    visits: hl.RDom | None = None
    """What the accumulator loops over."""
    bins: hl.Func | None = None
    """Backward, the gradient of each bin. For a maximum, its place comes first."""
