"""What direct convolution multiplies and adds, in any pass, type and grouping.

A group's channels are filled up to whole packs, zero points are made up for, and a strided backward
pass keeps the sums of each phase apart.
"""

from collections.abc import Sequence

import halide as hl

from hlprims.algorithms.base import Inputs, c, func, g, n, phase, x, y, z
from hlprims.algorithms.forms import dtypes, zero_points
from hlprims.algorithms.forms.epilogue import scaled_channel
from hlprims.algorithms.forms.prefetch import prefetching
from hlprims.algorithms.forms.reversed_slide import interleaved
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import Conv, DataPass
from hlprims.problems.tensor import round_up

HERE = (x, phase, y, z, c, g, n)
"""The index of the sum for column `x * phases + phase`, and channel `c` of the group `g`."""


class Operands:
    def __init__(self, problem: DataPass, inputs: Windowed) -> None:
        self._problem, self._inputs, conv = problem, inputs, problem.forward
        self.channels = round_up(conv.group_inputs, inputs.factors.pack)
        """The input channels of a group."""
        padded = inputs.window.padded(_in_packs(inputs, problem, self.channels), c, n)
        self.source = func("source", (x, y, z, c, n), padded)

        *tap, i = hl.vars("kx ky kz i")
        weight = centred(self._stored(i, tap), problem, inputs, g * conv.group_outputs + c)
        self.weights = func("weights", (*tap, i, c, g), weight)
        self.offsets, self.start = zero_points.by_window(
            problem, inputs, self._stored, self.channels
        )

    def product(self, weight: hl.Expr, element: hl.Expr, taps: hl.RDom) -> hl.Expr:
        weight = prefetching(weight, taps, self._inputs)
        return dtypes.product(weight, element, self._inputs, self._problem.has_long_sums)

    def sums(self, accumulator: hl.Func) -> tuple[hl.Func, hl.Expr]:
        """Return the finished accumulator, and its value for the result at `[x, y, z, c, n]`."""
        sums = func("sums", HERE, dtypes.total(accumulator[HERE], self._inputs))
        return sums, interleaved(sums, self._problem.phases, *in_group(self._problem.forward), n)

    def _stored(self, channel: hl.Expr, tap: Sequence[hl.Expr]) -> hl.Expr:
        sides = (channel, c) if isinstance(self._problem, Conv) else (c, channel)
        return self._inputs["w"][*tap, *sides, g]


def centred(weight: hl.Expr, problem: DataPass, inputs: Inputs, channel: hl.Expr) -> hl.Expr:
    """Take any zero point off the weight for an output channel, which may be past the last."""
    within = hl.min(channel, problem.forward.out_channels - 1)
    return dtypes.centred(weight, problem.factors[1], inputs, scaled_channel(problem, within))


def in_group(conv: Conv) -> tuple[hl.Expr, hl.Expr]:
    """Return output channel `c` as its number within its group, and the group."""
    if conv.groups == 1:
        return c, hl.i32(0)
    return c % conv.group_outputs, hl.min(c // conv.group_outputs, conv.groups - 1)


def _in_packs(inputs: Inputs, problem: DataPass, depth: int) -> hl.Func:
    """Return the input with each group filled up with zeros to `depth` channels: whole packs."""
    data, conv = inputs[problem.inputs[0].name], problem.forward
    if depth == conv.group_inputs:
        return data
    group, within = (c // depth, c % depth) if conv.groups > 1 else (0, c)
    channel = group * conv.group_inputs + hl.min(hl.likely(within), conv.group_inputs - 1)
    value = hl.select(within < conv.group_inputs, hl.likely(data[x, y, z, channel, n]), 0)
    return func("in_packs", (x, y, z, c, n), value)
