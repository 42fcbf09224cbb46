"""Softmax: e^(x - max x), over the sum of those."""

import halide as hl

from hlprims.algorithms import elementary
from hlprims.algorithms.base import func
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.reduction import SUM, Fold, Reducing, ReductionStages
from hlprims.algorithms.forms.strided import element
from hlprims.problems.softmax import Softmax

LARGEST = Fold(lambda: hl.f32(elementary.LOWEST), hl.max)
"""It may lose a NaN, which reaches the sum all the same."""


def softmax(problem: Softmax, inputs: Reducing) -> ReductionStages:
    here, row = inputs.axes, inputs.kept
    x = element(problem.x, problem, inputs)
    top = inputs.reduce("top", LARGEST, x)
    below = hl.strict_float(x - top.total[row])
    power = func("power", here, elementary.exp_of_negative(below))

    if problem.log:
        # The maxima are counted apart. Beside their 1 a confident row's other terms would vanish.
        ties = inputs.reduce("ties", SUM, hl.select(below == 0, hl.f32(1), 0))
        rest = inputs.reduce("rest", SUM, hl.select(below == 0, 0, power[here]))
        totals, excess = [ties, rest], hl.f32(ties.total[row] - 1 + rest.total[row])
        factor = func("logarithm", row, hl.strict_float(elementary.log1p(excess)))
        value = hl.strict_float(below - factor[row])
    else:
        totals = [total := inputs.reduce("total", SUM, power[here])]
        factor = func("reciprocal", row, dtypes.quotient(1, total.total[row]))
        value = hl.strict_float(power[here] * factor[row])
    result = func("result", here, dtypes.rounded(value, problem.y.dtype))
    terms = None if problem.log else power
    return ReductionStages((result,), [top, *totals], [factor], terms, inputs[problem.x.name])
