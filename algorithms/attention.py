"""Attention.

    scores[i, j] += query[i, d] * key[d, j] * scale
    powers[i, j] = exp(scores[i, j] - max(scores[i, :]))
    output[i, d] = sum(powers[i, j] * value[d, j]) / sum(powers[i, j])

The scores never exist for more than one `block` of keys, and the blocks' sums are merged.
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import elementary
from hlprims.algorithms.base import Stages, func
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.key_blocks import Blocked, Blocks, block, d, i, j, masked
from hlprims.problems.attention import Attention


def attention(problem: Attention, inputs: Blocked) -> "AttentionStages":
    blocks = Blocks(problem, inputs)
    read, each_key, stack = blocks.read, blocks.each_key, blocks.stack
    by_block, in_value = (block, *stack), hl.min(hl.likely(d), problem.v.shape[-1] - 1)
    query = func("query", (i, d, *stack), read(problem.q, d, blocks.query) * hl.f32(problem.scale))
    key = func("key", (d, j, *by_block), read(problem.k, d, blocks.key))
    value = func("value", (d, j, *by_block), read(problem.v, in_value, blocks.key))

    here, term = (i, j, *by_block), hl.RDom([(0, problem.q.shape[-1])], "term").x
    products = func("products", here, 0.0)
    products[here] += query[i, term, *stack] * key[term, j, *by_block]
    mask = (
        func("mask", here, read(problem.mask, blocks.key, blocks.query)) if problem.mask else None
    )
    scores = func("scores", here, masked(problem, inputs, products[here], mask and mask[here]))

    top = func("top", (i, *by_block), hl.f32(elementary.LOWEST))
    top[i, *by_block] = hl.max(top[i, *by_block], scores[i, each_key(), *by_block])
    below = hl.strict_float(scores[here] - top[i, *by_block])
    powers = func("powers", here, elementary.exp_of_negative(below))
    total = func("total", (i, *by_block), 0.0)
    total[i, *by_block] += powers[i, each_key(), *by_block]
    weighted, each = func("weighted", (i, d, *by_block), 0.0), each_key()
    weighted[i, d, *by_block] += powers[i, each, *by_block] * value[d, each, *by_block]

    parts = (top[i, *by_block], total[i, *by_block], weighted[i, d, *by_block])
    state, last = blocks.merged(func("state", (i, d, *by_block), parts))
    # A query that attends to nothing gives 0.
    mean = hl.strict_float(hl.select(hl.f32(last[1]) == 0, 0.0, dtypes.quotient(last[2], last[1])))
    output = func("output", (i, d, *stack), mean)
    result = func("result", (d, i, *stack), dtypes.rounded(output[i, d, *stack], problem.y.dtype))
    return AttentionStages(
        (result,),
        query,
        key,
        value,
        mask,
        products,
        scores,
        powers,
        top,
        total,
        weighted,
        state,
        output,
        stack,
    )


@dataclass(frozen=True)
class AttentionStages(Stages):
    query: hl.Func
    """Scaled, and indexed `[i, d, *stack]`."""
    key: hl.Func
    value: hl.Func
    """Both are indexed `[d, j, block, *stack]`."""
    mask: hl.Func | None
    products: hl.Func
    scores: hl.Func
    powers: hl.Func
    """These four are indexed `[i, j, block, *stack]`."""
    top: hl.Func
    total: hl.Func
    """Of a block, indexed without `j`."""
    weighted: hl.Func
    """Indexed with `d` in place of `j`, as is the next."""
    state: hl.Func
    """A block's three results. Past one block, their merger, which has no index for the block."""
    output: hl.Func
    """Indexed `[i, d, *stack]`."""
    stack: tuple[hl.Var, ...]
