"""Matrix products, in a wider type."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlprims.ops import post_reference as post
from hlprims.problems.blocked_gemm import BlockedGemm
from hlprims.problems.gemm import Gemm

Arrays = Mapping[str, NDArray[Any]]


def gemm(problem: Gemm, arrays: Arrays) -> tuple[NDArray[Any]]:
    product = np.asarray(np.matmul(*_widened(arrays)))
    return (np.asarray(post.apply(problem.post, _scaled(problem, product, arrays), arrays)),)


def blocked_gemm(problem: BlockedGemm, arrays: Arrays) -> tuple[NDArray[Any]]:
    product = np.einsum("IKki,JKjk->JIji", *_widened(arrays), optimize=True)
    return (_scaled(problem, product, arrays),)


def _widened(arrays: Arrays) -> list[NDArray[Any]]:
    """float64 holds any sum of 2^23 products of int16 exactly."""
    return [arrays[name].astype(np.float64) for name in "ab"]


def _scaled(problem: Gemm | BlockedGemm, product: NDArray[Any], arrays: Arrays) -> Any:
    c = arrays["c"] if problem.beta else np.zeros(())
    if arrays["a"].dtype.kind == "f":
        return problem.alpha * product + problem.beta * c.astype(np.float64)
    # int64 wraps too, and leaves the low 32 bits right.
    wide = int(problem.alpha) * product.astype(np.int64) + int(problem.beta) * c.astype(np.int64)
    return wide.astype(np.int32)
