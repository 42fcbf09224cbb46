"""The pass to the data as a sub-pixel convolution, for a large stride and few channels.

    dx[x * stride + phase, ..., c, n] += weights[phase, oc, tap, ..., c] * dy[x + tap, ..., oc, n]

All the elements within one stride of a row lie under the same few windows. So they are like the
output channels of an unstrided convolution, whose weights are every stride-th tap.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, c, domain, g, n, phase, x, y, z
from hlprims.algorithms.conv import DirectStages
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.epilogue import finished
from hlprims.algorithms.forms.operands import in_group
from hlprims.algorithms.forms.reversed_slide import ReversedByPeriod, ReversedByWindow, interleaved
from hlprims.algorithms.forms.slide import slides
from hlprims.algorithms.forms.window import Window, Windowed
from hlprims.problems.conv import ConvBackwardData
from hlprims.problems.types import FACTORS

o, tap, ky, kz = hl.vars("o tap ky kz")


def subpixel(problem: ConvBackwardData, inputs: "ByWindow") -> "SubpixelStages":
    source, weights, accumulator, sums, result = hl.funcs("source weights accumulator sums result")
    window, row, (down, deep), here = (
        inputs.window,
        inputs.row,
        inputs.others,
        (x, phase, y, z, c, g, n),
    )
    taps = domain(oc=problem.group_outputs, kx=row.taps, ky=down.taps, kz=deep.taps)
    oc, *at = taps.x, taps.y, taps.z, taps.w

    def held(number: hl.Expr, value: hl.Expr) -> hl.Expr:
        return hl.select((number >= 0) & (number < row.axis.kernel), value, 0.0)

    def clamped(number: hl.Expr, slide: ReversedByWindow) -> hl.Expr:
        return hl.clamp(hl.likely(number), 0, slide.axis.kernel - 1)

    source[x, y, z, c, n] = window.padded(inputs[problem.inputs[0].name], c, n)
    kx = row.number(x, tap)
    weight = inputs["w"][clamped(kx, row), ky, kz, c, g * problem.group_outputs + o]
    weights[phase, o, tap, ky, kz, c, g] = held(kx, hl.likely(weight))

    # A weight of 0 would not hide an infinite element, so that is masked as well.
    element = held(
        row.number(x, at[0]), window.read(source, taps, at, g * problem.group_outputs + oc, n)
    )
    numbers = clamped(down.number(y, at[1]), down), clamped(deep.number(z, at[2]), deep)
    accumulator[here] = dtypes.term(0.0, problem)
    accumulator[here] += dtypes.term(weights[phase, oc, at[0], *numbers, c, g] * element, problem)
    sums[here] = hl.f32(accumulator[here])

    total = interleaved(sums, row.axis.stride, *in_group(problem.forward), n)
    result[x, y, z, c, n] = finished(problem, total, inputs)
    return SubpixelStages((result,), source, accumulator, sums, taps, weights)


@dataclass(frozen=True)
class SubpixelStages(DirectStages):
    weights: hl.Func
    """Indexed `[phase, o, tap, ky, kz, c, g]`, and 0 where a window does not hold the phase."""


@dataclass(frozen=True)
class ByWindow(Windowed):
    row: ReversedByPeriod
    others: tuple[ReversedByWindow, ...]


def by_window(inputs: Inputs, problem: ConvBackwardData, zeros: str) -> ByWindow:
    across, *rest = slides((*problem.window[:-1], problem.widest_row), inputs)
    row = ReversedByPeriod(
        across.axis, across.out, across.size, across.before, True, windows=problem.row_windows
    )
    others = tuple(ReversedByWindow(s.axis, s.out, s.size, s.before, padded=True) for s in rest)
    skips = "".join(name for name in "yz" if name not in zeros)
    window = Window((row, *others), zeros, skips, inputs.origin)
    return ByWindow(
        **vars(dtypes.as_factors(inputs, problem, FACTORS["float32"])),
        window=window,
        batch=inputs.size("mb", problem.batch),
        row=row,
        others=others,
    )
