"""The loop nest of taking items: check the indices, and then write the result in order."""

from hlprims.algorithms.take import TakeStages, take
from hlprims.problems.take import Take
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import vector_axis
from hlprims.schedules.loops import Output
from hlprims.schedules.streams import Loops
from hlprims.schedules.take.knobs import TakeSchedule
from hlprims.schedules.targets import Target


def nest(
    stages: TakeStages, outputs: list[Output], knobs: TakeSchedule, problem: Take, target: Target
) -> None:
    stages.places.compute_root()
    out = Loops.of(outputs[0], problem)
    first = out.along(vector_axis(outputs[0].tensor, problem.dynamic))
    out.gather(knobs.elements // out.vectorize(first, target.lanes))
    out.parallelize()


DEFINITION = Definition(take, nest)
