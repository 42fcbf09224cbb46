"""The sum, mean, maximum or minimum over some axes."""

import halide as hl

from hlprims.algorithms.base import func
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.algorithms.forms.reduction import SUM, Fold, Reducing, ReductionStages
from hlprims.algorithms.forms.strided import element
from hlprims.problems.reduce import Reduce

HIGHEST_RANK = Fold(lambda: hl.Int(32).min(), hl.max)


def reduce(problem: Reduce, inputs: Reducing) -> ReductionStages:
    x = element(problem.x, problem, inputs)
    if problem.kind in ("sum", "mean"):
        found = inputs.reduce("total", SUM, x)
        total = hl.f64(found.total[inputs.kept])
        value = hl.strict_float(total / inputs.count) if problem.kind == "mean" else total
    else:
        # Ranks put NaN on top. The least number is the negative of the largest negative.
        sign = hl.u32(1 << 31 if problem.kind == "min" else 0)
        found = inputs.reduce("top", HIGHEST_RANK, maxima.rank(dtypes.bits_of(x) ^ sign))
        value = dtypes.from_bits(maxima.ranked(hl.i32(found.total[inputs.kept])) ^ sign)
    return ReductionStages(
        (func("result", inputs.axes, dtypes.rounded(value, problem.y.dtype)),), [found]
    )
