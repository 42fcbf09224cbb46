"""Depthwise convolution, forward and backward to the data.

Each output channel reads one input channel, so neighbouring channels are independent, and the sum
is over the taps alone. Only backward through a channel multiplier is it over a few channels too.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, domain, n, phase, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.epilogue import bias, finished
from hlprims.algorithms.forms.operands import centred
from hlprims.algorithms.forms.reversed_slide import interleaved
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import DataPass
from hlprims.problems.types import FLOATS

member = hl.Var("member")
"""Backward through a multiplier: which of its group's channels of `dy` a channel of `dx` reads."""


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


def depthwise(problem: DataPass, inputs: Windowed) -> DepthwiseStages:
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    conv, window, here = problem.forward, inputs.window, (x, phase, y, z, c, n)
    kz, ky, kx = (axis.kernel for axis in problem.window)
    taps = domain(kx=kx, ky=ky, kz=kz, ic=conv.group_inputs)
    *tap, m = taps.x, taps.y, taps.z, taps.w

    channel = _real_channel(problem) // conv.group_outputs * conv.group_inputs + member
    source[x, y, z, c, member, n] = window.padded(inputs[problem.inputs[0].name], channel, n)
    element = window.read(source, taps, tap, c, m, n)
    weight = centred(inputs["w"][*tap, 0, c * conv.group_inputs + m], problem, inputs, c)

    # A sum of floats starts from its bias, which saves one addition in ten.
    has_bias, zero = problem.bias and problem.dtype in FLOATS, dtypes.zero(problem, inputs)
    accumulator[here] = hl.cast(zero.type(), bias(problem, inputs)) if has_bias else zero
    accumulator[here] += dtypes.product(weight, element, inputs, problem.has_long_sums)
    sums[here] = dtypes.total(accumulator[here], inputs)

    value = interleaved(sums, problem.phases, c, n)
    result[x, y, z, c, n] = finished(problem, value, inputs, has_bias)
    return DepthwiseStages((result,), source, accumulator, sums, taps)


def _real_channel(problem: DataPass) -> hl.Expr:
    """The spare lanes of a blocked result may have none in the input, and then repeat the last."""
    conv = problem.forward
    is_alike = problem.out_layout is None and conv.in_channels == conv.out_channels
    return c if is_alike else hl.min(hl.likely(c), conv.out_channels - 1)
