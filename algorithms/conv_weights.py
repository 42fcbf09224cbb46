"""The gradients of convolution for its weights and its bias.

    dw[kx, ky, kz, i, o] += source[i, ox * stride + kx - pad, ..., n] * dy[o, ox, oy, oz, n]
    db[c] += dy[c, ox, oy, oz, n]

Both are sums over all outputs and images, which are taken a `CHUNK` at a time.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, g, n, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.chunks import CHUNK, Chunked, Chunks, Total
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems.conv import ConvBackwardWeights, channel_run
from hlprims.problems.window import out_shape

i, o, kx, ky, kz = hl.vars("i o kx ky kz")
"""Input and output channels, counted within the group `g`, and taps."""

BIAS_PIXELS = 256
"""So many pixels lose nothing that matters in a float32 sum. Such sums are added in float64."""
BIAS_SPLITS = (4, 4, 1, 4)
"""Along x, y, z and n. Two axes that are split give the 16 tasks that the rules aim for."""


def direct(conv: ConvBackwardWeights, inputs: Chunked) -> "WeightsStages":
    """For each tap, sum the element under it times the output's gradient."""
    source, dy, accumulator, dw = hl.funcs("source dy accumulator dw")
    window, axes = inputs.window, (i, o, kx, ky, kz, g)
    pixels, (*output, image) = inputs.chunks.pixels()

    source[i, x, y, z, n, g] = window.padded(inputs["x"], channel(i, conv.group_inputs), n)
    dy[o, x, y, z, n, g] = inputs["dy"][
        inputs.chunks.clamped(x), y, z, channel(o, conv.group_outputs), n
    ]
    element = source[i, *window.positions(pixels, output, (kx, ky, kz)), image, g]

    accumulator[*axes, *CHUNK] = 0.0
    accumulator[*axes, *CHUNK] += element * dy[o, *output, image, g]
    total = inputs.chunks.total("dw", axes, accumulator, conv.has_long_sums)

    within, group = (o % conv.group_outputs, o // conv.group_outputs) if conv.groups > 1 else (o, 0)
    dw[kx, ky, kz, i, o] = dtypes.rounded(total.merged[i, within, kx, ky, kz, group], conv.dtype)
    db, bias = bias_gradient(conv, inputs)
    return WeightsStages((dw, db), source, dy, accumulator, pixels, total, bias)


def bias_gradient(conv: ConvBackwardWeights, inputs: Windowed) -> tuple[hl.Func, "BiasStages"]:
    accumulator, db = hl.funcs("db_accumulator db")
    _, height, width = out_shape(conv.window)
    box = (min(width, BIAS_PIXELS), min(height, max(BIAS_PIXELS // width, 1)), 1, 1)
    sizes = [*(slide.out for slide in inputs.window.slides), inputs.batch]
    chunks = Chunks(sizes, box, BIAS_SPLITS)
    pixels, (*output, image) = chunks.pixels()

    accumulator[c, *CHUNK] = 0.0
    accumulator[c, *CHUNK] += inputs["dy"][*output, c, image]
    total = chunks.total("db", [c], accumulator, is_long=True)
    db[c] = dtypes.rounded(total.merged[c], conv.dtype)
    return db, BiasStages(accumulator, pixels, total)


def channel(within: hl.Var, per_group: int) -> hl.Expr:
    """Return a channel of group `g`. Past the end of the group, its last few channels repeat."""
    run = channel_run(per_group)
    first = hl.min(hl.likely(within // run), per_group // run - 1) * run
    return g * per_group + first + within % run


@dataclass(frozen=True)
class BiasStages:
    accumulator: hl.Func
    """One chunk's part of the gradient, indexed `[c, *CHUNK]`."""
    pixels: hl.RDom
    """The chunk's pixels."""
    total: Total


@dataclass(frozen=True)
class WeightsStages(Stages):
    source: hl.Func
    """`x`, indexed `[i, x, y, z, n, g]`."""
    dy: hl.Func
    """The output gradient, indexed `[o, x, y, z, n, g]`."""
    accumulator: hl.Func
    """One chunk's part of the gradient, indexed `[i, o, kx, ky, kz, g, *CHUNK]`."""
    pixels: hl.RDom
    """The chunk's pixels: x, y, z and image."""
    total: Total
    bias: BiasStages
