"""The loop nest of sampling maps at any points.

parallel for each task: some points of one group
    work out their taps, a vector of points at a time
    for each point and vector of channels, or for plain maps each channel and vector of points
        add up the taps
"""

import halide as hl

from hlprims.algorithms.base import c, g, n
from hlprims.algorithms.grid_sample import GridSampleStages, grid_sample, p
from hlprims.problems.grid_sample import GridSample
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.grid_sample.knobs import GridSampleSchedule
from hlprims.schedules.loops import GUARD, SHIFT, Output
from hlprims.schedules.targets import Target

lane, some_points = hl.vars("lane some_points")


def nest(
    stages: GridSampleStages,
    outputs: list[Output],
    knobs: GridSampleSchedule,
    problem: GridSample,
    target: Target,
) -> None:
    out = outputs[0].func.split(p, some_points, p, knobs.points, GUARD)
    if problem.layout == "plain":
        out.split(p, p, lane, target.lanes, GUARD).vectorize(lane)
        loops.parallelize(out, [lane, p, c], [some_points, g, n])
    else:
        out.split(c, c, lane, min(target.lanes, problem.channels), SHIFT).vectorize(lane)
        loops.parallelize(out, [lane, c, p], [some_points, g, n])
    for table in stages.taps:
        table.compute_at(out, loops.task).vectorize(p, target.lanes, GUARD)


DEFINITION = Definition(grid_sample, nest)
