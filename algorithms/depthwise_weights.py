"""The gradients of depthwise convolution for its weights and its bias.

    dw[kx, ky, kz, c] += source[ox * stride + kx - pad, ..., c, n] * dy[ox, oy, oz, c, n]

The bias is the weight of one more tap, which reads 1 everywhere. So one pass over `dy` gives both.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, n, x, y, z
from hlprims.algorithms.conv_weights import i, kx, ky, kz
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.chunks import CHUNK, Chunked, Total
from hlprims.problems.conv import ConvBackwardWeights


def depthwise(conv: ConvBackwardWeights, inputs: Chunked) -> "DepthwiseWeightsStages":
    """For each tap, sum the element under it times the output's gradient."""
    source, dy, accumulator, dw, db = hl.funcs("source dy accumulator dw db")
    window, chunks, bias_tap = inputs.window, inputs.chunks, conv.window[-1].kernel
    pixels, (*output, image) = chunks.pixels()

    source[x, y, z, c, n] = window.padded(inputs["x"], c // conv.group_outputs, n)
    dy[x, y, z, c, n] = chunks.masked(x, inputs["dy"][chunks.clamped(x), y, z, c, n])
    at = window.positions(pixels, output, (hl.min(kx, bias_tap - 1), ky, kz), kx == bias_tap)
    pixels.where((kx < bias_tap) | ((ky == 0) & (kz == 0)))
    # A gradient of 0 would not hide an infinite element, so that is masked as well.
    element = hl.select(kx == bias_tap, 1.0, chunks.masked(output[0], source[*at, c, image]))

    accumulator[c, kx, ky, kz, *CHUNK] = 0.0
    accumulator[c, kx, ky, kz, *CHUNK] += element * dy[*output, c, image]
    # A plane yields only a few sums, so float64 costs it less than the loops over runs would.
    is_wide = conv.has_long_sums or conv.layout == "plain"
    total = chunks.total("dw", (c, kx, ky, kz), accumulator, is_wide)

    dw[kx, ky, kz, i, c] = dtypes.rounded(total.merged[c, kx, ky, kz], conv.dtype)
    db[c] = dtypes.rounded(total.merged[c, bias_tap, 0, 0], conv.dtype)
    return DepthwiseWeightsStages((dw, db), source, dy, accumulator, pixels, total)


@dataclass(frozen=True)
class DepthwiseWeightsStages(Stages):
    source: hl.Func
    """`x`, indexed `[x, y, z, c, n]` by the output channel that reads it."""
    dy: hl.Func
    """The output gradient, indexed alike."""
    accumulator: hl.Func
    """One chunk's part, indexed `[c, kx, ky, kz, *CHUNK]`. The bias's tap follows the first row."""
    pixels: hl.RDom
    """The chunk's pixels: x, y, z and image."""
    total: Total
