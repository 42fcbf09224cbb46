"""Direct convolution."""

from dataclasses import dataclass, replace

import halide as hl

from hlprims.algorithms import post
from hlprims.algorithms.base import Inputs, Stages, c, g, n, x, y, z
from hlprims.algorithms.window import slides
from hlprims.problems.conv import Conv


@dataclass(frozen=True)
class DirectStages(Stages):
    source: hl.Func
    """The input, with the zeros that the sum reads to its left and right."""
    accumulator: hl.Func
    """Indexed `[x, y, z, c, g, n]`, with `c` counted within the group `g`."""
    sums: hl.Func
    """The finished accumulator, for a schedule that keeps it in memory."""
    taps: hl.RDom
    """Input channel, kx, ky and kz."""


def direct(
    conv: Conv, inputs: Inputs, skip_columns: bool = False, overhang: bool = False
) -> DirectStages:
    """Sum over each window. Taps on rows of padding are left out; if asked, those on columns too.

    With `overhang`, the sums are defined past the end of a row, so that a tile may run over it.
    """
    source, accumulator, sums, result = hl.funcs("source accumulator sums result")
    across, down, deep = window = slides(conv.window, inputs)
    taps = hl.RDom([(0, conv.group_inputs), *((0, s.axis.kernel) for s in window)], "tap")
    ic, kx, ky, kz = taps.x, taps.y, taps.z, taps.w
    for slide, output, tap in [(deep, z, kz), (down, y, ky)] + [(across, x, kx)] * skip_columns:
        if slide.padded:
            taps.where(hl.likely(slide.inside(slide.position(output, tap))))

    # An axis with one tap passes over cells. The source leaves them out, and so does a copy of it.
    (sx, across), (sy, down), (sz, deep) = (slide.thinned() for slide in window)
    across = replace(across, padded=across.padded or overhang)
    cell = inputs["x"][across.clamp(x) * sx, y * sy, z * sz, c, n]
    zeros = across.padded and not skip_columns
    source[x, y, z, c, n] = hl.select(across.inside(x), hl.likely(cell), 0.0) if zeros else cell

    ix, iy, iz = across.position(x, kx), down.position(y, ky), deep.position(z, kz)
    accumulator[x, y, z, c, g, n] = 0.0
    accumulator[x, y, z, c, g, n] += (
        inputs["w"][kx, ky, kz, ic, c, g]
        * source[ix, down.clamp(iy), deep.clamp(iz), g * conv.group_inputs + ic, n]
    )
    sums[x, y, z, c, g, n] = accumulator[x, y, z, c, g, n]

    value = sums[x, y, z, *_within_group(conv), n]
    if conv.bias:
        value += inputs["bias"][c]
    result[x, y, z, c, n] = post.apply(conv.post, value, (x, y, z, c, n), inputs)
    return DirectStages((result,), source, accumulator, sums, taps)


def _within_group(conv: Conv) -> tuple[hl.Expr, hl.Expr]:
    if conv.groups == 1:
        return c, hl.i32(0)
    return c % conv.group_outputs, hl.min(c // conv.group_outputs, conv.groups - 1)
