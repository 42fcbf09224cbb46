"""Attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hlprims.engine.arrays import Array
from hlprims.engine.requests import Request, Schedule, primitive
from hlprims.ops import strided
from hlprims.ops.arguments import flag
from hlprims.ops.attention.entry import ATTENTION
from hlprims.problems.attention import Attention
from hlprims.problems.tensor import CHANNEL_BLOCKS, Tensor


@primitive
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    isa: str | None = None,
    schedule: Schedule = None,
) -> Request:
    """Return `softmax(scale * q @ k.mT + mask) @ v`, for (..., L, D), (..., S, D) and (..., S, E).

    `scale` is 1 / sqrt(D) by default. A boolean mask is true where a query may attend, and `causal`
    starts from the top left. A query that attends to nothing gives 0. `k` and `v` may have fewer
    heads, if they divide the query's. Views of a packed projection or a cache are read in place.
    """
    arrays = {"q": q, "k": k, "v": v} | ({} if mask is None else {"mask": mask})
    return Request(ATTENTION, _describe, arrays, (causal, scale), out, isa, schedule)


def _describe(arrays: Mapping[str, Array], causal: bool, scale: float | None) -> Attention:
    q = strided.tensor_of("q", arrays)
    k, v = (strided.tensor_of(name, arrays, [q.dtype]) for name in "kv")
    kinds = list(dict.fromkeys([q.dtype, "float32", "bool"]))
    mask = _unblocked(strided.tensor_of("mask", arrays, kinds)) if "mask" in arrays else None
    problem = Attention.of(
        _unblocked(q), _unblocked(k), _unblocked(v), mask, flag("causal", causal), scale
    )
    return replace(problem, y=_unblocked(strided.as_out_lies(problem.y, arrays)))


def _unblocked(tensor: Tensor) -> Tensor:
    """Blocks of heads would be of no use, so such an array is copied."""
    return replace(tensor, layout="plain") if tensor.layout in CHANNEL_BLOCKS else tensor
