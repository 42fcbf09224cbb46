"""Winograd's algorithm, for the passes of convolution."""

from dataclasses import replace

from hlprims.problems.conv import ConvBackwardData, MapPass
from hlprims.problems.winograd import FilterTransform, objection
from hlprims.registry.job import Algorithm, Job
from hlprims.schedules.knobs import winograd as knobs
from hlprims.schedules.knobs.base import Fixed

FILTERS = Algorithm("winograd", "winograd.filters", "winograd.filters", Fixed)


def _transform_filters(job: Job) -> dict[str, Job]:
    problem, chosen = job.problem, job.knobs
    assert isinstance(problem, MapPass) and isinstance(chosen, knobs.WinogradSchedule)
    transform = FilterTransform(
        replace(problem.filters("w"), labels=("oc", "ic")),
        (chosen.height, chosen.width),
        isinstance(problem, ConvBackwardData),
        chosen.weight_layout(problem.forward, job.target),
        dynamic=(),
    )
    return {"w": Job(FILTERS, transform, Fixed(), job.target)}


WINOGRAD = Algorithm(
    "winograd",
    "winograd.winograd",
    "winograd.winograd",
    knobs.WinogradSchedule,
    _transform_filters,
    objection,
    knobs.suits,
)

WINOGRAD_WEIGHTS = Algorithm(
    "winograd",
    "winograd.weights",
    "winograd.weights",
    knobs.WinogradWeightsSchedule,
    objection=objection,
    suits=knobs.suits_weights,
)
