"""What direct convolution multiplies and adds, in any pass, type and grouping.

A group's channels are filled up to whole packs, zero points are made up for, and a strided backward
pass keeps the sums of each phase apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, c, domain, func, g, n, phase, x, y, z
from hlprims.algorithms.forms import dtypes, row_scales, zero_points
from hlprims.algorithms.forms.epilogue import scaled_channel
from hlprims.algorithms.forms.prefetch import prefetching
from hlprims.algorithms.forms.reversed_slide import interleaved
from hlprims.algorithms.forms.row_scales import ScaledRows
from hlprims.algorithms.forms.slide import Slide
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import Conv, DataPass
from hlprims.problems.tensor import round_up
from hlprims.problems.window import kernel_shape

HERE = (x, phase, y, z, c, g, n)
"""The index of the sum for column `x * phases + phase`, and channel `c` of the group `g`."""


@dataclass(frozen=True)
class ByTap:
    """The stages of a convolution whose floats are rounded to integers."""

    pixels: ScaledRows
    """A row is the channels of one group, at `[x, y, z, g, n]`."""
    sums: hl.Func
    """It stands for the accumulator, and has the tap as three more indices."""
    total: hl.Func
    taps: hl.RDom


class Operands:
    def __init__(self, problem: DataPass, inputs: Windowed) -> None:
        self._problem, self._inputs, conv = problem, inputs, problem.forward
        self.channels = round_up(conv.group_inputs, inputs.factors.pack)
        """The input channels of a group."""
        padded = inputs.window.padded(_in_packs(inputs, problem, self.channels), c, n)
        self.padded = self.source = func("source", (x, y, z, c, n), padded)
        self.rows = None
        if problem.rounded_to:
            self.rows = _scaled_pixels(self.padded, inputs.window.slides[0], conv, self.channels)
            group, within = (c // self.channels, c % self.channels) if conv.groups > 1 else (0, c)
            integer = self.rows.integers[within, x, y, z, group, n]
            self.source = func("rounded", (x, y, z, c, n), integer)

        *tap, i = hl.vars("kx ky kz i")
        weight = centred(self._stored(i, tap), problem, inputs, g * conv.group_outputs + c)
        self.weights = func("weights", (*tap, i, c, g), weight)
        self.offsets, self.start = zero_points.by_window(
            problem, inputs, self._stored, self.channels
        )

    def product(self, weight: hl.Expr, element: hl.Expr, taps: hl.RDom) -> hl.Expr:
        weight = prefetching(weight, taps, self._inputs)
        return dtypes.product(weight, element, self._inputs, self._problem.has_long_sums)

    def by_tap(self, accumulator: hl.Func, taps: hl.RDom) -> ByTap | None:
        """Rounded pixels have scales of their own, so the taps' sums are added up as floats."""
        if not self.rows:
            return None
        pairs = zip((taps.y, taps.z, taps.w), hl.vars("kx ky kz"), strict=True)
        sums, total = accumulator.update().rfactor(list(pairs)), hl.Func("total")
        depth, height, width = kernel_shape(self._problem.window)
        each = domain(kx=width, ky=height, kz=depth)
        tap, pack = (each.x, each.y, each.z), self._inputs.factors.pack
        pixel = self.rows.stored_scale(*self._inputs.window.positions(each, (x, y, z), tap), g, n)
        weights = row_scales.packed_scale(lambda i: self._stored(i, tap), self.channels, pack)
        total[HERE] = 0.0
        total[HERE] += row_scales.rescaled(sums[*HERE, *tap], weights, pixel)
        return ByTap(self.rows, sums, total, each)

    def sums(self, accumulator: hl.Func) -> tuple[hl.Func, hl.Expr]:
        """Return the finished accumulator, and its value for the result at `[x, y, z, c, n]`."""
        total = accumulator[HERE] if self.rows else dtypes.total(accumulator[HERE], self._inputs)
        sums = func("sums", HERE, total)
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


def _scaled_pixels(source: hl.Func, row: Slide, conv: Conv, channels: int) -> ScaledRows:
    """Scales are found in groups, the last of which may pass the end of the row."""
    column = x if row.padded else hl.min(x, row.size - 1)

    def element(channel: hl.Expr) -> hl.Expr:
        return source[column, y, z, g * channels + channel, n]

    return row_scales.scaled_rows("pixel", element, (x, y, z, g, n), channels, conv.precision)


def _in_packs(inputs: Inputs, problem: DataPass, depth: int) -> hl.Func:
    """Return the input with each group filled up with zeros to `depth` channels: whole packs."""
    data, conv = inputs[problem.inputs[0].name], problem.forward
    if depth == conv.group_inputs:
        return data
    group, within = (c // depth, c % depth) if conv.groups > 1 else (0, c)
    channel = group * conv.group_inputs + hl.min(hl.likely(within), conv.group_inputs - 1)
    value = hl.select(within < conv.group_inputs, hl.likely(data[x, y, z, channel, n]), 0)
    return func("in_packs", (x, y, z, c, n), value)
