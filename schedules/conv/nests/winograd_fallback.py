"""The loop nests that find a band's unsafe tiles, and compute them directly.

for each pixel of the band: its peak over the channels
for each tile: compare the peaks

after the products, for each unsafe tile, vector of output channels and block of input channels
    copy the patch, and recover the taps
    for each tap and input channel: a few rows of outputs, in registers
"""

import halide as hl

from hlprims.algorithms.base import c, x, y
from hlprims.algorithms.conv_weights import i
from hlprims.algorithms.forms.tiling import a, b, t
from hlprims.algorithms.forms.winograd_fallback import Fallback, Screen
from hlprims.schedules import loops
from hlprims.schedules.conv.winograd import WinogradSchedule
from hlprims.schedules.knobs import largest_divisor
from hlprims.schedules.loops import GUARD, ROUND_UP
from hlprims.schedules.targets import Target

lane, vector, row = hl.vars("lane vector row")


def screen(stages: Screen, band: hl.LoopLevel, lanes: int, is_shared: bool) -> None:
    """`lanes` channels of the input load as one vector."""
    peak, within = stages.peak.compute_at(band).never_partition_all(), hl.RVar("within")
    peak.update().split(stages.channels.x, stages.channels.x, within, lanes, GUARD)
    by_lane = peak.update().rfactor(within, lane).compute_at(peak, x).vectorize(lane)
    by_lane.update().reorder(lane, stages.channels.x).vectorize(lane)
    by_lane.update().unroll(stages.channels.x, 4, GUARD)
    peak.update().atomic().vectorize(within).never_partition([y])
    if is_shared:
        # In a parallel loop of its own, the atomic step above would take a lock at every pixel.
        rows = peak.in_().compute_at(band).vectorize(x, lanes, GUARD).never_partition_all()
        peak.compute_at(rows.parallel(y), y)

    stages.is_unsafe.compute_at(band).never_partition_all()
    for extreme, grid in ((stages.largest, stages.points), (stages.least, stages.outputs)):
        by_column = extreme.compute_at(stages.is_unsafe, t).update().rfactor(grid.x, lane)
        by_column.compute_at(stages.is_unsafe, t).vectorize(lane)
        by_column.update().reorder(lane, grid.y).vectorize(lane).unroll(grid.y)
        extreme.update().atomic().vectorize(grid.x)


def direct(
    stages: Fallback,
    product: hl.Func,
    lanes: int,
    is_parallel: bool,
    knobs: WinogradSchedule,
    target: Target,
) -> None:
    """This is seldom run, so little of it is unrolled."""
    outputs, terms = stages.outputs, stages.terms
    store = product.update(product.num_update_definitions() - 1).never_partition_all()
    store.split(c, vector, lane, target.lanes, ROUND_UP).vectorize(lane)
    store.reorder(lane, outputs.x, outputs.y, t, vector)
    if is_parallel:
        store.parallel(vector)

    # Halide skips a stage whose only reader is under a condition that is known by then.
    sums, accumulator = stages.sums.compute_at(product, t), stages.accumulator
    sums.update().reorder(c, a, b, stages.blocks.x).never_partition_all()
    block = hl.LoopLevel(sums, stages.blocks.x)
    for stage in (sums, sums.update(), accumulator, accumulator.update()):
        stage.vectorize(c, target.lanes)

    rows = largest_divisor(knobs.height, (target.registers - 2) // knobs.width)
    sums.update().split(b, b, row, rows)
    accumulator.compute_at(sums, b).update().reorder(c, a, b, terms.y, terms.x, terms.z)
    accumulator.update().unroll(terms.y)
    for stage in (accumulator, accumulator.update()):
        loops.unroll(stage.never_partition_all(), a, b)

    pixels = stages.pixels.compute_at(block).bound_storage(c, knobs.depth)
    pixels.vectorize(c, lanes, GUARD).never_partition_all()
    (width, height), half = stages.weights.size, stages.weights.half
    taps = stages.weights.whole.bound(a, 0, width).bound(b, 0, height)
    taps.compute_at(block).bound_storage(i, knobs.depth).reorder_storage(c, i)
    for stage in (taps, half.compute_at(taps, i).bound(b, 0, height).reorder(c, b, a)):
        loops.unroll(stage.vectorize(c, target.lanes).never_partition_all(), a, b)
