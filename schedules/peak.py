"""Keeps every chain of multiply-adds in a register."""

from hlprims.algorithms.base import x
from hlprims.algorithms.peak import PeakStages
from hlprims.problems.peak import Peak
from hlprims.schedules.knobs.base import Fixed
from hlprims.schedules.loops import Output
from hlprims.schedules.targets import Target


def peak(
    stages: PeakStages, outputs: list[Output], knobs: Fixed, problem: Peak, target: Target
) -> None:
    lanes = target.lanes * 4 // outputs[0].tensor.numpy_dtype.itemsize
    update = stages.chain.compute_root().update().reorder(x, stages.steps.x)
    for stage in (outputs[0].func, stages.chain, update):
        stage.vectorize(x, lanes).unroll(x)
