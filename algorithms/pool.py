"""Max and average pooling, forward and backward.

The backward passes gather: each element of the input asks the windows that hold it. So nothing is
written twice, and a bfloat16 is rounded once.
"""

import functools
import math
import operator
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Stages, c, domain, func, n, sum_of, x, y, z
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.algorithms.forms.separable import HERE, Fold, Pooled, Reduction, Value, values
from hlprims.algorithms.forms.slide import Tap
from hlprims.problems.pool import AvgPool, MaxPool, Pool
from hlprims.problems.types import BYTES

# A maximum needs no value for padding. A real tap is read in its place, and only ties with itself.
MAXIMUM = Reduction(
    lambda axis: (hl.f32(-math.inf),),
    lambda element, axis, tap: element,
    lambda terms: (maxima.largest([value for (value,) in terms]),),
)


@dataclass(frozen=True)
class PoolStages(Stages):
    folds: tuple[Fold, ...]
    """Each reads the one before: across, down and deep, or else one for the whole window."""


def max_pool(pool: MaxPool, inputs: Pooled) -> PoolStages:
    is_bytes = pool.dtype in BYTES
    if pool.by_rank:
        # A byte is its own rank, and the lowest rank of a bfloat16 is that of -inf.
        source = hl.Expr(inputs["x"][HERE]) if is_bytes else maxima.rank(inputs["x"][HERE])
        reduction = _highest(lowest := source.type().min())
    else:
        source = dtypes.widened(inputs["x"][HERE], pool.dtype)
        reduction = _search(pool, inputs) if pool.indices else MAXIMUM
    folds = inputs.reduce(func("source", HERE, source), reduction)
    best, *index = values(folds[-1].func, HERE)

    is_empty = hl.Expr(False)
    for slide, output in zip(inputs.window, (x, y, z), strict=True):
        if pool.may_be_empty(slide.axis):
            is_empty |= slide.real_taps(output) == 0
    if pool.by_rank:
        value = hl.select(is_empty, lowest, best)
        value = value if is_bytes else maxima.ranked(value)
    else:
        value = dtypes.narrowed(maxima.select_bits(is_empty, -math.inf, best), pool.dtype)
    results = [func("result", HERE, value)]
    if index:
        stored = hl.cast(dtypes.halide_type(pool.outputs[1]), hl.select(is_empty, -1, index[0]))
        results.append(func("indices", HERE, stored))
    return PoolStages(tuple(results), folds)


def max_pool_backward(pool: MaxPool, inputs: Pooled) -> PoolStages:
    """An index is only ever compared, so a wrong one cannot lead out of bounds."""
    across, down, deep = inputs.visits
    groups = domain(kx=across.groups, ky=down.count, kz=deep.count)
    row, plane = down.one(y, groups.y), deep.one(z, groups.z)
    groups.where(row.real & plane.real)

    def gradient(column: Tap) -> hl.Expr:
        taps = (column, row, plane)
        there = (*(tap.position for tap in taps), c, n)
        own = (x, y, z) if pool.indices == "plane" else [tap.number for tap in taps]
        index = sum_of(map(operator.mul, own, _index_steps(pool, inputs)))
        is_chosen = dtypes.as_index(inputs["indices"][there]) == index
        dy = dtypes.widened(inputs["dy"][there], pool.dtype)
        return _or_zero(column, hl.select(is_chosen, dy, 0.0))

    total = func("total", HERE, dtypes.term(0.0, pool))
    total[HERE] += sum_of(map(gradient, across.several(x, groups.x)))
    fold = Fold(func("gathered", HERE, hl.f32(total[HERE])), total, groups)
    return _stored(pool, fold.func[HERE], (fold,))


def avg_pool(pool: AvgPool, inputs: Pooled) -> PoolStages:
    given = pool.inputs[0]
    element = dtypes.centred(dtypes.widened(inputs["x"][HERE], pool.dtype), given, inputs)
    folds = inputs.reduce(func("source", HERE, element), _sum(pool))
    total, count = folds[-1].func[HERE], hl.f32(_divisor(pool, inputs))
    if not given.quantization:
        return _stored(pool, dtypes.quotient(total, count), folds)
    value = dtypes.quantized(total, count, hl.i32(dtypes.parameter(inputs, given, 1)), pool.dtype)
    return PoolStages((func("result", HERE, value),), folds)


def avg_pool_backward(pool: AvgPool, inputs: Pooled) -> PoolStages:
    weight = dtypes.quotient(1, _divisor(pool, inputs))
    source = func("source", HERE, dtypes.widened(inputs["dy"][HERE], pool.dtype) * weight)
    folds = inputs.reduce(source, _sum(pool))
    return _stored(pool, folds[-1].func[HERE], folds)


def _highest(lowest: hl.Expr) -> Reduction:
    return Reduction(
        lambda axis: (lowest,),
        lambda element, axis, tap: element,
        lambda terms: (functools.reduce(hl.max, [value for (value,) in terms]),),
    )


def _sum(pool: Pool) -> Reduction:
    def combine(terms: list[Value]) -> Value:
        first, *others = (value for (value,) in terms)
        # The first is the sum so far, if there is one. Only that need be in float64.
        is_wide = pool.has_long_sums and others
        return (first + sum_of(others) if is_wide else sum_of([first, *others]),)

    return Reduction(
        lambda axis: (dtypes.term(0.0, pool),),
        lambda element, axis, tap: (_or_zero(tap, hl.f32(element[0])),),
        combine,
    )


def _search(pool: MaxPool, inputs: Pooled) -> Reduction:
    """The maximum with its index, which gains a term along each axis."""
    steps = _index_steps(pool, inputs)

    def offset(axis: int, tap: Tap) -> hl.Expr:
        return (tap.position if pool.indices == "plane" else tap.number) * steps[axis]

    def start(axis: int) -> Value:
        first = (offset(a, inputs.visits[a].one(HERE[a], hl.i32(0))) for a in range(axis + 1))
        return hl.f32(-math.inf), sum_of(first)

    def term(element: Value, axis: int, tap: Tap) -> Value:
        return element[0], sum_of([*element[1:], offset(axis, tap)])

    return Reduction(start, term, maxima.first_largest)


def _divisor(pool: AvgPool, inputs: Pooled) -> hl.Expr:
    counts = []
    for slide, output in zip(inputs.window, (x, y, z), strict=True):
        if pool.divisor == "exclude_padding":
            counts.append(hl.max(slide.real_taps(output), 1))
        elif pool.divisor == "include_padding":
            counts.append(slide.padded_taps(output))
        else:
            counts.append(hl.i32(slide.axis.kernel))
    return math.prod(counts)


def _index_steps(pool: MaxPool, inputs: Pooled) -> list[hl.Expr]:
    """Return what a step along each axis adds to an index."""
    width, height, _ = (s.size if pool.indices == "plane" else s.axis.kernel for s in inputs.window)
    return [1, width, width * height]


def _or_zero(tap: Tap, value: hl.Expr) -> hl.Expr:
    return hl.select(tap.real, hl.likely(value), 0.0)


def _stored(pool: Pool, value: hl.Expr, folds: tuple[Fold, ...]) -> PoolStages:
    return PoolStages((func("result", HERE, dtypes.rounded_sum(value, pool.dtype)),), folds)
