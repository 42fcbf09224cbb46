"""Attention with a running softmax: the scores never exist for more than one block of keys.

Each block has its own largest score, sum of powers and weighted sum of values. Two such states
merge into one by scaling down the one whose largest score is less.
"""

import math
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import elementary
from hlprims.algorithms.base import Inputs, Size, Stages, ceil_div, func
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.problems.attention import Attention
from hlprims.problems.problem import MAX_RUN
from hlprims.problems.tensor import Tensor

d, i, j, block, run = hl.vars("d i j block run")
"""A place in a head, a query, a key in its block, that block, and a run of blocks."""


@dataclass(frozen=True)
class Blocked(Inputs):
    queries: int
    """In a tile, all of which skip the same keys."""
    keys: int
    """In a block."""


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


def attention(problem: Attention, inputs: Blocked) -> AttentionStages:
    stack = tuple(hl.Var(f"stack{axis}") for axis in range(len(problem.y.shape) - 2))
    queries, keys = inputs.extent(problem.q, -2), inputs.extent(problem.k, -2)
    by_block = (block, *stack)
    # A tile may overhang either sequence, and then repeats its end.
    at_query = hl.min(hl.likely(i), queries - 1)
    at_key = hl.min(hl.likely(block * inputs.keys + j), keys - 1)
    visible = (
        hl.min(hl.i32(keys), (i // inputs.queries + 1) * inputs.queries) if problem.causal else keys
    )

    def read(tensor: Tensor, column: hl.Expr, line: hl.Expr) -> hl.Expr:
        heads, own = problem.y.shape[-3], tensor.shape[-3]
        head = stack[0] // (heads // own) if 1 < own < heads else stack[0]
        where = inputs.broadcast(tensor, (column, line, head, *stack[1:]))
        return dtypes.real(inputs[tensor.name][*where], tensor, inputs)

    def each_key() -> hl.Expr:
        key = hl.RDom([(0, inputs.keys)], "key")
        key.where(key.x < visible - block * inputs.keys)
        return key.x

    def along(tensor: Tensor) -> hl.Expr:
        return hl.min(hl.likely(d), tensor.shape[-1] - 1)

    query = func("query", (i, d, *stack), read(problem.q, d, at_query) * hl.f32(problem.scale))
    key = func("key", (d, j, *by_block), read(problem.k, d, at_key))
    value = func("value", (d, j, *by_block), read(problem.v, along(problem.v), at_key))

    here, term = (i, j, *by_block), hl.RDom([(0, problem.q.shape[-1])], "term").x
    products = func("products", here, 0.0)
    products[here] += query[i, term, *stack] * key[term, j, *by_block]
    mask = func("mask", here, read(problem.mask, at_key, at_query)) if problem.mask else None
    scores = func("scores", here, _masked(problem, inputs, products[here], mask and mask[here]))

    top = func("top", (i, *by_block), hl.f32(elementary.LOWEST))
    top[i, *by_block] = hl.max(top[i, *by_block], scores[i, each_key(), *by_block])
    below = hl.strict_float(scores[here] - top[i, *by_block])
    powers = func("powers", here, elementary.exp_of_negative(below))
    total = func("total", (i, *by_block), 0.0)
    total[i, *by_block] += powers[i, each_key(), *by_block]
    weighted, each = func("weighted", (i, d, *by_block), 0.0), each_key()
    weighted[i, d, *by_block] += powers[i, each, *by_block] * value[d, each, *by_block]

    parts = (top[i, *by_block], total[i, *by_block], weighted[i, d, *by_block])
    state = func("state", (i, d, *by_block), parts)
    if isinstance(keys, int) and keys <= inputs.keys:
        last = state[i, d, 0, *stack]
    else:
        state, last = _merged(state, inputs, keys, visible, (i, d, *stack))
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


def _masked(problem: Attention, inputs: Blocked, score: hl.Expr, mask: hl.Expr | None) -> hl.Expr:
    if problem.mask and problem.mask.dtype == "bool":
        score = maxima.select_bits(hl.u8(mask) > 0, score, -math.inf)
    elif problem.mask:
        score = hl.strict_float(hl.f32(score) + mask)
    if problem.causal:
        # Given signed numbers, Halide would work out from this which scores are needed at all.
        is_visible = hl.u32(block * inputs.keys + j) <= hl.u32(i)
        score = maxima.select_bits(is_visible, score, -math.inf)
    return score


def _merged(
    state: hl.Func, inputs: Blocked, keys: Size, visible: Size, here: tuple[hl.Var, ...]
) -> tuple[hl.Func, hl.FuncRef]:
    """Return the Func that merges the blocks, and its finished value.

    Where they may be many, it merges each run of them apart, and then the runs into the first.
    """
    count = ceil_div(keys, inputs.keys)
    runs = [] if isinstance(count, int) and count <= MAX_RUN else [run]
    blocks = hl.RDom([(0, hl.min(count, MAX_RUN) if runs else count)], "blocks")
    number = run * MAX_RUN + blocks.x if runs else blocks.x
    blocks.where(number * inputs.keys < visible)
    merged = func("merged", (*here, *runs), (hl.f32(elementary.LOWEST), 0.0, 0.0))
    merged[*here, *runs] = _merger(merged[*here, *runs], state[i, d, number, *here[2:]])
    if not runs:
        return merged, merged[here]
    later = hl.RDom([(1, ceil_div(count, MAX_RUN) - 1)], "later").x
    merged[*here, 0] = _merger(merged[*here, 0], merged[*here, later])
    # With the runs outermost, a sequence of only one pays nothing for this.
    merged.update(1).reorder(*here, later)
    return merged, merged[*here, 0]


def _merger(*states: hl.FuncRef) -> tuple[hl.Expr, ...]:
    old, new = ([hl.f32(state[k]) for k in range(3)] for state in states)
    shrink = elementary.exp_of_negative(hl.strict_float(-hl.abs(old[0] - new[0])))
    rises = new[0] > old[0]
    ours, theirs = hl.select(rises, shrink, 1.0), hl.select(rises, 1.0, shrink)
    return (
        hl.max(old[0], new[0]),
        *(a * ours + b * theirs for a, b in zip(old[1:], new[1:], strict=True)),
    )
