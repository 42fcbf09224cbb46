"""The product by weights of a few bits, a block at a time.

parts[j, i, block] += a[k, i] * codes[j, k]
sums[j, i] += scales[j, block] * (parts[j, i, block] - zero_points[j, block] * sum(a[k, i]))
result[j, i] = post_ops(sums[j, i])

So a code costs no arithmetic but its product. If many rows share the weights in float32, those are
worked out beforehand instead, and `gemm.py` multiplies them.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import scalar
from hlprims.algorithms.base import Inputs, Stages, domain, func
from hlprims.algorithms.forms.codes import Codes, Products, Staged, block
from hlprims.algorithms.gemm import i, j
from hlprims.problems.low_bit_gemm import LowBitGemm


def low_bit_gemm(problem: LowBitGemm, inputs: Inputs) -> "LowBitStages":
    parts, sums, result = hl.funcs("parts sums result")
    codes, b = Codes(problem, inputs), domain(block=problem.blocks)
    a, factors = codes.staged(), codes.factors()
    products = codes.products(a.terms, factors)

    # One zero point for all columns is taken off for free, by starting from its product.
    shared = 0 if problem.has_zero_points else codes.shift - (1 << problem.bits - 1)
    starts = func("starts", (block, i), a.totals[block, i] * shared)
    parts[j, i, block] = starts[block, i] if shared else hl.cast(a.totals.type(), 0)
    parts[j, i, block] += products.value

    part, scale = hl.f32(parts[j, i, b.x]), codes.scale(j, b.x)
    if problem.has_zero_points:
        part -= (codes.zero_point(j, b.x) - codes.shift) * hl.f32(a.totals[b.x, i])
    sums[j, i] = 0.0
    sums[j, i] += part * (scale * a.steps[b.x, i][0] if a.steps else scale)

    result[j, i] = scalar.apply(problem.post, hl.f32(sums[j, i]), (j, i), inputs, problem.y)
    offsets = starts if shared else a.totals
    return LowBitStages((result,), a, offsets, factors, products, parts, sums, b.x)


@dataclass(frozen=True)
class LowBitStages(Stages):
    a: Staged
    offsets: hl.Func
    """What the product reads of `a`'s totals. Indexed `[block, i]`."""
    codes: hl.Func
    """Indexed `[unit, phase, word, block]`."""
    products: Products
    parts: hl.Func
    """Indexed `[j, i, block]`."""
    sums: hl.Func
    """Indexed `[j, i]`."""
    blocks: hl.RVar
