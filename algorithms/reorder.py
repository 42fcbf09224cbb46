"""A copy. Between two layouts, that is a reorder."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, func
from hlprims.algorithms.forms import dtypes
from hlprims.problems.reorder import Copy


def copy(problem: Copy, inputs: Inputs) -> "CopyStages":
    axes = tuple(hl.Var(f"axis{i}") for i in range(len(problem.source.shape)))
    source, (result,) = inputs[problem.source.name], problem.outputs
    if problem.totals is None:
        value = dtypes.converted(source[axes], result.dtype)
        return CopyStages((func("result", axes, value),))

    place, count = len(axes) - 1 - problem.totals, problem.source.shape[problem.totals]
    before, along, after = axes[:place], axes[place], axes[place + 1 :]
    totals, term = hl.Func("totals"), hl.RDom([(0, count)], "term")
    totals[*before, *after] = 0
    totals[*before, *after] += hl.i32(source[*before, term.x, *after])

    byte = hl.i8(totals[*before, *after] >> 8 * (along % 4))
    weight = hl.select(along < count, source[*before, hl.min(along, count - 1), *after], 0)
    value = hl.select(along < result.shape[problem.totals] - 4, hl.likely(weight), byte)
    return CopyStages((func("result", axes, value),), totals)


@dataclass(frozen=True)
class CopyStages(Stages):
    totals: hl.Func | None = None
    """Indexed by all the axes but the one that is added up."""
