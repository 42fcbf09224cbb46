"""Direct convolution for the tiles in which Winograd's algorithm would mix unlike magnitudes.

Every output of a tile carries the rounding error of the whole patch. That is harmless while each
window holds something near the patch's largest magnitude. It is not beside a NaN, an infinity or a
marker for missing data, nor for a window of zeros.
"""

import functools
from dataclasses import dataclass

import halide as hl
import numpy as np

from hlprims.algorithms.base import c, domain, func, x, y
from hlprims.algorithms.conv_weights import i
from hlprims.algorithms.forms.tiling import (
    Grid,
    Tiled,
    Transform,
    a,
    b,
    block,
    channel_blocks,
    phase_of,
    strip,
    t,
    transform,
)
from hlprims.problems.conv import DataPass
from hlprims.problems.winograd import by_phase, phases, safe_ratio, taps

_SAFE = (2.0**-64, 2.0**64)
"""Magnitudes between these leave the transforms and the weights ample room in float32."""


@dataclass(frozen=True)
class Screen:
    """Magnitudes are kept as their bits, which order as integers do and have NaN on top."""

    peak: hl.Func
    """The largest magnitude of the pixel `[x, y]`, over its channels."""
    largest: hl.Func
    """The largest peak in a patch. It is indexed `[t, strip]`, as are the next two."""
    least: hl.Func
    """The least, among a tile's windows, of the largest peak in the window."""
    is_unsafe: hl.Func
    channels: hl.RDom
    points: hl.RDom
    outputs: hl.RDom


@dataclass(frozen=True)
class Fallback:
    screen: Screen
    pixels: hl.Func
    """A patch as it came, indexed `[c, a, b, t, strip]`."""
    weights: Transform
    """The taps, indexed `[c, a, b, input channel]`."""
    accumulator: hl.Func
    """The sum over one `block` of input channels, which is its last index."""
    sums: hl.Func
    terms: hl.RDom
    blocks: hl.RDom
    outputs: hl.RDom


def fall_back(
    problem: DataPass, inputs: Tiled, source: hl.Func, elements: Grid, product: hl.Func
) -> Fallback:
    """Overwrite the first points of each unsafe tile's `product` with its finished sums."""
    accumulator, sums = hl.funcs("fallback_accumulator fallback_sums")
    axes, point = [slide.axis for slide in inputs.window.slides[:2]], (c, a, b, t, strip)
    pixels, weights = func("pixels", point, elements(a, b)), _taps(inputs)

    count = by_phase(problem.forward).in_channels
    terms, blocks, ic = channel_blocks(count, inputs.depth, kx=taps(axes[0]), ky=taps(axes[1]))
    _, *phase = phase_of(ic, problem.forward.in_channels, axes)
    for axis, tap, offset in zip(axes, (terms.y, terms.z), phase, strict=True):
        # The tap that a phase lacks lies outside the window, where even a weight of 0 may not read.
        if axis.kernel % phases(axis):
            terms.where(tap * axis.stride + offset < axis.kernel)
    element = pixels[ic, a + terms.y, b + terms.z, t, strip]
    accumulator[*point, block] = 0.0
    accumulator[*point, block] += weights.whole[c, terms.y, terms.z, ic] * element
    sums[point] = 0.0
    sums[point] += accumulator[*point, blocks.x]

    screen, outputs = _screen(inputs, source, count), _grid(*inputs.tile)
    outputs.where(screen.is_unsafe[t, strip])
    product[c, outputs.x, outputs.y, t, strip] = sums[c, outputs.x, outputs.y, t, strip]
    return Fallback(screen, pixels, weights, accumulator, sums, terms, blocks, outputs)


def _taps(inputs: Tiled) -> Transform:
    """Undo the transform of the weights, so that they need not be stored a second time."""
    if given := inputs.filter_taps:
        same = [np.eye(m.filter.shape[1]) for m in inputs.matrices]
        return transform("taps", same, (c, i), lambda u, v: given[c, u, v, i])
    back = [m.taps_from_points for m in inputs.matrices]
    return transform("taps", back, (c, i), lambda u, v: inputs["w"][u, v, i, c])


def _screen(inputs: Tiled, source: hl.Func, count: int) -> Screen:
    peak, largest, least = hl.funcs("peak largest least")
    slides, (left, top), tile = inputs.window.slides[:2], inputs.corner(), (t, strip)

    channels = domain(ic=count)
    magnitude = hl.reinterpret(hl.Int(32), source[channels.x, x, y]) & 0x7FFFFFFF
    peak[x, y] = 0
    peak[x, y] = hl.max(peak[x, y], magnitude)

    points = _grid(*(len(m.patch) for m in inputs.matrices))
    largest[tile] = 0
    largest[tile] = hl.max(largest[tile], peak[left + points.x, top + points.y])

    # Through a stride a pixel stands for all its phases, so it counts only if the window has all.
    outputs, held = _grid(*inputs.tile), [s.axis.kernel // phases(s.axis) for s in slides]
    window = (peak[left + outputs.x + u, top + outputs.y + v] for u, v in np.ndindex(*held))
    (column, row, _), (width, height), top_bits = inputs.place(), inputs.tile, hl.Int(32).max()
    is_real = (column * width + outputs.x < slides[0].out) & (
        row * height + outputs.y < slides[1].out
    )
    least[tile] = top_bits
    least[tile] = hl.min(
        least[tile], hl.select(is_real, functools.reduce(hl.max, window), top_bits)
    )

    high, low = hl.i32(largest[tile]), hl.i32(least[tile])
    # Fast math assumes finite numbers, so only those are multiplied.
    finite = hl.reinterpret(hl.Float(32), hl.min(low, _bits(_SAFE[1])))
    limit = finite * hl.f32(safe_ratio(inputs.matrices, count, inputs.depth))
    is_uneven = high > hl.reinterpret(hl.Int(32), limit)
    is_extreme = (high < _bits(_SAFE[0])) | (high > _bits(_SAFE[1]))
    # Where all is 0, or every window has a NaN, either algorithm gives the same.
    is_moot = (high == 0) | (low > _bits(np.inf))
    is_unsafe = func("is_unsafe", tile, (is_uneven | is_extreme) & ~is_moot)
    return Screen(peak, largest, least, is_unsafe, channels, points, outputs)


def _grid(width: int, height: int) -> hl.RDom:
    return domain(dx=width, dy=height)


def _bits(magnitude: float) -> int:
    return int(np.float32(magnitude).view(np.int32))
