"""Depthwise convolution, forward and backward to the data.

Each output channel reads one input channel, so neighbouring channels are independent, and the sum
is over the taps alone. Only backward through a channel multiplier is it over a few channels too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import halide as hl

from hlprims.algorithms import floats, post
from hlprims.algorithms.base import Inputs, Stages, c, n, x, y, z
from hlprims.algorithms.gather import Gather, gathers, phase
from hlprims.problems.conv import MapPass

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


class PaddedAxis(NamedTuple):
    gather: Gather
    zeros: bool
    """Whether a tap on padding reads a zero, or else is left out."""


def depthwise(
    problem: MapPass, inputs: Inputs, zeros: bool, overhang: bool = False
) -> DepthwiseStages:
    """Sum over each window, leaving out the taps on padding.

    With `zeros` they count, and each plane has zeros all around, so that a tile may overhang it.
    With `overhang`, that goes for the ends of rows alone.
    """
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    conv = problem.forward
    window = padded_axes(gathers(problem, inputs), zeros)
    if overhang:
        window[0] = PaddedAxis(replace(window[0].gather, padded=True), True)
    channel = hl.min(hl.likely(c), conv.out_channels - 1) if _overreads(problem) else c
    channel = channel // conv.group_outputs * conv.group_inputs + member
    maps = inputs[problem.inputs[0].name]
    source[x, y, z, c, member, n] = cell(maps, window, channel)

    taps = hl.RDom([*((0, a.kernel) for a in problem.window[::-1]), (0, conv.group_inputs)], "tap")
    kx, ky, kz, m = taps.x, taps.y, taps.z, taps.w
    positions, conditions = locate(window, (x, y, z), (kx, ky, kz))
    for condition in conditions:
        taps.where(hl.likely(condition))
    accumulator[x, phase, y, z, c, n] = floats.summand(
        inputs["bias"][c] if problem.bias else 0.0, conv.has_long_sums
    )
    accumulator[x, phase, y, z, c, n] += floats.summand(
        inputs["w"][kx, ky, kz, 0, c * conv.group_inputs + m] * source[*positions, c, m, n],
        conv.has_long_sums,
    )
    sums[x, phase, y, z, c, n] = hl.f32(accumulator[x, phase, y, z, c, n])

    value = sums[x // problem.phases, x % problem.phases, y, z, c, n]
    result[x, y, z, c, n] = post.apply(problem.post, value, (x, y, z, c, n), inputs)
    return DepthwiseStages((result,), source, accumulator, sums, taps)


def padded_axes(window: Sequence[Gather], zeros: bool) -> list[PaddedAxis]:
    """Settle which axes read zeros. One with a single tap always does: if that tap were left out,
    Halide would drop the clamp on its position as needless, and then find it out of bounds."""
    return [
        PaddedAxis(replace(axis, padded=True), True)
        if asked
        else PaddedAxis(axis, axis.padded and axis.slide.axis.kernel == 1)
        for axis, asked in zip(window, (zeros, zeros, False), strict=True)
    ]


def locate(
    window: Sequence[PaddedAxis], outputs: Sequence[hl.Expr], taps: Sequence[hl.Expr]
) -> tuple[list[hl.Expr], list[hl.Expr]]:
    """Return where an output's tap reads, and the conditions for it to count."""
    positions, conditions = [], []
    for (axis, zeros), output, tap in zip(window, outputs, taps, strict=True):
        position = axis.position(output, tap)
        positions.append(position if zeros else axis.clamp(position))
        conditions += axis.reads(output, tap, bounded=not zeros)
    return positions, conditions


def cell(maps: hl.Func, window: Sequence[PaddedAxis], channel: hl.Expr) -> hl.Expr:
    """Return a channel's cell at `[x, y, z, n]`, which is 0 beyond an axis that has zeros."""
    axes = list(zip(window, (x, y, z), strict=True))
    index = ((axis.clamp(at) if zeros else at) * axis.step for (axis, zeros), at in axes)
    value = hl.f32(maps[*index, channel, n])
    for (axis, zeros), at in axes:
        value = hl.select(axis.inside(at), hl.likely(value), 0.0) if zeros else value
    return value


def _overreads(problem: MapPass) -> bool:
    """Whether the spare lanes of a blocked result have none in the input to match."""
    return problem.out_layout is not None or problem.in_channels != problem.out_channels
