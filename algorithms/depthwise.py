"""Depthwise convolution, forward and backward to the data.

    sums[x, y, z, c, n] += weights[kx, ky, kz, c] * source[x * stride + kx - pad, ..., c, n]

Each output channel reads one input channel, so neighbouring channels are independent, and the sum
is over the taps alone. Only backward through a channel multiplier is it over a few channels too.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, n, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.depthwise_operands import HERE, DepthwiseOperands
from hlprims.algorithms.forms.epilogue import finished
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import DataPass


def depthwise(problem: DataPass, inputs: Windowed) -> "DepthwiseStages":
    accumulator, result = hl.funcs("accumulator result")
    form = DepthwiseOperands(problem, inputs)

    accumulator[HERE] = form.start
    accumulator[HERE] += dtypes.product(form.weight, form.element, inputs, problem.has_long_sums)

    sums, total = form.sums(accumulator)
    result[x, y, z, c, n] = finished(problem, total, inputs, form.has_bias)
    return DepthwiseStages((result,), form.source, accumulator, sums, form.taps, form.offsets)


@dataclass(frozen=True)
class DepthwiseStages(Stages):
    source: hl.Func
    """The input, indexed `[x, y, z, c, member, n]` by the output channel that reads it."""
    accumulator: hl.Func
    """Indexed `[x, phase, y, z, c, n]`. It holds column `x * phases + phase`."""
    sums: hl.Func
    """The finished accumulator."""
    taps: hl.RDom
    """kx, ky, kz and `member`."""
    offsets: hl.Func | None = None
    """What a zero point that stays in the data adds to the sums of channel `c`."""
