"""A chain of post-ops on an array."""

from collections.abc import Mapping
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import scalar
from hlprims.algorithms.base import Inputs, Stages, func
from hlprims.algorithms.forms.strided import axes_of, element
from hlprims.problems.elementwise import Elementwise


def elementwise(problem: Elementwise, inputs: Inputs) -> "ElementwiseStages":
    here = axes_of(problem)
    if problem.is_copy:
        value = inputs["x"][*inputs.broadcast(problem.x, here)]
    else:
        x = element(problem.x, problem, inputs)
        value = scalar.apply(problem.post, x, here, inputs, problem.y, is_strict=True)
    return ElementwiseStages((func("result", here, value),), inputs.views)


@dataclass(frozen=True)
class ElementwiseStages(Stages):
    sources: Mapping[str, hl.Func]
    """The inputs by name, for a schedule that transposes some."""
