"""Pooling one axis at a time, so that neighbouring windows share the work.

The backward passes gather: each element of the input asks the windows that hold it. So nothing is
written twice, and no sum goes through memory.
"""

import functools
import math
import operator
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, domain, func, n, sum_of, x, y, z
from hlprims.algorithms.forms import dtypes, maxima, pooling
from hlprims.algorithms.forms.pooling import HERE
from hlprims.algorithms.forms.separable import Fold, Reduction, Separable, Value, values
from hlprims.algorithms.forms.slide import Tap
from hlprims.problems.pool import AvgPool, MaxPool, Pool
from hlprims.problems.types import BYTES

# A maximum needs no value for padding. A real tap is read in its place, and only ties with itself.
MAXIMUM = Reduction(
    start=lambda axis: (hl.f32(-math.inf),),
    term=lambda element, axis, tap: element,
    combine=lambda terms: (maxima.largest([value for (value,) in terms]),),
)


@dataclass(frozen=True)
class SeparableStages(Stages):
    folds: tuple[Fold, ...]
    """Each reads the one before: across, down and deep, or else one for the whole window."""


def max_pool(pool: MaxPool, inputs: Separable) -> SeparableStages:
    if pool.by_rank:
        return _max_by_rank(pool, inputs)
    reduction = _search(pool, inputs) if pool.indices else MAXIMUM
    folds = inputs.reduce(pooling.source(pool, inputs), reduction)
    return SeparableStages(pooling.maximum(pool, inputs, *values(folds[-1].func, HERE)), folds)


def max_pool_backward(pool: MaxPool, inputs: Separable) -> SeparableStages:
    """An index is only ever compared, so a wrong one cannot lead out of bounds."""
    across, down, deep = inputs.visits
    groups = domain(kx=across.groups, ky=down.count, kz=deep.count)
    row, plane = down.one(y, groups.y), deep.one(z, groups.z)
    groups.where(row.real & plane.real)

    def gradient(column: Tap) -> hl.Expr:
        taps = (column, row, plane)
        there = (*(tap.position for tap in taps), c, n)
        own = (x, y, z) if pool.indices == "plane" else [tap.number for tap in taps]
        index = sum_of(map(operator.mul, own, inputs.index_steps(pool)))
        is_chosen = dtypes.as_index(inputs["indices"][there]) == index
        dy = dtypes.widened(inputs["dy"][there], pool.dtype)
        return _or_zero(column, hl.select(is_chosen, dy, 0.0))

    total = func("total", HERE, dtypes.term(0.0, pool))
    total[HERE] += sum_of(map(gradient, across.several(x, groups.x)))
    fold = Fold(func("gathered", HERE, hl.f32(total[HERE])), total, groups)
    return SeparableStages(pooling.rounded(pool, fold.func[HERE]), (fold,))


def avg_pool(pool: AvgPool, inputs: Separable) -> SeparableStages:
    folds = inputs.reduce(pooling.source(pool, inputs), _sum(pool))
    return SeparableStages(pooling.mean(pool, inputs, folds[-1].func[HERE]), folds)


def avg_pool_backward(pool: AvgPool, inputs: Separable) -> SeparableStages:
    folds = inputs.reduce(pooling.share(pool, inputs), _sum(pool))
    return SeparableStages(pooling.rounded(pool, folds[-1].func[HERE]), folds)


def _max_by_rank(pool: MaxPool, inputs: Separable) -> SeparableStages:
    """Compare narrow integers. A byte is its own rank, and a bfloat16's lowest is that of -inf."""
    is_bytes = pool.dtype in BYTES
    rank = hl.Expr(inputs["x"][HERE]) if is_bytes else maxima.rank(inputs["x"][HERE])
    lowest = rank.type().min()
    highest = Reduction(
        start=lambda axis: (lowest,),
        term=lambda element, axis, tap: element,
        combine=lambda terms: (functools.reduce(hl.max, [value for (value,) in terms]),),
    )
    folds = inputs.reduce(func("source", HERE, rank), highest)
    best = hl.select(inputs.is_empty(pool), lowest, *values(folds[-1].func, HERE))
    result = func("result", HERE, best if is_bytes else maxima.ranked(best))
    return SeparableStages((result,), folds)


def _sum(pool: Pool) -> Reduction:
    def combine(terms: list[Value]) -> Value:
        first, *others = (value for (value,) in terms)
        # The first is the sum so far, if there is one. Only that need be in float64.
        is_wide = pool.has_long_sums and others
        return (first + sum_of(others) if is_wide else sum_of([first, *others]),)

    return Reduction(
        start=lambda axis: (dtypes.term(0.0, pool),),
        term=lambda element, axis, tap: (_or_zero(tap, hl.f32(element[0])),),
        combine=combine,
    )


def _search(pool: MaxPool, inputs: Separable) -> Reduction:
    """The maximum with its index, which gains a term along each axis."""
    steps = inputs.index_steps(pool)

    def offset(axis: int, tap: Tap) -> hl.Expr:
        return (tap.position if pool.indices == "plane" else tap.number) * steps[axis]

    def start(axis: int) -> Value:
        first = (offset(a, inputs.visits[a].one(HERE[a], hl.i32(0))) for a in range(axis + 1))
        return hl.f32(-math.inf), sum_of(first)

    def term(element: Value, axis: int, tap: Tap) -> Value:
        return element[0], sum_of([*element[1:], offset(axis, tap)])

    return Reduction(start, term, maxima.first_largest)


def _or_zero(tap: Tap, value: hl.Expr) -> hl.Expr:
    return hl.select(tap.real, hl.likely(value), 0.0)
