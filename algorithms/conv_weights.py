"""The gradients of convolution for its weights and its bias."""

from collections.abc import Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, c, g, n, promised, x, y, z
from hlprims.algorithms.chunks import CHUNK, Chunks, Total, total
from hlprims.algorithms.window import slides
from hlprims.problems.conv import ConvBackwardWeights
from hlprims.problems.window import out_shape, out_sizes

i, o, kx, ky, kz = hl.vars("i o kx ky kz")
"""Input and output channels, counted within the group `g`, and taps."""


@dataclass(frozen=True)
class BiasStages:
    accumulator: hl.Func
    """One chunk's part of the gradient, indexed `[c, *CHUNK]`."""
    cells: hl.RDom
    total: Total


@dataclass(frozen=True)
class WeightsStages(Stages):
    source: hl.Func
    """`x`, indexed `[i, x, y, z, n, g]`."""
    errors: hl.Func
    """`dy`, indexed `[o, x, y, z, n, g]`."""
    accumulator: hl.Func
    """One chunk's part of the gradient, indexed `[i, o, kx, ky, kz, g, *CHUNK]`."""
    cells: hl.RDom
    """The chunk's x, y, z and image."""
    total: Total
    bias: BiasStages


def direct(
    conv: ConvBackwardWeights,
    inputs: Inputs,
    box: Sequence[int],
    shares: Sequence[int],
    runs: Sequence[int],
    skip_columns: bool,
    zeros: bool,
) -> WeightsStages:
    """For each tap, sum the cell under it times the output's error, a `box` of outputs at a time.

    Outputs whose tap is on a row of padding are left out; if asked, those on a column too.
    Then the source needs no `zeros` beside its rows, unless a schedule copies whole rows of it.
    """
    source, errors, accumulator = hl.funcs("source errors accumulator")
    across, down, deep = slides(conv.window, inputs)
    chunks = Chunks(output_sizes(conv, inputs), box, shares)
    cells, (ox, oy, oz, image) = chunks.cells("cell")
    for slide, output, tap in [(deep, oz, kz), (down, oy, ky)] + [(across, ox, kx)] * skip_columns:
        if slide.padded:
            cells.where(slide.inside(slide.position(output, tap)))

    (sx, across), (sy, down), (sz, deep) = (s.thinned() for s in (across, down, deep))
    zeros = zeros and across.padded
    column = across.clamp(x) if zeros else x
    cell = inputs["x"][column * sx, y * sy, z * sz, channel(i, conv.group_inputs, runs[0]), n]
    source[i, x, y, z, n, g] = hl.select(across.inside(x), cell, 0.0) if zeros else cell
    errors[o, x, y, z, n, g] = inputs["dy"][x, y, z, channel(o, conv.group_outputs, runs[1]), n]

    ix, iy, iz = across.position(ox, kx), down.position(oy, ky), deep.position(oz, kz)
    if across.padded and not zeros:
        ix = promised(ix, across.size, inputs.origin)
    iy, iz = (s.clamp_to(at, s.size) if s.padded else at for s, at in ((down, iy), (deep, iz)))
    axes = (i, o, kx, ky, kz, g)
    accumulator[*axes, *CHUNK] = 0.0
    accumulator[*axes, *CHUNK] += source[i, ix, iy, iz, image, g] * errors[o, ox, oy, oz, image, g]
    sums = total("dw", chunks, axes, accumulator, conv.has_long_sums)
    db, bias = bias_gradient(conv, inputs)
    results = (ungrouped(conv, sums.merged), db)
    return WeightsStages(results, source, errors, accumulator, cells, sums, bias)


def bias_gradient(conv: ConvBackwardWeights, inputs: Inputs) -> tuple[hl.Func, BiasStages]:
    accumulator, db = hl.funcs("db_accumulator db")
    _, height, width = out_shape(conv.window)
    box = (min(width, 256), min(height, max(256 // width, 1)), 1, 1)
    chunks = Chunks(output_sizes(conv, inputs), box, (4, 4, 1, 4))
    cells, (ox, oy, oz, image) = chunks.cells("db_cell")
    accumulator[c, *CHUNK] = 0.0
    accumulator[c, *CHUNK] += inputs["dy"][ox, oy, oz, c, image]
    sums = total("db", chunks, [c], accumulator, is_long=True)
    db[c] = sums.merged[c]
    return db, BiasStages(accumulator, cells, sums)


def output_sizes(conv: ConvBackwardWeights, inputs: Inputs) -> list[Size]:
    """Return the extent of `dy` along x, y, z and n."""
    sizes = [inputs.size(*pair) for pair in out_sizes(conv.window).items()]
    return [*sizes[::-1], inputs.size("mb", conv.batch)]


def channel(within: hl.Var, per_group: int, run: int) -> hl.Expr:
    """Return a channel of group `g`. A tile that overhangs the group repeats its last `run`."""
    first = hl.min(hl.likely(within // run), per_group // run - 1) * run
    return g * per_group + first + within % run


def ungrouped(conv: ConvBackwardWeights, grouped: hl.Func) -> hl.Func:
    """Return `[i, o, kx, ky, kz, g]` as dw, whose output channels run through all groups."""
    dw = hl.Func("dw")
    within, group = (o % conv.group_outputs, o // conv.group_outputs) if conv.groups > 1 else (o, 0)
    dw[kx, ky, kz, i, o] = grouped[i, within, kx, ky, kz, group]
    return dw
