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
from hlprims.algorithms.base import Inputs, Stages, domain
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.codes import Codes, Staged, block
from hlprims.algorithms.forms.prefetch import prefetching
from hlprims.algorithms.gemm import i, j
from hlprims.problems.low_bit_gemm import LowBitGemm


def low_bit_gemm(problem: LowBitGemm, inputs: Inputs) -> "LowBitStages":
    parts, sums, result = hl.funcs("parts sums result")
    codes, pack = Codes(problem, inputs), inputs.factors.pack
    a, factors, b = codes.staged(), codes.factors(), domain(block=problem.blocks)
    k = domain(k_unit=pack, k_phase=codes.phases, k_word=problem.words)

    # One zero point for all columns is taken off for free, by starting from its product.
    shared = 0 if problem.has_zero_points else -(1 << problem.bits - 1)
    starts = hl.Func("starts")
    starts[block, i] = a.totals[block, i] * shared
    term = a.terms[(block * problem.words + k.z) * pack + k.x, k.y, i]
    code = factors[j * pack + k.x, k.y, k.z, block]
    parts[j, i, block] = starts[block, i] if shared else dtypes.total(0, inputs)
    parts[j, i, block] += dtypes.product(prefetching(code, k, inputs), term, inputs)

    part, scale = hl.f32(parts[j, i, b.x]), codes.scale(j, b.x)
    if problem.has_zero_points:
        part -= codes.zero_point(j, b.x) * hl.f32(a.totals[b.x, i])
    sums[j, i] = 0.0
    sums[j, i] += part * (scale * a.steps[b.x, i][0] if a.steps else scale)

    result[j, i] = scalar.apply(problem.post, hl.f32(sums[j, i]), (j, i), inputs, problem.y)
    return LowBitStages((result,), a, starts if shared else a.totals, factors, parts, k, sums, b.x)


@dataclass(frozen=True)
class LowBitStages(Stages):
    a: Staged
    offsets: hl.Func
    """What the product reads of `a`'s totals. Indexed `[block, i]`."""
    codes: hl.Func
    """Indexed `[unit, phase, word, block]`."""
    parts: hl.Func
    """Indexed `[j, i, block]`."""
    terms: hl.RDom
    """The unit, the phase and the word within a block."""
    sums: hl.Func
    """Indexed `[j, i]`."""
    blocks: hl.RVar
