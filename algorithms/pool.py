"""Max and average pooling, forward and backward.

    best[x, y, z, c, n] = max(best[x, y, z, c, n], source[x * stride + kx - pad, ..., c, n])
    total[x, y, z, c, n] += source[x * stride + kx - pad, ..., c, n]

Backward, each output adds its gradient to the elements that it was made from. In every pass the
window leaves out the taps that lie on padding.

These run as they stand under `DirectPoolSchedule`. The default schedules run the faster forms in
`forms/separable_pool.py` and `forms/scatter.py`.
"""

import math
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, n, x, y, z
from hlprims.algorithms.forms import dtypes, maxima, pooling
from hlprims.algorithms.forms.pooling import HERE, Pooling
from hlprims.problems.pool import AvgPool, MaxPool


def max_pool(pool: MaxPool, inputs: Pooling) -> "PoolStages":
    best, source = hl.Func("accumulator"), pooling.source(pool, inputs)
    taps, (ix, iy, iz) = inputs.taps()

    best[x, y, z, c, n] = hl.f32(-math.inf)
    best[x, y, z, c, n] = maxima.largest([best[x, y, z, c, n], source[ix, iy, iz, c, n]])
    return PoolStages(pooling.maximum(pool, inputs, best[HERE]), best, taps)


def max_pool_with_indices(pool: MaxPool, inputs: Pooling) -> "PoolStages":
    best, source = hl.Func("accumulator"), pooling.source(pool, inputs)
    taps, (ix, iy, iz) = inputs.taps()
    first, index = inputs.first_index(pool), inputs.index(pool, (x, y, z), taps)

    best[x, y, z, c, n] = (hl.f32(-math.inf), first)
    value, where = hl.f32(best[x, y, z, c, n][0]), hl.i32(best[x, y, z, c, n][1])
    best[x, y, z, c, n] = maxima.first_largest([(value, where), (source[ix, iy, iz, c, n], index)])
    return PoolStages(pooling.maximum(pool, inputs, value, where), best, taps)


def avg_pool(pool: AvgPool, inputs: Pooling) -> "PoolStages":
    total, source = hl.Func("accumulator"), pooling.source(pool, inputs)
    taps, (ix, iy, iz) = inputs.taps()

    total[x, y, z, c, n] = dtypes.term(0.0, pool)
    total[x, y, z, c, n] += dtypes.term(source[ix, iy, iz, c, n], pool)
    return PoolStages(pooling.mean(pool, inputs, total[HERE]), total, taps)


def max_pool_backward(pool: MaxPool, inputs: Pooling) -> "PoolStages":
    """An index is only ever compared, so a wrong one cannot lead out of bounds."""
    dx, dy = hl.Func("accumulator"), pooling.source(pool, inputs)
    taps, (ox, oy, oz), (ix, iy, iz) = inputs.taps_of_all_outputs()
    chosen = dtypes.as_index(inputs["indices"][ox, oy, oz, c, n])
    is_chosen = chosen == inputs.index(pool, (ox, oy, oz), taps)

    dx[x, y, z, c, n] = dtypes.term(0.0, pool)
    dx[ix, iy, iz, c, n] += dtypes.term(hl.select(is_chosen, dy[ox, oy, oz, c, n], 0.0), pool)
    return PoolStages(pooling.gradient(pool, dx), dx, taps, dy)


def avg_pool_backward(pool: AvgPool, inputs: Pooling) -> "PoolStages":
    dx, share = hl.Func("accumulator"), pooling.share(pool, inputs)
    taps, (ox, oy, oz), (ix, iy, iz) = inputs.taps_of_all_outputs()

    dx[x, y, z, c, n] = dtypes.term(0.0, pool)
    dx[ix, iy, iz, c, n] += dtypes.term(share[ox, oy, oz, c, n], pool)
    return PoolStages(pooling.gradient(pool, dx), dx, taps, share)


@dataclass(frozen=True)
class PoolStages(Stages):
    accumulator: hl.Func
    """Indexed `[x, y, z, c, n]`, as the result is."""
    taps: hl.RDom
    """kx, ky and kz. Backward, they are followed by the outputs: ox, oy and oz."""
    gradients: hl.Func | None = None
    """Backward, what each output passes on."""
