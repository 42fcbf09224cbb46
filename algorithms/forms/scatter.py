"""The gradient of max pooling as a scatter, whose work does not grow with the window."""

import math
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Stages, c, domain, func, n, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.pooling import HERE
from hlprims.algorithms.forms.slide import slides
from hlprims.problems.pool import MaxPoolBackward

place = hl.Var("place")


@dataclass(frozen=True)
class ScatterStages(Stages):
    places: hl.Func
    """Where each output's gradient goes: one past the image, if its index names no real tap."""
    total: hl.Func
    """Indexed `[place, c, n]`."""
    outputs: hl.RDom


def max_pool_backward(pool: MaxPoolBackward, inputs: Inputs) -> ScatterStages:
    window = slides(pool.window, inputs)
    index, pixels = dtypes.as_index(inputs["indices"][HERE]), math.prod(s.size for s in window)
    is_real, found, step = index >= 0, hl.i32(0), hl.i32(1)
    for slide, output in zip(window, (x, y, z), strict=True):
        radix = slide.size if pool.indices == "plane" else slide.axis.kernel
        index, digit = hl.i32(hl.u32(index) // hl.u32(radix)), hl.i32(hl.u32(index) % hl.u32(radix))
        position = digit if pool.indices == "plane" else slide.position(output, digit)
        is_real &= slide.inside(position) & slide.holds(output, position)
        found, step = found + position * step, step * slide.size
    places = func("places", HERE, hl.select(is_real & (index == 0), found, pixels))

    ox, oy, oz = (slide.out for slide in window)
    at, total = domain(ox=ox, oy=oy, oz=oz), hl.Func("total")
    there = (at.x, at.y, at.z, c, n)
    dy = dtypes.widened(inputs["dy"][there], pool.dtype)
    total[place, c, n] = dtypes.term(0.0, pool)
    total[hl.unsafe_promise_clamped(places[there], 0, pixels), c, n] += dtypes.term(dy, pool)

    own = (z * window[1].size + y) * window[0].size + x
    result = func("result", HERE, dtypes.rounded_sum(hl.f32(total[own, c, n]), pool.dtype))
    return ScatterStages((result,), places, total, at)
