"""Depthwise convolution, forward and backward to the data.

Each output channel reads one input channel, so neighbouring channels are independent, and the sum
is over the taps alone. Only backward through a channel multiplier is it over a few channels too.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, ceil_div, domain, n, phase, x, y, z
from hlprims.algorithms.forms import dtypes, tap_packs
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
    offsets: hl.Func | None = None
    """What a zero point that stays in the data adds to the sums of channel `c`."""


def depthwise(problem: DataPass, inputs: Windowed) -> DepthwiseStages:
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    conv, window, here = problem.forward, inputs.window, (x, phase, y, z, c, n)
    kz, ky, kx = (axis.kernel for axis in problem.window)
    pack = inputs.factors.pack
    taps = domain(kx=ceil_div(kx, pack), ky=ky, kz=kz, ic=conv.group_inputs * pack)
    *tap, m = taps.x, taps.y, taps.z, taps.w

    channel = _real_channel(problem) // conv.group_outputs * conv.group_inputs
    ix, iy, iz = window.positions(taps, (x, y, z), tap)
    if pack == 1:
        data, offsets = inputs[problem.inputs[0].name], None
        source[x, y, z, c, member, n] = window.padded(data, channel + member, n)
        element = source[ix, iy, iz, c, m, n]
        weight = centred(inputs["w"][*tap, 0, c * conv.group_inputs + m], problem, inputs, c)
    else:
        source[x, y, z, c, member, n] = tap_packs.source(problem, inputs, channel)
        ix = tap_packs.word_under(window.slides[0].axis, pack, taps.x)
        element = source[ix, iy, iz, c * pack + m, 0, n]
        weight = inputs["w"][taps.x * pack + m, taps.y, taps.z, 0, c]
        offsets = tap_packs.offsets(problem, inputs, weight)

    # A sum of floats starts from its bias, which saves one addition in ten.
    has_bias, zero = problem.bias and problem.dtype in FLOATS, dtypes.zero(problem, inputs)
    start = hl.cast(zero.type(), bias(problem, inputs)) if has_bias else zero
    accumulator[here] = -offsets[c] if offsets else start
    accumulator[here] += dtypes.product(weight, element, inputs, problem.has_long_sums)
    sums[here] = dtypes.total(accumulator[here], inputs)

    value = interleaved(sums, problem.phases, c, n)
    result[x, y, z, c, n] = finished(problem, value, inputs, has_bias)
    return DepthwiseStages((result,), source, accumulator, sums, taps, offsets)


def _real_channel(problem: DataPass) -> hl.Expr:
    """The spare lanes of a blocked result may have none in the input, and then repeat the last."""
    conv = problem.forward
    is_alike = problem.out_layout is None and conv.in_channels == conv.out_channels
    return c if is_alike else hl.min(hl.likely(c), conv.out_channels - 1)
