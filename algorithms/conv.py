"""Direct convolution, forward and backward to the data.

Both are a sum over taps and channels of a weight times an element. They differ in the direction
of the window, and in which side of the weights is summed over.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import halide as hl

from hlprims.algorithms import scalar
from hlprims.algorithms.base import Inputs, Stages, c, domain, func, g, n, phase, x, y, z
from hlprims.algorithms.forms import dtypes, zero_points
from hlprims.algorithms.forms.reversed_slide import interleaved
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import Conv, DataPass
from hlprims.problems.tensor import Tensor, round_up


@dataclass(frozen=True)
class DirectStages(Stages):
    source: hl.Func
    """The input, with any zeros that the window reads around it."""
    accumulator: hl.Func
    """Indexed `[x, phase, y, z, c, g, n]`, with `c` counted within the group `g`. It holds column
    `x * phases + phase`. Only a strided backward pass has more than one phase."""
    sums: hl.Func
    """The finished accumulator, for a schedule that keeps it in memory."""
    taps: hl.RDom
    """Input channel, kx, ky and kz."""
    offsets: hl.Func | None = field(default=None, kw_only=True)
    """What a zero point adds to each kind of sum, if it stays in the data. Indexed without `n`."""


def direct(problem: DataPass, inputs: Windowed) -> DirectStages:
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    conv, window, here = problem.forward, inputs.window, (x, phase, y, z, c, g, n)
    depth = round_up(conv.group_inputs, inputs.factors.pack)
    kz, ky, kx = (axis.kernel for axis in problem.window)
    taps = domain(ic=depth, kx=kx, ky=ky, kz=kz)
    ic, *tap = taps.x, taps.y, taps.z, taps.w

    def weight(channel: hl.Expr, at: Sequence[hl.Expr]) -> hl.Expr:
        return inputs["w"][*at, *((channel, c) if isinstance(problem, Conv) else (c, channel)), g]

    source[x, y, z, c, n] = window.padded(_in_packs(inputs, problem, depth), c, n)
    element = window.read(source, taps, tap, g * depth + ic, n)
    factor = centred(weight(ic, tap), problem, inputs, g * conv.group_outputs + c)

    offsets, start = zero_points.by_window(problem, inputs, weight, depth)
    accumulator[here] = start
    accumulator[here] += dtypes.product(factor, element, inputs, problem.has_long_sums)
    sums[here] = dtypes.total(accumulator[here], inputs)

    total = interleaved(sums, problem.phases, *in_group(conv), n)
    result[x, y, z, c, n] = finished(problem, total, inputs)
    return DirectStages((result,), source, accumulator, sums, taps, offsets=offsets)


def finished(problem: DataPass, value: hl.Expr, inputs: Inputs, has_bias: bool = False) -> hl.Expr:
    """Return the sum at `[x, y, z, c, n]` after the scales, the bias and the post-ops."""
    value = dtypes.dequantized(value, problem, inputs, _scaled_channel(problem, c))
    if problem.bias and not has_bias:
        value = dtypes.added(value, bias(problem, inputs), problem)
    here, is_strict = (x, y, z, c, n), bool(problem.quantization)
    return scalar.apply(problem.post, value, here, inputs, problem.outputs[0], is_strict)


def bias(problem: DataPass, inputs: Inputs) -> hl.Expr:
    return dtypes.real(inputs["bias"][c], Tensor("bias", (), dtype=problem.bias_dtype), inputs)


def centred(weight: hl.Expr, problem: DataPass, inputs: Inputs, channel: hl.Expr) -> hl.Expr:
    """Take any zero point off the weight for an output channel, which may be past the last."""
    within = hl.min(channel, problem.forward.out_channels - 1)
    return dtypes.centred(weight, problem.factors[1], inputs, _scaled_channel(problem, within))


def in_group(conv: Conv) -> tuple[hl.Expr, hl.Expr]:
    """Return output channel `c` as its number within its group, and the group."""
    if conv.groups == 1:
        return c, hl.i32(0)
    return c % conv.group_outputs, hl.min(c // conv.group_outputs, conv.groups - 1)


def _scaled_channel(problem: DataPass, channel: hl.Expr) -> hl.Expr:
    """The weights of a transposed convolution have an axis only for the channels of one group."""
    return (
        channel
        if problem.output_axis == 0 or problem.groups == 1
        else channel % problem.group_inputs
    )


def _in_packs(inputs: Inputs, problem: DataPass, depth: int) -> hl.Func:
    """Return the input with each group filled up with zeros to `depth` channels: whole packs."""
    data, conv = inputs[problem.inputs[0].name], problem.forward
    if depth == conv.group_inputs:
        return data
    group, within = (c // depth, c % depth) if conv.groups > 1 else (0, c)
    channel = group * conv.group_inputs + hl.min(hl.likely(within), conv.group_inputs - 1)
    value = hl.select(within < conv.group_inputs, hl.likely(data[x, y, z, channel, n]), 0)
    return func("in_packs", (x, y, z, c, n), value)
