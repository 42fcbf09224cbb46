"""The product by weights of a few bits."""

from collections.abc import Mapping, Sequence
from typing import Any

from hlprims.engine import chains
from hlprims.engine.arrays import Array
from hlprims.engine.requests import Request, primitive
from hlprims.ops.low_bit_gemm.entry import LOW_BIT_GEMM
from hlprims.problems.low_bit_gemm import LowBitGemm


@primitive
def low_bit_gemm(
    a: Any,
    blocks: Any,
    *,
    bits: int,
    block: int,
    has_zero_points: bool = False,
    rounds_a: bool = False,
    post: Sequence[chains.Step] = (),
    out: Any = None,
) -> Request:
    """Return a matrix of float32 times the one that `blocks` stands for, as `LowBitGemm` says."""
    arrays = {"a": a, "blocks": blocks} | chains.operands(post)
    options = (post, bits, block, has_zero_points, rounds_a)
    return Request(LOW_BIT_GEMM, _describe, arrays, options, out, None, None)


def _describe(arrays: Mapping[str, Array], post: Sequence[chains.Step], *coding: Any) -> LowBitGemm:
    a, columns = arrays["a"].shape, arrays["blocks"].shape[0]
    problem = LowBitGemm.of_shapes(a, (a[-1], columns), *coding)
    return problem.with_post(chains.chain(post, arrays, problem.y))
