"""A copy. Between two layouts, that is a reorder."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, func
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.row_scales import ScaledRows, followed_by, scaled_rows
from hlprims.problems.reorder import Copy


def copy(problem: Copy, inputs: Inputs) -> "CopyStages":
    axes = tuple(hl.Var(f"axis{i}") for i in range(len(problem.source.shape)))
    source, (result,) = inputs[problem.source.name], problem.outputs
    if problem.terms is None:
        value = dtypes.converted(source[axes], result.dtype)
        return CopyStages((func("result", axes, value),))

    place, count = len(axes) - 1 - problem.terms, problem.source.shape[problem.terms]
    before, along, after = axes[:place], axes[place], axes[place + 1 :]
    row, totals, rows = (*before, *after), None, None
    if problem.has_scales:
        rows = scaled_rows("w", lambda k: source[*before, k, *after], row, count, result.dtype)
        source = func("rounded", axes, rows.integers[along, *row])
    if problem.has_totals:
        totals, term = hl.Func("totals"), hl.RDom([(0, count)], "term")
        totals[row] = 0
        totals[row] += hl.i32(source[*before, term.x, *after])

    more = [each[row] for each in (totals, rows.scale if rows else None) if each is not None]
    value = followed_by(lambda k: source[*before, k, *after], along, count, more)
    return CopyStages((func("result", axes, value),), totals, rows)


@dataclass(frozen=True)
class CopyStages(Stages):
    totals: hl.Func | None = None
    """Indexed by all the axes but the one that is added up."""
    rows: ScaledRows | None = None
