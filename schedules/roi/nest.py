"""The loop nests of ROI pooling, for every target and layout."""

import halide as hl

from hlprims.algorithms import roi as formulas
from hlprims.algorithms.base import c, n, x, y
from hlprims.algorithms.roi import RoiStages
from hlprims.algorithms.roi_align import roi_align
from hlprims.problems.roi import RoiPool
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import GUARD, Output
from hlprims.schedules.roi.knobs import RoiSchedule
from hlprims.schedules.targets import Target

lane, half, vector, c_span, some_boxes = hl.vars("lane half vector c_span some_boxes")


def forward(
    stages: RoiStages, outputs: list[Output], knobs: RoiSchedule, roi: RoiPool, target: Target
) -> None:
    """Reduce a tile of channels in registers.

    parallel for each task: some boxes by a span of channels
        for each box, bin, and tile of channels
            for each element of the bin
                one maximum for each vector
    """
    lanes, channels = knobs.lanes(roi, target), knobs.channels(roi, target)
    for table in stages.tables:
        table.compute_root()
    for out in outputs:
        tile, c_tile = loops.tile_channels(out, channels, lanes)
        out.func.split(c_tile, c_span, c_tile, knobs.span, GUARD)
        out.func.split(n, some_boxes, n, knobs.boxes, GUARD)
        loops.unroll(out.func, *tile[1:])
        inner = [*tile, c_tile, x, y, n]
        if len(outputs) == 1:
            loops.parallelize(out.func, inner, [some_boxes, c_span])
        else:
            # Halide cannot bound what two outputs share under a fused loop.
            out.func.reorder(*inner, some_boxes, c_span).parallel(some_boxes)
    for out in outputs[1:]:
        out.func.compute_with(outputs[0].func, c_tile)

    if stages.accumulator and stages.visits:
        best = stages.accumulator.compute_at(outputs[0].func, c_tile).bound_extent(c, channels)
        for stage in (best, *map(best.update, range(best.num_update_definitions()))):
            stage.split(c, vector, lane, lanes).split(vector, vector, half, knobs.passes)
            loops.unroll(stage.vectorize(lane), half, vector)
        best.update().reorder(lane, vector, stages.visits.x, stages.visits.y, half)


def backward(
    stages: RoiStages, outputs: list[Output], knobs: RoiSchedule, roi: RoiPool, target: Target
) -> None:
    """Give each task some channels of every image, so that no two add to one element.

    parallel for each task: a span of channels
        for each box
            fetch its maxima and gradients, in a loop so short that many misses overlap
            add each bin's to the float64 sums
        round and store them
    """
    assert stages.accumulator and stages.visits and stages.bins
    (out,), at = outputs, stages.visits
    lanes, channels = knobs.lanes(roi, target), knobs.channels(roi, target) * knobs.span
    for table in stages.tables:
        table.compute_root()
    tile, c_tile = loops.tile_channels(out, channels, lanes)
    loops.parallelize(out.func, [*tile, x, y, n], [c_tile])

    total = stages.accumulator.compute_at(out.func, loops.task)
    total.split(c, vector, lane, out.channel_block or lanes, loops.FILL).vectorize(lane)
    update = total.update().split(c, vector, lane, lanes, GUARD)
    update.reorder(lane, vector, at.x, at.y, at.z, at.w).unroll(at.x)
    if roi.method == "bilinear":
        update.vectorize(lane)
        return
    bins = stages.bins.compute_at(total, at.w)
    if roi.layout == "plain":
        bins.vectorize(x, min(roi.bins[1], target.lanes), GUARD)
    else:
        bins.reorder_storage(c, x, y).reorder(c, x, y).vectorize(c, lanes, GUARD)


FORWARD = {
    "max": Definition(formulas.maximum, forward),
    "bilinear": Definition(formulas.bilinear, forward),
}
BACKWARD = {
    "max": Definition(formulas.maximum_backward, backward),
    "bilinear": Definition(formulas.bilinear_backward, backward),
}
ALIGN = Definition(roi_align, forward)
