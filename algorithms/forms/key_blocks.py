"""Attention's keys in blocks, and the running softmax that merges them.

Each block has its own largest score, sum of powers and weighted sum of values. Two such states
merge into one by scaling down the one whose largest score is less.
"""

import math
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import elementary
from hlprims.algorithms.base import Inputs, Size, ceil_div, func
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


class Blocks:
    """Reads the operands at query `i`, and at key `j` of `block`."""

    def __init__(self, problem: Attention, inputs: Blocked) -> None:
        self._problem, self._inputs = problem, inputs
        self.stack = tuple(hl.Var(f"stack{axis}") for axis in range(len(problem.y.shape) - 2))
        queries, self._keys = inputs.extent(problem.q, -2), inputs.extent(problem.k, -2)
        # A tile may overhang either sequence, and then repeats its end.
        self.query = hl.min(hl.likely(i), queries - 1)
        self.key = hl.min(hl.likely(block * inputs.keys + j), self._keys - 1)
        tile_end = (i // inputs.queries + 1) * inputs.queries
        self._visible = hl.min(hl.i32(self._keys), tile_end) if problem.causal else self._keys

    def read(self, tensor: Tensor, column: hl.Expr, line: hl.Expr) -> hl.Expr:
        (head, *others), heads, own = self.stack, self._problem.y.shape[-3], tensor.shape[-3]
        shared = head // (heads // own) if 1 < own < heads else head
        where = self._inputs.broadcast(tensor, (column, line, shared, *others))
        return dtypes.real(self._inputs[tensor.name][*where], tensor, self._inputs)

    def each_key(self) -> hl.RVar:
        """Return a new loop over those keys of a block that the tile of queries may see."""
        key = hl.RDom([(0, self._inputs.keys)], "key")
        key.where(key.x < self._visible - block * self._inputs.keys)
        return key.x

    def merged(self, state: hl.Func) -> tuple[hl.Func, hl.FuncRef]:
        """Return the Func that holds the state of all the blocks, and its finished value."""
        if isinstance(self._keys, int) and self._keys <= self._inputs.keys:
            return state, state[i, d, 0, *self.stack]
        return _merged(state, self._inputs, self._keys, self._visible, (i, d, *self.stack))


def masked(problem: Attention, inputs: Blocked, score: hl.Expr, mask: hl.Expr | None) -> hl.Expr:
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
