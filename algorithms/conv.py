"""Direct convolution, forward and backward to the data.

Both are a sum over taps and channels of a weight times a cell. They differ in which cell, and in
which side of the weights is summed over.
"""

from dataclasses import dataclass, replace

import halide as hl

from hlprims.algorithms import floats, post
from hlprims.algorithms.base import Inputs, Stages, c, g, n, x, y, z
from hlprims.algorithms.gather import gathers, phase
from hlprims.problems.conv import Conv, MapPass


@dataclass(frozen=True)
class DirectStages(Stages):
    source: hl.Func
    """The input, with the zeros that the sum reads to its left and right."""
    accumulator: hl.Func
    """Indexed `[x, phase, y, z, c, g, n]`, with `c` counted within the group `g`. It holds column
    `x * phases + phase`; only a strided backward pass has more than one phase."""
    sums: hl.Func
    """The finished accumulator, for a schedule that keeps it in memory."""
    taps: hl.RDom
    """Input channel, kx, ky and kz."""


def direct(
    problem: MapPass, inputs: Inputs, skip_columns: bool = False, overhang: bool = False
) -> DirectStages:
    """Sum over each window. Taps on rows of padding are left out; if asked, those on columns too.

    With `overhang`, the sums are defined past the end of a row, so that a tile may run over it.
    """
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    conv = problem.forward
    across, down, deep = gathers(problem, inputs)
    taps = hl.RDom([(0, conv.group_inputs), *((0, a.kernel) for a in problem.window[::-1])], "tap")
    ic, kx, ky, kz = taps.x, taps.y, taps.z, taps.w
    conditions = deep.reads(z, kz) + down.reads(y, ky) + across.reads(x, kx, skip_columns)
    for condition in conditions:
        taps.where(hl.likely(condition))

    across = replace(across, padded=across.padded or overhang)
    maps = inputs[problem.inputs[0].name]
    cell = maps[across.clamp(x) * across.step, y * down.step, z * deep.step, c, n]
    zeros = across.padded and not skip_columns
    source[x, y, z, c, n] = hl.select(across.inside(x), hl.likely(cell), 0.0) if zeros else cell

    ix, iy, iz = across.position(x, kx), down.position(y, ky), deep.position(z, kz)
    channels = (ic, c) if isinstance(problem, Conv) else (c, ic)
    accumulator[x, phase, y, z, c, g, n] = floats.summand(0.0, conv.has_long_sums)
    accumulator[x, phase, y, z, c, g, n] += floats.summand(
        inputs["w"][kx, ky, kz, *channels, g]
        * source[ix, down.clamp(iy), deep.clamp(iz), g * conv.group_inputs + ic, n],
        conv.has_long_sums,
    )
    sums[x, phase, y, z, c, g, n] = hl.f32(accumulator[x, phase, y, z, c, g, n])

    value = sums[x // problem.phases, x % problem.phases, y, z, *within_group(conv), n]
    result[x, y, z, c, n] = finished(problem, value, inputs)
    return DirectStages((result,), source, accumulator, sums, taps)


def finished(problem: MapPass, value: hl.Expr, inputs: Inputs) -> hl.Expr:
    """Return the sum at `[x, y, z, c, n]` after the bias and the post-ops."""
    if problem.bias:
        value += inputs["bias"][c]
    return post.apply(problem.post, value, (x, y, z, c, n), inputs)


def within_group(conv: Conv) -> tuple[hl.Expr, hl.Expr]:
    if conv.groups == 1:
        return c, hl.i32(0)
    return c % conv.group_outputs, hl.min(c // conv.group_outputs, conv.groups - 1)
