"""Layer norm, RMS norm and group norm.

    result = (x - mean(x)) / sqrt(mean((x - mean(x))^2) + eps) * weight + bias

The variance comes from a second pass over the centred values, so a mean far from 0 cannot cancel
it. The mean is summed from the first element, so equal values give exactly that.
"""

import halide as hl

from hlprims.algorithms import scalar
from hlprims.algorithms.base import func
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.reduction import SUM, Reducing, Reduction, ReductionStages
from hlprims.algorithms.forms.strided import element
from hlprims.problems.norm import Norm


def norm(problem: Norm, inputs: Reducing) -> ReductionStages:
    here, row = inputs.axes, inputs.kept
    x = func("source", here, element(problem.x, problem, inputs))
    reductions: list[Reduction] = []
    summaries: list[hl.Func] = []

    def summary(name: str, value: hl.Expr) -> hl.Expr:
        summaries.append(func(name, row, value))
        return hl.f32(summaries[-1][row])

    def mean_of(name: str, value: hl.Expr, origin: hl.Expr | None = None) -> hl.Expr:
        reductions.append(
            inputs.reduce(name, SUM, value if origin is None else hl.strict_float(value - origin))
        )
        mean = hl.f64(reductions[-1].total[row]) * (1 / inputs.count)
        mean = mean if origin is None else hl.strict_float(mean + hl.f64(origin))
        if problem.group > 1:
            means, mean = _over_group(problem, inputs, mean)
            summaries.append(means)
        return hl.f32(mean)

    centred = hl.f32(x[here])
    if not problem.rms:
        first = summary("first", x[*inputs.at(dict.fromkeys(inputs.reduced, 0))])
        centred = hl.strict_float(centred - summary("mean", mean_of("sum", centred, first)))
    variance = mean_of("squares", centred * centred)
    value = centred * summary("factor", dtypes.quotient(1, hl.sqrt(variance + hl.f32(problem.eps))))

    if problem.weight:
        value *= element(problem.weight, problem, inputs)
    if problem.bias:
        value += element(problem.bias, problem, inputs)
    result = func("result", here, scalar.apply(problem.post, value, here, inputs, problem.y))
    return ReductionStages((result,), reductions, summaries)


def _over_group(problem: Norm, inputs: Reducing, value: hl.Expr) -> tuple[hl.Func, hl.Expr]:
    """Return the sums of a value over each group's channels, and the mean for a channel's group."""
    assert problem.channel is not None
    channel, size = inputs.axes[-1 - problem.channel], problem.group

    def at(index: hl.Expr) -> list[hl.Expr]:
        return [index if axis.name() == channel.name() else axis for axis in inputs.kept]

    own, member = func("by_channel", inputs.kept, value), hl.RDom([(0, size)], "member")
    sums = func("by_group", inputs.kept, hl.f64(0))
    sums[inputs.kept] += own[*at(channel * size + member.x)]
    # The spare lanes of a last block belong to no group.
    group = hl.min(channel // size, problem.x.shape[problem.channel] // size - 1)
    return sums, hl.strict_float(hl.f64(sums[*at(group)]) / size)
