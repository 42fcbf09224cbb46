"""RoIAlign: each bin is the mean of a grid of bilinear samples, as in torchvision.

total[x, y, c, n] += bilinear(source, first + sample * step) / samples
"""

from typing import NamedTuple

import halide as hl

from hlprims.algorithms.base import Inputs, c, domain, func, n, sum_of, x, y
from hlprims.algorithms.forms import dtypes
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

    def samples() -> tuple[hl.RDom, hl.Expr]:
        sample = domain(sample_x=_most(roi, sides[0]), sample_y=_most(roi, sides[1]))
        sample.where(sample.x < hl.i32(across.count))
        sample.where(sample.y < hl.i32(down.count))
        columns = _neighbours(across, sample.x, boxes.across, sample)
        rows = _neighbours(down, sample.y, boxes.down, sample)
        return sample, sum_of(
            boxes.source(column, row) * (left * upper)
            for row, upper in rows
            for column, left in columns
        )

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
    result = func("result", HERE, dtypes.rounded(total[HERE], roi.dtype))
    return RoiStages((result,), (*boxes.tables, *tables), total, sample)


class Grid(NamedTuple):
    """A bin's samples along one axis, without most of those that lie far outside the image."""

    first: hl.Expr
    step: hl.Expr
    count: hl.Expr
    share: hl.Expr
    """One over all of them."""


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
    # However large the box, only those near the image are visited.
    skipped = (
        hl.f64(0)
        if roi.sampling_ratio
        else hl.select(count > 1, hl.clamp(hl.floor((-1 - first) / step), 0, count), 0)
    )
    visited = hl.select(boxes.listed(box), hl.min(count - skipped, hl.f64(_most(roi, side))), 0)
    values = first + skipped * step, step, hl.i32(visited), hl.f32(1 / hl.max(count, 1))
    return Grid(*map(hl.strict_float, values))


def _neighbours(
    grid: Grid, number: hl.Expr, side: Side, samples: hl.RDom
) -> list[tuple[hl.Expr, hl.Expr]]:
    """Return a sample's two elements with their weights. It counts up to one element outside."""
    position = hl.strict_float(hl.f64(grid.first) + hl.f64(number) * hl.f64(grid.step))
    samples.where((position >= -1) & (position <= hl.f64(side.size)))
    within = hl.clamp(position, hl.f64(0), hl.f64(side.size - 1))
    low = hl.clamp(hl.i32(within), 0, side.size - 1)
    far = hl.f32(within - hl.f64(low)) * grid.share
    return [(low, grid.share - far), (hl.min(low + 1, side.size - 1), far)]
