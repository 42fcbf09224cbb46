"""The loop nest of resampling: the tables first, and then the output in the order of its memory."""

from hlprims.algorithms.base import x
from hlprims.algorithms.resize import ResizeStages, p, resize
from hlprims.problems.resize import Resize
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import vector_axis
from hlprims.schedules.loops import GUARD, Output, loaded_lanes
from hlprims.schedules.resize.knobs import ResizeSchedule
from hlprims.schedules.streams import Loops
from hlprims.schedules.targets import Target


def nest(
    stages: ResizeStages,
    outputs: list[Output],
    knobs: ResizeSchedule,
    problem: Resize,
    target: Target,
) -> None:
    out = Loops.of(outputs[0], problem)
    first, lanes = out.along(vector_axis(problem.y, problem.dynamic)), knobs.vectors * target.lanes
    for table in stages.tables:
        table.compute_root()
        if first.axis > 1:
            table.align_extent(p, loaded_lanes(min(first.extent, lanes)))
    if not (stages.rows and knobs.store_rows and problem.y.layout == "plain" and first.axis == 4):
        out.gather(knobs.elements // out.vectorize(first, lanes))
        out.parallelize()
        return

    out.vectorize(first, lanes)
    out.inner.append(out.outer.pop(0).var)
    row = out.take(out.outer[0], 1)
    out.gather(knobs.elements // problem.y.shape[-1])
    out.parallelize()
    stages.rows.compute_at(out.func, row).vectorize(x, target.lanes, GUARD)


DEFINITION = Definition(resize, nest)
