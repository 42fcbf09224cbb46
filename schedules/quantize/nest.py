"""The loop nest of quantisation: a pass for the range, if it is sought, and one for the bytes."""

import halide as hl

from hlprims.algorithms.base import c
from hlprims.algorithms.quantize import QuantizeStages, quantize
from hlprims.problems.quantize import Quantize
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_ELEMENTS
from hlprims.schedules.loops import GUARD, Cut, Output
from hlprims.schedules.quantize.knobs import QuantizeSchedule
from hlprims.schedules.targets import Target


def nest(
    stages: QuantizeStages,
    outputs: list[Output],
    knobs: QuantizeSchedule,
    problem: Quantize,
    target: Target,
) -> None:
    out, lane = outputs[0], hl.Var("lane")
    first, *others = out.func.args()
    # A vector of bytes is filled from four of floats.
    out.func.split(first, first, lane, out.channel_block or 4 * target.lanes, GUARD).vectorize(lane)
    if out.channel_block:
        inner, (first, *others) = [lane, first], others
    else:
        inner = [lane]
    axis = out.tensor.digits[-2 if out.channel_block else -1].axis
    extent = out.extent(axis, 1 if out.channel_block else 4 * target.lanes)
    cut = Cut(first, extent, knobs.run, TASK_ELEMENTS // (8 * target.lanes))
    rows = out.count(*(other for other in range(3) if other != axis))
    (bands,) = loops.split_tasks(out.func, [cut], out.threads, rows)
    loops.parallelize(out.func, [*inner, first], [*bands, *others])
    if not (stages.ends and stages.parameters):
        return

    stages.parameters.compute_root()
    update, (along, *rest) = stages.ends.compute_root().update(), stages.ends.rvars()
    if problem.source.layout == "channels_last":
        update.reorder(c, along, *rest).vectorize(c, target.lanes, GUARD)
        return
    ends, within, level = stages.ends, hl.RVar("within"), c
    if problem.axis is None:
        # Each task finds the ends of a stretch, which are then compared in turn.
        stretch, level = hl.RVar("stretch"), hl.Var("part")
        ends = update.split(along, stretch, along, TASK_ELEMENTS, GUARD).rfactor(stretch, level)
        update = ends.compute_root().update().reorder(along, *rest, level)
    lanes = update.split(along, along, within, 4 * target.lanes, GUARD).rfactor(within, lane)
    lanes.compute_at(ends, level).vectorize(lane).update().vectorize(lane)
    ends.update().parallel(level)


DEFINITION = Definition(quantize, nest)
