"""The gradients of convolution for its weights and its bias."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, c, g, n, x, y, z
from hlprims.algorithms.chunks import Chunks, Total, chunk, merge, share, total
from hlprims.algorithms.window import slides
from hlprims.problems.conv import ConvBackwardWeights
from hlprims.problems.window import out_sizes

i, o, kx, ky, kz = hl.vars("i o kx ky kz")
"""Input and output channels, counted within the group `g`, and taps."""

BIAS_BOX, BIAS_SHARES = (256, 4, 1, 1), 16


@dataclass(frozen=True)
class BiasStages:
    subtotal: hl.Func
    """Indexed `[c, share]`."""
    cells: hl.RDom
    merged: hl.Func


@dataclass(frozen=True)
class WeightsStages(Stages):
    source: hl.Func
    """`x`, indexed `[i, x, y, z, n, g]`, with zeros to its left and right."""
    errors: hl.Func
    """`dy`, indexed `[o, x, y, z, n, g]`."""
    accumulator: hl.Func
    """One chunk's part of the gradient, indexed `[i, o, kx, ky, kz, g, chunk]`."""
    cells: hl.RDom
    """The chunk's x, y, z and image."""
    total: Total
    bias: BiasStages


def direct(
    conv: ConvBackwardWeights,
    inputs: Inputs,
    box: tuple[int, int, int, int],
    shares: int,
    skip_columns: bool,
) -> WeightsStages:
    """For each tap, sum the cell under it times the output's error, a `box` of outputs at a time.

    Outputs whose tap is on a row of padding are left out; if asked, those on a column too.
    """
    source, errors, accumulator = hl.funcs("source errors accumulator")
    across, down, deep = slides(conv.window, inputs)
    chunks = Chunks(output_sizes(conv, inputs), box, shares)
    cells, (ox, oy, oz, image) = chunks.cells("cell")
    for slide, output, tap in [(deep, oz, kz), (down, oy, ky)] + [(across, ox, kx)] * skip_columns:
        if slide.padded:
            cells.where(slide.inside(slide.position(output, tap)))

    (sx, across), (sy, down), (sz, deep) = (s.thinned() for s in (across, down, deep))
    cell = inputs["x"][across.clamp(x) * sx, y * sy, z * sz, channel(i, conv.group_inputs), n]
    source[i, x, y, z, n, g] = hl.select(across.inside(x), cell, 0.0) if across.padded else cell
    errors[o, x, y, z, n, g] = inputs["dy"][x, y, z, channel(o, conv.group_outputs), n]

    ix, iy, iz = across.position(ox, kx), down.position(oy, ky), deep.position(oz, kz)
    axes = (i, o, kx, ky, kz, g)
    accumulator[*axes, chunk] = 0.0
    accumulator[*axes, chunk] += (
        source[i, ix, down.clamp(iy), deep.clamp(iz), image, g] * errors[o, ox, oy, oz, image, g]
    )
    sums = total(chunks, axes, lambda number: accumulator[*axes, number])
    db, bias = bias_gradient(conv, inputs)
    results = (ungrouped(conv, sums.merged), db)
    return WeightsStages(results, source, errors, accumulator, cells, sums, bias)


def bias_gradient(conv: ConvBackwardWeights, inputs: Inputs) -> tuple[hl.Func, BiasStages]:
    subtotal, merged, db = hl.funcs("bias_subtotal bias_merged db")
    sizes = output_sizes(conv, inputs)
    box = [min(s, b) if isinstance(s, int) else b for s, b in zip(sizes, BIAS_BOX, strict=True)]
    chunks = Chunks(sizes, box, BIAS_SHARES)
    cells = hl.RDom([*((0, side) for side in box), (0, chunks.run)], "bias_cell")
    ox, oy, oz, image = chunks.locate(cells, chunks.dealt(cells, cells[4]))
    subtotal[c, share] = 0.0
    subtotal[c, share] += inputs["dy"][ox, oy, oz, c, image]
    merge(merged, chunks, [c], subtotal)
    db[c] = merged[c]
    return db, BiasStages(subtotal, cells, merged)


def output_sizes(conv: ConvBackwardWeights, inputs: Inputs) -> list[Size]:
    """Return the extent of `dy` along x, y, z and n."""
    sizes = [inputs.size(*pair) for pair in out_sizes(conv.window).items()]
    return [*sizes[::-1], inputs.size("mb", conv.batch)]


def channel(within: hl.Var, per_group: int) -> hl.Expr:
    """Return a channel of group `g`. A tile that overhangs the group repeats its last."""
    return g * per_group + hl.min(hl.likely(within), per_group - 1)


def ungrouped(conv: ConvBackwardWeights, grouped: hl.Func) -> hl.Func:
    """Return `[i, o, kx, ky, kz, g]` as dw, whose output channels run through all groups."""
    dw = hl.Func("dw")
    within, group = (o % conv.group_outputs, o // conv.group_outputs) if conv.groups > 1 else (o, 0)
    dw[kx, ky, kz, i, o] = grouped[i, within, kx, ky, kz, group]
    return dw
