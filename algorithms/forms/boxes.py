"""The boxes of ROI pooling.

Each box is first checked, and turned into tables of positions. Whatever a table or an index holds,
it is clamped where it is used, so none leads out of bounds.
"""

from typing import NamedTuple

import halide as hl
import numpy as np

from hlprims.algorithms.base import Inputs, Size, c, domain, func, n, x, y
from hlprims.algorithms.forms import dtypes
from hlprims.problems.roi import END_OF_LIST, RoiPool

HERE = (x, y, c, n)
LARGEST = float(np.finfo(np.float32).max)
EXPONENT = 0x7F800000
"""The bits of a float32 that are all set in an infinity or a NaN."""

box, p, pixel = hl.vars("box p pixel")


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

    def between(self, low: hl.Expr, high: hl.Expr) -> hl.Expr:
        """Interpolate between the values of the two elements."""
        return low + (high - low) * self.fraction

    def end(self, is_high: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """Return one of the two elements, and its weight."""
        weight = hl.select(is_high, self.fraction, 1 - self.fraction)
        return hl.select(is_high, self.high, self.low), weight


class Boxes:
    """The list of boxes, which may end early."""

    def __init__(self, roi: RoiPool, inputs: Inputs) -> None:
        self._roi, self._inputs = roi, inputs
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
        complaint = hl.Expr("is no image, or a corner is not finite, in row"), box
        is_valid = hl.strict_float(is_valid) | ~self.listed(box)
        self.images = func("images", [box], hl.require(is_valid, hl.i32(image), *complaint))
        self.across, self.down = (
            Side(hl.f32(rois[i, box]), hl.f32(rois[i + 2, box]), inputs.size(label, size), bins)
            for i, label, size, bins in zip(
                (1, 2), ("iw", "ih"), roi.size[::-1], roi.bins[::-1], strict=True
            )
        )
        self.width, self.height = self.across.size, self.down.size
        self.tables: tuple[hl.Func, ...] = (self.count, self.images)
        """Those that have been made so far."""

    def listed(self, at: hl.Expr) -> hl.Expr:
        return at < hl.i32(self.count[()])

    def image(self, at: hl.Expr) -> hl.Expr:
        return hl.clamp(self.images[at], 0, self.batch - 1)

    def source(self, column: hl.Expr, row: hl.Expr) -> hl.Expr:
        """Return an element in channel `c` of the image that box `n` lies on."""
        return dtypes.widened(self._inputs["x"][column, row, c, self.image(n)], self._roi.dtype)

    def edges(self) -> list[hl.Expr]:
        """Return the left, right, top and bottom of bin `[x, y]` of box `n`."""
        columns = _bins(self._roi, self, self.across, "columns")
        rows = _bins(self._roi, self, self.down, "rows")
        self.tables += (columns, rows)
        return [hl.i32(ends[i]) for ends in (columns[x, n], rows[y, n]) for i in range(2)]

    def samples(self, bin_x: hl.Expr, bin_y: hl.Expr, number: hl.Expr) -> tuple[Sample, Sample]:
        """Return the column and the row at which a box's bin is sampled."""
        columns, rows = _samples(self, self.across, "columns"), _samples(self, self.down, "rows")
        self.tables += (columns, rows)
        return _sample(columns[bin_x, number], self.across), _sample(rows[bin_y, number], self.down)

    def all_bins(self, corners: int) -> hl.RDom:
        """Return a domain over the elements that a bin was made from, the bins and the boxes."""
        height, width = self._roi.bins
        bins = domain(corner=corners, bin_x=width, bin_y=height, roi=self.rows)
        bins.where(self.listed(bins.w))
        return bins

    def scatter(self, bins: hl.RDom, place: hl.Expr, gradient: hl.Expr) -> tuple[hl.Func, hl.Func]:
        """Add each of `all_bins` to a place in its image, in order. Return the sums and `dx`."""
        total = hl.Func("total")
        total[c, pixel, n] = hl.f64(0)  # Any number of boxes may meet in one element.
        total[c, place, self.image(bins.w)] += hl.f64(gradient)
        dx = dtypes.rounded(total[c, y * self.width + x, n], self._roi.dtype)
        return total, func("result", HERE, dx)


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
