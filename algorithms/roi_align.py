"""RoIAlign: each bin is the mean of a grid of bilinear samples, as in torchvision.

total[x, y, c, n] += bilinear(source, first + sample * step) / samples

ONNX's "max" takes the largest of all the samples' weighted neighbours instead.
"""

import math
from typing import NamedTuple

import halide as hl

from hlprims.algorithms.base import Inputs, c, domain, func, n, sum_of, x, y
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.algorithms.forms.boxes import HERE, Boxes, Side, box, p
from hlprims.algorithms.roi import RoiStages
from hlprims.problems.roi import RoiAlign

FEW_SAMPLES = 256
"""The most in a bin that float32 adds up. It may have one for each element of the image."""


def roi_align(roi: RoiAlign, inputs: Inputs) -> RoiStages:
    boxes = Boxes(roi, inputs)
    sides = boxes.across, boxes.down
    tables = [func("grid", (p, box), tuple(_grid(roi, boxes, side))) for side in sides]
    across, down = (
        Grid(*(table[at, n][i] for i in range(4))) for table, at in zip(tables, (x, y), strict=True)
    )

    def terms() -> tuple[hl.RDom, hl.Expr, list[hl.Expr]]:
        """Return the samples, whether one is near enough to count, and its weighted neighbours."""
        sample = domain(sample_x=_most(roi, sides[0]), sample_y=_most(roi, sides[1]))
        sample.where(sample.x < hl.i32(across.count))
        sample.where(sample.y < hl.i32(down.count))
        is_across, columns = _neighbours(across, sample.x, boxes.across)
        is_down, rows = _neighbours(down, sample.y, boxes.down)
        neighbours = [
            boxes.source(column, row) * (left * upper)
            for row, upper in rows
            for column, left in columns
        ]
        return sample, is_across & is_down, neighbours

    def finished(total: hl.Func, sample: hl.RDom) -> RoiStages:
        result = func("result", HERE, dtypes.rounded(total[HERE], roi.dtype))
        return RoiStages((result,), (*boxes.tables, *tables), total, sample)

    if roi.method == "max":
        sample, is_near, neighbours = terms()
        is_empty = hl.min(hl.i32(across.count), hl.i32(down.count)) < 1
        best = func("total", HERE, maxima.select_bits(is_empty, 0.0, -math.inf))
        value = maxima.select_bits(is_near, maxima.largest(neighbours), 0.0)
        best[HERE] = maxima.largest([best[HERE], value])
        return finished(best, sample)

    def samples() -> tuple[hl.RDom, hl.Expr]:
        sample, is_near, neighbours = terms()
        sample.where(is_near)
        return sample, sum_of(neighbours)

    total, (sample, value) = func("total", HERE, 0.0), samples()
    may_be_large = not 0 < roi.sampling_ratio**2 <= FEW_SAMPLES
    is_large = hl.i64(across.count) * hl.i64(down.count) > FEW_SAMPLES
    if may_be_large:
        sample.where(~is_large)
    total[HERE] += value
    if may_be_large:
        large, once = func("large", HERE, hl.f64(0)), hl.RDom([(0, 1)], "once")
        large[HERE] += hl.f64(samples()[1])
        once.where(is_large)
        total[HERE] += hl.f32(large[x + once.x, y, c, n])
    return finished(total, sample)


class Grid(NamedTuple):
    """A bin's samples along one axis, without most of those that lie far outside the image."""

    first: hl.Expr
    step: hl.Expr
    count: hl.Expr
    share: hl.Expr
    """One over all of them, or 1 for a maximum."""


def _most(roi: RoiAlign, side: Side) -> hl.Expr:
    """Samples that follow from a bin's length lie over half an element apart."""
    return roi.sampling_ratio or 2 * side.size + 6


def _grid(roi: RoiAlign, boxes: Boxes, side: Side) -> Grid:
    scale, offset = hl.f64(hl.f32(roi.spatial_scale)), hl.f64(0.5 * roi.aligned)
    start, end = (hl.f64(corner) * scale - offset for corner in (side.first, side.last))
    length = (end - start if roi.aligned else hl.max(end - start, 1)) / side.bins
    count = hl.f64(roi.sampling_ratio) if roi.sampling_ratio else hl.max(hl.ceil(length), 0)
    step = length / hl.max(count, 1)
    first = start + hl.f64(p) * length + step / 2
    # However large the box, only those near the image are visited. A maximum must also meet one
    # that lies outside, since those count as 0.
    before = -1 - first - step * int(roi.method == "max")
    skipped = (
        hl.f64(0)
        if roi.sampling_ratio
        else hl.select(count > 1, hl.clamp(hl.floor(before / step), 0, count), 0)
    )
    visited = hl.select(boxes.listed(box), hl.min(count - skipped, hl.f64(_most(roi, side))), 0)
    share = hl.f32(1 if roi.method == "max" else 1 / hl.max(count, 1))
    values = first + skipped * step, step, hl.i32(visited), share
    return Grid(*map(hl.strict_float, values))


def _neighbours(
    grid: Grid, number: hl.Expr, side: Side
) -> tuple[hl.Expr, list[tuple[hl.Expr, hl.Expr]]]:
    """Return whether a sample is at most one element outside, and its two with their weights."""
    position = hl.strict_float(hl.f64(grid.first) + hl.f64(number) * hl.f64(grid.step))
    is_near = (position >= -1) & (position <= hl.f64(side.size))
    within = hl.clamp(position, hl.f64(0), hl.f64(side.size - 1))
    low = hl.clamp(hl.i32(within), 0, side.size - 1)
    far = hl.f32(within - hl.f64(low)) * grid.share
    return is_near, [(low, grid.share - far), (hl.min(low + 1, side.size - 1), far)]
