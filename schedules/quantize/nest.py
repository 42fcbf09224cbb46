"""The loop nest of quantisation: a pass for the range, if it is sought, and one for the bytes."""

import halide as hl

from hlprims.algorithms.base import c
from hlprims.algorithms.quantize import QuantizeStages, quantize
from hlprims.problems.quantize import Quantize
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import GUARD, Output
from hlprims.schedules.quantize.knobs import QuantizeSchedule
from hlprims.schedules.targets import Target


def nest(
    stages: QuantizeStages,
    outputs: list[Output],
    knobs: QuantizeSchedule,
    problem: Quantize,
    target: Target,
) -> None:
    out, (lane, vector) = outputs[0], hl.vars("lane vector")
    first, *others = out.func.args()
    # A vector of bytes is filled from four of floats.
    out.func.split(first, first, lane, out.channel_block or 4 * target.lanes, GUARD).vectorize(lane)
    if out.channel_block:
        inner, (first, *others) = [lane, first], others
    else:
        inner = [lane]
    out.func.split(first, first, vector, knobs.run, GUARD)
    loops.parallelize(out.func, [*inner, vector], [first, *others])
    if not (stages.ends and stages.parameters):
        return

    stages.parameters.compute_root()
    update, (along, *rest) = stages.ends.compute_root().update(), stages.ends.rvars()
    if problem.source.layout == "channels_last":
        update.reorder(c, along, *rest).vectorize(c, target.lanes, GUARD)
        return
    within = hl.RVar("within")
    lanes = update.split(along, along, within, 4 * target.lanes, GUARD).rfactor(within, lane)
    lanes.compute_at(stages.ends, hl.Var.outermost() if problem.axis is None else c)
    lanes.vectorize(lane).update().vectorize(lane)


DEFINITION = Definition(quantize, nest)
