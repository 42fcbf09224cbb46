"""Items along an axis by their indices. One that is out of range fails the call."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, c, func, n, x
from hlprims.algorithms.forms import dtypes
from hlprims.problems.take import Take


def take(problem: Take, inputs: Inputs) -> "TakeStages":
    items, index = inputs.size("items", problem.items), dtypes.as_index(inputs["indices"][c])
    complaint = hl.Expr("is out of range as an index into an axis of"), items
    checked = hl.require((index >= -items) & (index < items), index, *complaint)
    places = func("places", [c], hl.clamp(checked, -items, items - 1) % items)
    result = func("result", (x, c, n), inputs["x"][x, hl.clamp(places[c], 0, items - 1), n])
    return TakeStages((result,), places)


@dataclass(frozen=True)
class TakeStages(Stages):
    places: hl.Func
    """The indices, checked and counted from the start."""
