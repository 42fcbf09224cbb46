"""ROI pooling, forward and backward.

Each box is first checked, and turned into tables of positions. Whatever a table or an index holds,
it is clamped where it is used, so none leads out of bounds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import halide as hl
import numpy as np

from hlprims.algorithms.base import Inputs, Size, Stages, c, domain, func, n, x, y
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.problems.roi import END_OF_LIST, RoiPool

HERE = (x, y, c, n)
LARGEST = float(np.finfo(np.float32).max)
EXPONENT = 0x7F800000

box, p, pixel = hl.vars("box p pixel")


@dataclass(frozen=True)
class RoiStages(Stages):
    tables: tuple[hl.Func, ...]
    """Small, and the same for all channels."""
    accumulator: hl.Func | None = None
    visits: hl.RDom | None = None
    """What the accumulator loops over."""
    bins: hl.Func | None = None
    """Backward, the gradient of each bin. For a maximum, its place comes first."""


class Side(NamedTuple):
    """One axis of the boxes."""

    first: hl.Expr
    last: hl.Expr
    size: Size
    bins: int


class Sample(NamedTuple):
    """A position between two elements of one axis."""

    low: hl.Expr
    high: hl.Expr
    fraction: hl.Expr
    inside: hl.Expr


class Boxes:
    """The list of boxes, which may end early."""

    def __init__(self, roi: RoiPool, inputs: Inputs) -> None:
        rois, self.rows = inputs["rois"], inputs.size("boxes", roi.boxes)
        self.batch = inputs.size("mb", roi.batch)
        self.count, row = hl.Func("count"), hl.RDom([(0, self.rows)], "row")
        ends = hl.strict_float(hl.f32(rois[0, row.x]) == END_OF_LIST)
        self.count[()] = hl.i32(self.rows)
        self.count[()] = hl.min(self.count[()], hl.select(ends, row.x, self.rows))
        image, *corners = (hl.f32(rois[i, box]) for i in range(5))
        is_valid = (image >= 0) & (image == hl.floor(image)) & (hl.f64(image) < hl.f64(self.batch))
        for number in (image, *corners):
            # A comparison of floats may be turned round, which would let NaN through.
            is_valid &= hl.reinterpret(hl.Int(32), number) & EXPONENT != EXPONENT
        complaint = hl.Expr("no such image, or a corner that is not finite, in row"), box
        is_valid = hl.strict_float(is_valid) | ~self.listed(box)
        self.images = func("images", [box], hl.require(is_valid, hl.i32(image), *complaint))
        self.across, self.down = (
            Side(hl.f32(rois[i, box]), hl.f32(rois[i + 2, box]), inputs.size(label, size), bins)
            for i, label, size, bins in zip(
                (1, 2), ("iw", "ih"), roi.size[::-1], roi.bins[::-1], strict=True
            )
        )

    def listed(self, at: hl.Expr) -> hl.Expr:
        return at < hl.i32(self.count[()])

    def image(self, at: hl.Expr) -> hl.Expr:
        return hl.clamp(self.images[at], 0, self.batch - 1)


def roi_pool(roi: RoiPool, inputs: Inputs) -> RoiStages:
    boxes = Boxes(roi, inputs)

    def read(column: hl.Expr, row: hl.Expr) -> hl.Expr:
        return dtypes.widened(inputs["x"][column, row, c, boxes.image(n)], roi.dtype)

    if roi.method == "bilinear":
        tables = (_samples(boxes, boxes.across, "columns"), _samples(boxes, boxes.down, "rows"))
        across, down = _sample(tables[0][x, n], boxes.across), _sample(tables[1][y, n], boxes.down)
        top, bottom = (
            _between(read(across.low, row), read(across.high, row), across.fraction)
            for row in (down.low, down.high)
        )
        value = hl.select(across.inside & down.inside, _between(top, bottom, down.fraction), 0.0)
        result = func("result", HERE, dtypes.rounded(value, roi.dtype))
        return RoiStages((result,), (boxes.count, boxes.images, *tables))

    tables = (_bins(roi, boxes, boxes.across, "columns"), _bins(roi, boxes, boxes.down, "rows"))
    left, right, top, bottom = (
        hl.i32(edges[i]) for edges in (tables[0][x, n], tables[1][y, n]) for i in range(2)
    )
    width = boxes.across.size
    at = domain(ix=width, iy=boxes.down.size)
    for condition in (at.x >= left, at.x < right, at.y >= top, at.y < bottom):
        at.where(condition)

    # An empty bin keeps the value that it starts with.
    empty = (left >= right) | (top >= bottom)
    start = maxima.select_bits(empty, 0.0, -math.inf)
    if not roi.indices:
        best = func("best", HERE, start)
        best[x, y, c, n] = maxima.largest([best[x, y, c, n], read(at.x, at.y)])
        results = [func("result", HERE, dtypes.narrowed(best[x, y, c, n], roi.dtype))]
    else:
        best = func("best", HERE, (start, hl.select(empty, -1, top * width + left)))
        value, index = hl.f32(best[x, y, c, n][0]), hl.i32(best[x, y, c, n][1])
        candidate = (read(at.x, at.y), at.y * width + at.x)
        best[x, y, c, n] = maxima.first_largest([(value, index), candidate])
        results = [
            func("result", HERE, dtypes.narrowed(value, roi.dtype)),
            func("indices", HERE, hl.i64(index)),
        ]
    return RoiStages(tuple(results), (boxes.count, boxes.images, *tables), best, at)


def roi_pool_backward(roi: RoiPool, inputs: Inputs) -> RoiStages:
    """Boxes overlap at will, so this scatters. Each channel takes them in order."""
    boxes, total = Boxes(roi, inputs), hl.Func("total")
    width, height = boxes.across.size, boxes.down.size
    corners = 4 if roi.method == "bilinear" else 1
    at = domain(corner=corners, bin_x=roi.bins[1], bin_y=roi.bins[0], roi=boxes.rows)
    at.where(boxes.listed(at.w))
    there, dy = (at.y, at.z, c, at.w), dtypes.widened(inputs["dy"][HERE], roi.dtype)

    tables: tuple[hl.Func, ...] = ()
    if roi.method == "bilinear":
        tables = (_samples(boxes, boxes.across, "columns"), _samples(boxes, boxes.down, "rows"))
        across = _sample(tables[0][at.y, at.w], boxes.across)
        down = _sample(tables[1][at.z, at.w], boxes.down)
        at.where(across.inside & down.inside)
        (column, wx), (row, wy) = _corner(across, at.x % 2 == 1), _corner(down, at.x >= 2)
        bins = func("bins", HERE, dy)
        place, part = row * width + column, bins[there] * (wx * wy)
    else:
        index, last = dtypes.as_index(inputs["indices"][HERE]), width * height - 1
        clamped = hl.clamp(index, 0, last)
        bins = func("bins", HERE, (clamped, hl.select(clamped == index, dy, 0.0)))
        place, part = hl.unsafe_promise_clamped(hl.i32(bins[there][0]), 0, last), bins[there][1]

    total[c, pixel, n] = hl.f64(0)  # Any number of boxes may meet in one element.
    total[c, place, boxes.image(at.w)] += hl.f64(part)
    result = func("result", HERE, dtypes.rounded(total[c, y * width + x, n], roi.dtype))
    return RoiStages((result,), (boxes.count, boxes.images, *tables), total, at, bins)


def _bins(roi: RoiPool, boxes: Boxes, side: Side, name: str) -> hl.Func:
    """Tabulate where each bin starts and ends. A box past the end of the list has empty bins."""

    def nearest(coordinate: hl.Expr) -> hl.Expr:
        scaled = hl.f64(hl.clamp(coordinate * hl.f32(roi.spatial_scale), -LARGEST, LARGEST))
        return hl.trunc(scaled + hl.select(scaled < 0, hl.f64(-0.5), hl.f64(0.5)))

    first = nearest(side.first)
    last = hl.max(nearest(side.last), first)

    def edge(i: hl.Expr, direction: str) -> hl.Expr:
        whole = hl.floor if direction == "down" else hl.ceil
        if roi.edges == "float":
            step = hl.f32(hl.min(last - first + 1, LARGEST)) / hl.f32(side.bins)
            found = first + hl.f64(whole(hl.min(hl.f32(i) * step, LARGEST)))
        else:
            # This is first + i * length / bins. Both products are exact in float64, and so is
            # their sum wherever it is near the image, however large the box.
            weighted = first * hl.f64(side.bins - i) + last * hl.f64(i) + hl.f64(i)
            found = whole(weighted / hl.f64(side.bins))
        return hl.i32(hl.strict_float(hl.clamp(found, hl.f64(0), hl.f64(side.size))))

    table = hl.Func(name)
    table[p, box] = (edge(p, "down"), hl.select(boxes.listed(box), edge(p + 1, "up"), 0))
    return table


def _samples(boxes: Boxes, side: Side, name: str) -> hl.Func:
    """Tabulate the element before each sample, or -1 outside, and how far past it that is."""
    top = hl.f32(side.size - 1)
    if side.bins == 1:
        position = (side.first + side.last) * top / 2
    else:
        step = (side.last - side.first) * top / (side.bins - 1)
        position = hl.select(p == side.bins - 1, side.last * top, p * step + side.first * top)
    inside = hl.strict_float((position >= 0) & (position <= top) & ~hl.is_nan(position))
    inside &= boxes.listed(box)
    position = hl.select(inside, hl.strict_float(position), -1.0)
    table = hl.Func(name)
    table[p, box] = (hl.i32(position), hl.strict_float(position - hl.floor(position)))
    return table


def _sample(entry: hl.FuncRef, side: Side) -> Sample:
    low, fraction = hl.i32(entry[0]), hl.f32(entry[1])
    ends = (hl.clamp(i, 0, side.size - 1) for i in (low, low + hl.i32(fraction > 0)))
    return Sample(next(ends), next(ends), fraction, low >= 0)


def _between(low: hl.Expr, high: hl.Expr, fraction: hl.Expr) -> hl.Expr:
    return low + (high - low) * fraction


def _corner(sample: Sample, high: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
    """Return one of a sample's two elements, and its weight."""
    weight = hl.select(high, sample.fraction, 1 - sample.fraction)
    return hl.select(high, sample.high, sample.low), weight
