"""The packing of a convolution's weights."""

from dataclasses import replace
from typing import Any

from hlprims.problems.conv import ConvBackwardData, ConvGeometry, MapPass
from hlprims.problems.tensor import Digit, Tensor
from hlprims.registry.job import Job
from hlprims.registry.reorder import packing


def grouped_filters(problem: ConvGeometry) -> Tensor:
    """Return the weights as (G, O, I, *kernel), which are the same bytes."""
    filters = problem.filters("w")
    shape = (problem.groups, problem.group_outputs, *filters.shape[1:])
    return Tensor("w", shape, (Digit(0), *(Digit(digit.axis + 1) for digit in filters.digits)))


def pack_filters(job: Job) -> dict[str, Job]:
    """Copy the weights into the `weight_layout` of the job's knobs, which plan a forward pass."""
    problem = job.problem
    knobs: Any = job.knobs
    assert isinstance(problem, MapPass)
    layout = knobs.weight_layout(problem.forward, job.target)
    if isinstance(problem, ConvBackwardData):
        layout = tuple(replace(d, axis={1: 2, 2: 1}.get(d.axis, d.axis)) for d in layout)
    return {"w": packing(grouped_filters(problem), layout, job.target)}
