"""The loop nest of max pooling's gradient as a scatter.

parallel for each task: an image and a few of its channels
    clear their sums
    for each row of outputs
        turn its indices into places, in vectors
        add each gradient at its place
    round and store the sums
"""

import halide as hl

from hlprims.algorithms.base import c, n, x, y, z
from hlprims.algorithms.forms.scatter import ScatterStages, max_pool_backward, place
from hlprims.problems.pool import MaxPoolBackward
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import GUARD, SHIFT, Output
from hlprims.schedules.pool.scatter import ScatterSchedule
from hlprims.schedules.targets import Target

ROW = 256
"""The outputs whose places are found at a time, and stay in L1."""


def nest(
    stages: ScatterStages,
    outputs: list[Output],
    knobs: ScatterSchedule,
    pool: MaxPoolBackward,
    target: Target,
) -> None:
    (out,), at, span, run = outputs, stages.outputs, hl.Var("span"), hl.RVar("run")
    channels = out.channel_block or min(knobs.channels, pool.channels)
    if out.channel_block:
        span = out.digits[c.name()][1]
    else:
        out.func.split(c, span, c, channels, SHIFT)
    total = stages.total.compute_at(out.func, loops.task)
    update = total.update().split(at.x, run, at.x, ROW, GUARD).reorder(c, at.x, run, at.y, at.z)
    places = stages.places.compute_at(total, run)
    if pool.layout == "plain":
        loops.parallelize(out.func, [x, y, z, c], [span, n])
        for func, axis in ((out.func, x), (places, x), (total, place)):
            func.vectorize(axis, target.lanes, GUARD)
    else:
        loops.parallelize(out.func, [c, x, y, z], [span, n])
        total.reorder_storage(c, place).reorder(c, place)
        places.reorder_storage(c, x).reorder(c, x)
        for func in (out.func, places, total):
            func.vectorize(c, min(target.lanes, channels), GUARD)
    update.unroll(c, channels, GUARD)


DEFINITION = Definition(max_pool_backward, nest)
