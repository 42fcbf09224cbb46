"""Items along an axis by their indices. One that is out of range fails the call."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import dtypes
from hlprims.algorithms.base import Inputs, Stages, c, func, n, x
from hlprims.problems.take import Take


@dataclass(frozen=True)
class TakeStages(Stages):
    places: hl.Func
    """The indices, checked and counted from the start."""


def take(problem: Take, inputs: Inputs) -> TakeStages:
    items, index = inputs.size("items", problem.items), dtypes.as_index(inputs["indices"][c])
    near = hl.clamp(index, -items, items - 1)
    place = hl.select(near < 0, near + items, near)
    complaint = hl.Expr("index"), index, hl.Expr("is out of range; the axis has"), items
    places = func("places", [c], hl.require(index == near, place, *complaint))
    result = func("result", (x, c, n), inputs["x"][x, hl.clamp(places[c], 0, items - 1), n])
    return TakeStages((result,), places)
