"""The loop nests of pooling as its formula stands."""

import halide as hl

from hlprims.algorithms import pool as formulas
from hlprims.algorithms.base import Inputs, c, n, x, y, z
from hlprims.algorithms.forms.pooling import Pooling, pooling
from hlprims.algorithms.pool import PoolStages
from hlprims.problems.pool import MaxPool, Pool
from hlprims.problems.tensor import ceil_div
from hlprims.schedules import loops
from hlprims.schedules.definition import AnyDefinition, Definition
from hlprims.schedules.loops import GUARD, SHIFT, Output
from hlprims.schedules.pool.direct import DirectPoolSchedule
from hlprims.schedules.targets import Target

lane, each_pass, c_block, pixel, x_tile = hl.vars("lane pass c_block pixel x_tile")


def read(inputs: Inputs, knobs: DirectPoolSchedule, pool: Pool, target: Target) -> Pooling:
    return pooling(inputs, pool)


def forward(
    stages: PoolStages, outputs: list[Output], knobs: DirectPoolSchedule, pool: Pool, target: Target
) -> None:
    """Keep one row of results in registers.

    parallel for each image, block of channels and row
        for each tile of pixels, and vector of the block
            for each row of the window that is not on padding
                kw x pixels maxima or sums, less those on padding
            divide, and store
    """
    lanes, passes = knobs.block(pool, target)
    for out in outputs:
        blocks = _split_channels(out, lanes, passes)
        out.func.split(x, x_tile, pixel, knobs.pixels, GUARD).unroll(pixel).unroll(each_pass)
        inner = [lane, pixel, each_pass, x_tile]
        if len(outputs) == 1:
            loops.parallelize(out.func, inner, [y, z, blocks, n])
        else:
            # Halide cannot bound what two outputs share under a fused loop.
            out.func.reorder(*inner, z, y, blocks, n).parallel(y).parallel(blocks).parallel(n)
        loops.separate_ends(out.func, x_tile, _tiles(knobs, pool))
    for out in outputs[1:]:
        out.func.compute_with(outputs[0].func, each_pass)

    best = stages.accumulator.compute_at(outputs[0].func, each_pass)
    best.reorder_storage(c, x, y, z, n).bound_extent(c, lanes).bound_storage(x, knobs.pixels)
    for stage in (best, best.update()):
        stage.split(x, x, pixel, knobs.pixels, GUARD).never_partition_all()
        stage.reorder(c, pixel, x).vectorize(c).unroll(pixel)
    kx, ky, kz = loops.axes_of(stages.taps)
    update = best.update().reorder(c, pixel, kx, ky, kz, x)
    if knobs.unroll_columns:
        update.unroll(kx)


def backward(
    stages: PoolStages, outputs: list[Output], knobs: DirectPoolSchedule, pool: Pool, target: Target
) -> None:
    """Keep one row of gradients in registers, and add them to a block's sums in memory.

    parallel for each image and block of channels
        clear the sums
        for each row, tile of pixels, and vector of the block
            load the tile's gradients, and divide
            for each row of the window that is not on padding
                kw x pixels additions to the sums, less those on padding
        round and store the sums
    """
    assert stages.gradients
    (out,), (lanes, passes) = outputs, knobs.block(pool, target)
    blocks = _split_channels(out, lanes, passes)
    loops.parallelize(out.func, [lane, each_pass, x, y, z], [blocks, n])

    dx = stages.accumulator.compute_at(out.func, loops.task)
    dx.reorder_storage(c, x, y, z, n).bound_extent(c, lanes * passes).reorder(c, x)
    for stage in (dx, dx.update()):
        stage.split(c, each_pass, lane, lanes).vectorize(lane).never_partition_all()
    (kx, ky, kz, ox, oy, oz), column = loops.axes_of(stages.taps), hl.RVar("column")
    update = dx.update().split(ox, ox, column, knobs.pixels, GUARD).unroll(column)
    update.reorder(lane, column, kx, ky, kz, each_pass, ox, oy, oz)
    loops.separate_ends(update, ox, _tiles(knobs, pool))
    if knobs.unroll_columns:
        update.unroll(kx)

    dy = stages.gradients.compute_at(dx, each_pass).reorder_storage(c, x, y, z, n)
    dy.bound_extent(c, lanes).bound_storage(x, knobs.pixels).never_partition_all()
    dy.split(x, x, pixel, knobs.pixels, GUARD).reorder(c, pixel, x).vectorize(c).unroll(pixel)


def _split_channels(out: Output, lanes: int, passes: int) -> hl.Var:
    """Make the loops `lane` and `pass` within a block of channels, and return that over blocks."""
    func = out.func.never_partition_all()
    if not out.channel_block:
        # The last block overlaps the one before, so that every vector is whole.
        func.split(c, c_block, c, lanes * passes, SHIFT)
    func.split(c, each_pass, lane, lanes).vectorize(lane)
    return out.digits[c.name()][1] if out.channel_block else c_block


def _tiles(knobs: DirectPoolSchedule, pool: Pool) -> int | None:
    return None if "ow" in pool.dynamic else ceil_div(pool.window[-1].out, knobs.pixels)


def definition(pool: Pool) -> AnyDefinition:
    if not isinstance(pool, MaxPool):
        average = formulas.avg_pool_backward if pool.backward else formulas.avg_pool
        return Definition(average, backward if pool.backward else forward, read)
    if pool.backward:
        return Definition(formulas.max_pool_backward, backward, read)
    maximum = formulas.max_pool_with_indices if pool.indices else formulas.max_pool
    return Definition(maximum, forward, read)
