"""The depthwise algorithms, which come first in each pass of convolution."""

from hlprims.problems.conv import MapPass
from hlprims.problems.tensor import Digit
from hlprims.registry.job import Algorithm, Job
from hlprims.registry.reorder import packing
from hlprims.schedules.knobs import depthwise, depthwise_planar
from hlprims.schedules.knobs.depthwise import DepthwiseSchedule
from hlprims.schedules.knobs.depthwise_planar import DepthwisePlanarSchedule
from hlprims.schedules.knobs.depthwise_weights import (
    DepthwisePlanarWeightsSchedule,
    DepthwiseWeightsSchedule,
)


def _pack(job: Job) -> dict[str, Job]:
    problem, knobs, target = job.problem, job.knobs, job.target
    assert isinstance(problem, MapPass) and isinstance(knobs, DepthwiseSchedule)
    packings = {"w": packing(problem.filters("w"), knobs.weight_layout(problem, target), target)}
    # A bias must reach to the end of the last block, to be loaded in whole vectors.
    stored = knobs.tile(problem, target).stored
    for bias in (t for t in problem.inputs if t.name == "bias" and t.shape != (stored,)):
        packings["bias"] = packing(bias, (Digit(0, size=stored),), target)
    return packings


MAP_PASSES = (
    Algorithm(
        "direct",
        "depthwise.depthwise",
        "depthwise_planar.planar",
        DepthwisePlanarSchedule,
        objection=depthwise_planar.objection,
        suits=depthwise_planar.suits,
    ),
    Algorithm(
        "direct",
        "depthwise.depthwise",
        "depthwise.depthwise",
        DepthwiseSchedule,
        _pack,
        depthwise.objection,
    ),
)
"""Forward, and backward to the data."""

WEIGHTS = (
    Algorithm(
        "direct",
        "depthwise_weights.depthwise",
        "depthwise_weights.planar",
        DepthwisePlanarWeightsSchedule,
        objection=depthwise_planar.objection,
        suits=depthwise_planar.suits,
    ),
    Algorithm(
        "direct",
        "depthwise_weights.depthwise",
        "depthwise_weights.depthwise",
        DepthwiseWeightsSchedule,
        objection=depthwise.objection,
    ),
)
