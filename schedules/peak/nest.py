"""Keeps every chain of multiply-adds in a register."""

from hlprims.algorithms.base import x
from hlprims.algorithms.peak import PeakStages, peak
from hlprims.problems.peak import Peak
from hlprims.schedules.definition import Definition
from hlprims.schedules.loops import Output
from hlprims.schedules.peak.knobs import PeakSchedule
from hlprims.schedules.targets import Target


def nest(
    stages: PeakStages, outputs: list[Output], knobs: PeakSchedule, problem: Peak, target: Target
) -> None:
    lanes = target.lanes * 4 // outputs[0].tensor.numpy_dtype.itemsize
    update = stages.chain.compute_root().update().reorder(x, stages.steps.x)
    for stage in (outputs[0].func, stages.chain, update):
        stage.vectorize(x, lanes).unroll(x)


DEFINITION = Definition(peak, nest)
