"""Direct convolution, forward and backward to the data.

Both are a sum over taps and channels of a weight times an element. They differ in the direction
of the window, and in which side of the weights is summed over.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import dtypes, post
from hlprims.algorithms.base import Inputs, Stages, c, g, n, x, y, z
from hlprims.algorithms.window import Windowed, interleaved, phase
from hlprims.problems.conv import Conv, DataPass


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


def direct(problem: DataPass, inputs: Windowed) -> DirectStages:
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    conv, window, here = problem.forward, inputs.window, (x, phase, y, z, c, g, n)
    taps = hl.RDom([(0, conv.group_inputs), *((0, a.kernel) for a in problem.window[::-1])], "tap")
    ic, *tap = taps.x, taps.y, taps.z, taps.w

    source[x, y, z, c, n] = window.padded(inputs[problem.inputs[0].name], c, n)
    element = window.read(source, taps, tap, g * conv.group_inputs + ic, n)
    weight = inputs["w"][*tap, *((ic, c) if isinstance(problem, Conv) else (c, ic)), g]

    accumulator[here] = dtypes.term(0.0, problem)
    accumulator[here] += dtypes.term(weight * element, problem)
    sums[here] = hl.f32(accumulator[here])

    total = interleaved(sums, problem.phases, *in_group(conv), n)
    result[x, y, z, c, n] = finished(problem, total, inputs)
    return DirectStages((result,), source, accumulator, sums, taps)


def finished(problem: DataPass, value: hl.Expr, inputs: Inputs) -> hl.Expr:
    """Return the sum at `[x, y, z, c, n]` after the bias and the post-ops."""
    if problem.bias:
        value += inputs["bias"][c]
    return post.apply(problem.post, value, (x, y, z, c, n), inputs)


def in_group(conv: Conv) -> tuple[hl.Expr, hl.Expr]:
    """Return output channel `c` as its number within its group, and the group."""
    if conv.groups == 1:
        return c, hl.i32(0)
    return c % conv.group_outputs, hl.min(c // conv.group_outputs, conv.groups - 1)
