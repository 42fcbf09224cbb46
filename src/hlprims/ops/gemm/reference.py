"""Matrix products, in a wider type."""

from typing import Any

import numpy as np

from hlprims.ops import scalar_reference
from hlprims.ops import type_reference as types
from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.blocked_gemm import BlockedGemm
from hlprims.problems.gemm import Gemm


def gemm(problem: Gemm, arrays: Arrays) -> tuple[Array]:
    product = np.asarray(np.matmul(*(types.centred(t, arrays) for t in problem.factors)))
    if problem.a.quantization:
        y: Any = np.float32(problem.alpha) * types.scaled(product, problem, arrays, axis=-1)
        y = y + np.float32(problem.beta) * arrays["c"] if problem.beta else y
    else:
        y = _scaled(problem, product, arrays)
    return (np.asarray(scalar_reference.apply(problem.post, np.asarray(y), arrays, problem.y)),)


def blocked_gemm(problem: BlockedGemm, arrays: Arrays) -> tuple[Array]:
    product = np.einsum("IKki,JKjk->JIji", *_widened(arrays), optimize=True)
    return (_scaled(problem, product, arrays),)


def _widened(arrays: Arrays) -> list[Array]:
    """float64 holds any sum of 2^23 products of int16 exactly."""
    return [arrays[name].astype(np.float64) for name in "ab"]


def _scaled(problem: Gemm | BlockedGemm, product: Array, arrays: Arrays) -> Any:
    c = arrays["c"] if problem.beta else np.zeros(())
    if arrays["a"].dtype.kind not in "iu":
        return problem.alpha * product + problem.beta * c.astype(np.float64)
    # int64 wraps too, and leaves the low 32 bits right.
    wide = int(problem.alpha) * product.astype(np.int64) + int(problem.beta) * c.astype(np.int64)
    return wide.astype(np.int32)
