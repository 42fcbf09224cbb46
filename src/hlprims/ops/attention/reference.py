"""Attention, with all of its scores at once."""

import numpy as np

from hlprims.ops.type_reference import Array, Arrays
from hlprims.problems.attention import Attention


def attention(problem: Attention, arrays: Arrays) -> tuple[Array]:
    q, k, v = (arrays[name].astype(np.float64) for name in "qkv")
    k, v = (a.repeat(problem.y.shape[-3] // a.shape[-3], -3) if a.ndim > 2 else a for a in (k, v))
    scores = q @ k.swapaxes(-1, -2) * problem.scale
    if problem.mask:
        mask = arrays["mask"]
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(float))
    if problem.causal:
        scores = np.where(np.tri(problem.queries, problem.keys), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    totals = powers.sum(-1, keepdims=True)
    return (powers @ v / np.where(totals == 0, 1, totals),)
