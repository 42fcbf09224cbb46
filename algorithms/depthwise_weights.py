"""The gradients of depthwise convolution for its weights and its bias.

The bias is the weight of one more tap, which reads 1 everywhere. So one pass over `dy` gives both.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, c, n, x, y, z
from hlprims.algorithms.chunks import CHUNK, Chunks, Total, total
from hlprims.algorithms.conv_weights import i, kx, ky, kz, output_sizes
from hlprims.algorithms.depthwise import cell, locate, padded_axes
from hlprims.algorithms.gather import Gather
from hlprims.algorithms.window import slides
from hlprims.problems.conv import ConvBackwardWeights


@dataclass(frozen=True)
class DepthwiseWeightsStages(Stages):
    source: hl.Func
    """`x`, indexed `[x, y, z, c, n]` by the output channel that reads it."""
    errors: hl.Func
    """`dy`, indexed alike."""
    accumulator: hl.Func
    """One chunk's part, indexed `[c, kx, ky, kz, *CHUNK]`. The bias's tap follows the first row."""
    cells: hl.RDom
    """The chunk's x, y, z and image."""
    total: Total


def depthwise(
    conv: ConvBackwardWeights,
    inputs: Inputs,
    box: Sequence[int],
    shares: Sequence[int],
    zeros: bool,
    overhang: bool = False,
) -> DepthwiseWeightsStages:
    """For each tap, sum the cell under it times the output's error, a `box` of outputs at a time.

    Taps on padding are left out, or read `zeros`. With `overhang`, the last box of a row is whole
    too, and what lies past the row counts as 0.
    """
    source, errors, accumulator, dw, db = hl.funcs("source errors accumulator dw db")
    window = padded_axes([Gather(s, s.size, s.padded) for s in slides(conv.window, inputs)], zeros)
    width, *others = output_sizes(conv, inputs)
    covered = (width + box[0] - 1) // box[0] * box[0] if overhang else width
    chunks = Chunks([covered, *others], box, shares)
    cells, (*outputs, image) = chunks.cells("cell")

    def in_row(column: hl.Expr, value: hl.Expr) -> hl.Expr:
        return hl.select(column < width, value, 0.0) if overhang else value

    source[x, y, z, c, n] = cell(inputs["x"], window, c // conv.group_outputs)
    column = hl.min(hl.likely(x), width - 1) if overhang else x
    errors[x, y, z, c, n] = in_row(x, inputs["dy"][column, y, z, c, n])

    bias_tap = conv.window[-1].kernel
    positions, conditions = locate(window, outputs, (hl.min(kx, bias_tap - 1), ky, kz))
    for condition in conditions:
        cells.where(hl.likely(condition | (kx == bias_tap)))
    cells.where((kx < bias_tap) | ((ky == 0) & (kz == 0)))
    # An error of 0 would not hide an infinite cell, so that is masked as well.
    under = hl.select(kx == bias_tap, 1.0, in_row(outputs[0], source[*positions, c, image]))
    accumulator[c, kx, ky, kz, *CHUNK] = 0.0
    accumulator[c, kx, ky, kz, *CHUNK] += under * errors[*outputs, c, image]

    sums = total("dw", chunks, (c, kx, ky, kz), accumulator, conv.has_long_sums)
    dw[kx, ky, kz, i, c] = sums.merged[c, kx, ky, kz]
    db[c] = sums.merged[c, bias_tap, 0, 0]
    return DepthwiseWeightsStages((dw, db), source, errors, accumulator, cells, sums)
