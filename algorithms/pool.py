"""Max and average pooling, forward and backward.

A window is a box, so its sum or maximum can be taken one axis at a time: across, down, then deep.
Neighbouring windows then share most of the work. The backward passes gather: each cell of the
input asks the windows that hold it, so nothing is written twice and a bfloat16 is rounded once.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import halide as hl

from hlprims.algorithms import floats
from hlprims.algorithms.base import Inputs, Stages, c, n, x, y, z
from hlprims.algorithms.taps import Readers, Reads, Tap
from hlprims.algorithms.window import slides
from hlprims.problems.pool import AvgPool, MaxPool, Pool
from hlprims.problems.tensor import ceil_div
from hlprims.problems.window import Axis

CELL = (x, y, z, c, n)
AXES = CELL[:3]
LOWEST_RANK = hl.i16(-(2**15))
"""The rank of -inf."""

Value: TypeAlias = tuple[hl.Expr, ...]
Taps = TypeVar("Taps", Reads, Readers)


@dataclass(frozen=True)
class Fold:
    """A reduction over taps."""

    func: hl.Func
    accumulator: hl.Func | None = None
    """Where the taps are too many to write out as one formula, this takes a group at a time."""
    groups: hl.RDom | None = None


@dataclass(frozen=True)
class PoolStages(Stages):
    folds: tuple[Fold, ...]
    """Each reads the one before: across, down and deep, or else one for the whole window."""


@dataclass(frozen=True)
class Reduction:
    """How to reduce along an axis. A value is a number, followed by its index if it has one."""

    start: Callable[[int], Value]
    term: Callable[[Value, int, Tap], Value]
    """Gives what a cell contributes, as a tap along an axis."""
    combine: Callable[[list[Value]], Value]


SUM = Reduction(
    lambda axis: (hl.f32(0),),
    lambda cell, axis, tap: (_or_zero(tap, cell[0]),),
    lambda values: (_sum([value for (value,) in values]),),
)
LONG_SUM = Reduction(
    lambda axis: (hl.f64(0),),
    lambda cell, axis, tap: (_or_zero(tap, hl.f32(cell[0])),),
    # The first value is the sum so far, if there is one. The others are few.
    lambda values: (values[0][0] + _sum([hl.f32(0), *(value for (value,) in values[1:])]),),
)
MAXIMUM = Reduction(
    lambda axis: (hl.f32(-math.inf),),
    lambda cell, axis, tap: cell,
    lambda values: (floats.largest([value for (value,) in values]),),
)
HIGHEST_RANK = Reduction(
    lambda axis: (LOWEST_RANK,),
    lambda cell, axis, tap: cell,
    lambda values: (functools.reduce(hl.max, [value for (value,) in values]),),
)


def max_pool(pool: MaxPool, inputs: Inputs, group: int) -> PoolStages:
    """Padding needs no value: a real tap is read in its place, and can only tie with itself."""
    window = _window(Reads, pool, inputs)
    if pool.by_rank:
        source, reduction = floats.rank(inputs["x"][CELL]), HIGHEST_RANK
    else:
        source = floats.widened(inputs["x"][CELL], pool.dtype)
        reduction = _search(pool, window) if pool.indices else MAXIMUM
    folds = _separately(_func("source", source), window, group, reduction)
    best, *index = _values(folds[-1].func, CELL)

    empty = hl.Expr(False)
    for reads, axis in zip(window, AXES, strict=True):
        if _may_be_empty(reads.slide.axis, pool.static):
            empty |= reads.real_taps(axis) == 0
    if pool.by_rank:
        value = floats.ranked(hl.select(empty, LOWEST_RANK, best))
    else:
        value = floats.narrowed(floats.either(empty, -math.inf, best), pool.dtype)
    results = [_func("result", value)]
    if index:
        bits = 8 * pool.index_maps.numpy_dtype.itemsize
        stored = hl.Int(bits) if pool.indices == "plane" else hl.UInt(bits)
        results.append(_func("indices", hl.cast(stored, hl.select(empty, -1, index[0]))))
    return PoolStages(tuple(results), folds)


def max_pool_backward(pool: MaxPool, inputs: Inputs, group: int) -> PoolStages:
    """An index is only ever compared, so a wrong one cannot lead out of bounds."""
    across, down, deep = window = _window(Readers, pool, inputs)
    groups = hl.RDom([(0, ceil_div(across.count, group)), (0, down.count), (0, deep.count)], "tap")
    row, plane = down.tap(y, groups.y), deep.tap(z, groups.z)
    groups.where(row.real & plane.real)

    def gradient(column: Tap) -> hl.Expr:
        taps = (column, row, plane)
        there = (*(tap.position for tap in taps), c, n)
        here = AXES if pool.indices == "plane" else [tap.number for tap in taps]
        chosen = comparable(inputs["indices"][there]) == _dot(here, _index_steps(pool, window))
        dy = floats.widened(inputs["dy"][there], pool.dtype)
        return _or_zero(column, hl.select(chosen, dy, 0.0))

    total = _func("total", floats.summand(0.0, pool.has_long_sums))
    total[CELL] += _sum(list(map(gradient, _group(across, x, groups.x, group))))
    fold = Fold(_func("gathered", hl.f32(total[CELL])), total, groups)
    return PoolStages((_func("result", floats.rounded_sum(fold.func[CELL], pool.dtype)),), (fold,))


def avg_pool(pool: AvgPool, inputs: Inputs, group: int) -> PoolStages:
    window = _window(Reads, pool, inputs)
    source = _func("source", floats.widened(inputs["x"][CELL], pool.dtype))
    folds = _separately(source, window, group, LONG_SUM if pool.has_long_sums else SUM)
    mean = floats.quotient(folds[-1].func[CELL], _divisor(pool, window))
    return PoolStages((_func("result", floats.rounded_sum(mean, pool.dtype)),), folds)


def avg_pool_backward(pool: AvgPool, inputs: Inputs, group: int) -> PoolStages:
    weight = floats.quotient(1, _divisor(pool, _window(Reads, pool, inputs)))
    shares = _func("shares", floats.widened(inputs["dy"][CELL], pool.dtype) * weight)
    reduction = LONG_SUM if pool.has_long_sums else SUM
    folds = _separately(shares, _window(Readers, pool, inputs), group, reduction)
    return PoolStages(
        (_func("result", floats.rounded_sum(folds[-1].func[CELL], pool.dtype)),), folds
    )


def comparable(index: hl.Expr) -> hl.Expr:
    """Return an index in 32 bits. One that is too large stays out of range."""
    return hl.saturating_cast(hl.Int(32), index + 0)


def _window(kind: type[Taps], pool: Pool, inputs: Inputs) -> list[Taps]:
    return [kind(slide, pool.visits(slide.axis)) for slide in slides(pool.window, inputs)]


def _search(pool: MaxPool, window: Sequence[Reads]) -> Reduction:
    """The maximum with its index, which gains a term along each axis."""
    steps = _index_steps(pool, window)

    def offset(axis: int, tap: Tap) -> hl.Expr:
        return (tap.position if pool.indices == "plane" else tap.number) * steps[axis]

    def start(axis: int) -> Value:
        first = [offset(a, window[a].tap(AXES[a], hl.i32(0))) for a in range(axis + 1)]
        return hl.f32(-math.inf), _sum(first)

    def term(cell: Value, axis: int, tap: Tap) -> Value:
        return cell[0], _sum([*cell[1:], offset(axis, tap)])

    return Reduction(start, term, floats.first_largest)


def _separately(
    source: hl.Func, window: Sequence[Reads | Readers], group: int, reduction: Reduction
) -> tuple[Fold, ...]:
    if any(taps.count > group for taps in window[1:]):
        # Under nested loops over taps, Halide loses track of which rows and planes are read.
        rows, planes = (t.slide.size if isinstance(t, Reads) else t.slide.out for t in window[1:])
        source = _func(
            "bounded", source[x, hl.clamp(y, 0, rows - 1), hl.clamp(z, 0, planes - 1), c, n]
        )
    folds = []
    for axis, (name, taps) in enumerate(zip(("across", "down", "deep"), window, strict=True)):
        groups = hl.RDom([(0, ceil_div(taps.count, group))], f"{name}_tap")
        terms = [
            reduction.term(
                _values(source, (*CELL[:axis], tap.position, *CELL[axis + 1 :])), axis, tap
            )
            for tap in _group(taps, AXES[axis], groups.x, group)
        ]
        if taps.count <= group:
            folds.append(Fold(_func(name, reduction.combine(terms))))
        else:
            total = _func(f"{name}_total", reduction.start(axis))
            total[CELL] = reduction.combine([_values(total, CELL), *terms])
            folds.append(Fold(_func(name, _values(total, CELL)), total, groups))
        source = folds[-1].func
    return tuple(folds)


def _group(taps: Reads | Readers, at: hl.Var, turn: hl.Expr, size: int) -> list[Tap]:
    """Return one turn's taps. A last group that is short is filled with repeats, none real."""
    if taps.count <= size:
        return [taps.tap(at, hl.i32(i)) for i in range(taps.count)]
    numbers = [turn * size + i for i in range(size)]
    found = [taps.tap(at, hl.min(i, taps.count - 1)) for i in numbers]
    return [t._replace(real=t.real & (i < taps.count)) for t, i in zip(found, numbers, strict=True)]


def _divisor(pool: AvgPool, window: Sequence[Reads]) -> hl.Expr:
    counts = []
    for reads, output in zip(window, AXES, strict=True):
        axis = reads.slide.axis
        if pool.divisor == "exclude_padding":
            counts.append(hl.max(reads.real_taps(output), 1))
        elif pool.divisor == "include_padding" and axis.ceil and not axis.same:
            counts.append(reads.before(output, reads.slide.size + axis.after))
        else:
            counts.append(hl.i32(axis.kernel))
    return math.prod(counts)


def _may_be_empty(axis: Axis, static: bool) -> bool:
    """Whether a window may lie in the padding, or step over the whole input."""
    steps_over = axis.dilation > (axis.size if static else 1)
    return max(axis.before, axis.after) >= axis.extent or steps_over


def _index_steps(pool: MaxPool, window: Sequence[Reads | Readers]) -> list[hl.Expr]:
    """Return what a step along each axis adds to an index."""
    width, height, _ = (
        taps.slide.size if pool.indices == "plane" else taps.slide.axis.kernel for taps in window
    )
    return [1, width, width * height]


def _or_zero(tap: Tap, value: hl.Expr) -> hl.Expr:
    return hl.select(tap.real, hl.likely(value), 0.0)


def _sum(values: Sequence[hl.Expr]) -> hl.Expr:
    return functools.reduce(operator.add, values)


def _dot(a: Sequence[hl.Expr], b: Sequence[hl.Expr]) -> hl.Expr:
    return _sum(list(map(operator.mul, a, b)))


def _func(name: str, value: Any) -> hl.Func:
    func = hl.Func(name)
    func[CELL] = value
    return func


def _values(func: hl.Func, at: Sequence[hl.Expr]) -> Value:
    cell = func[tuple(at)]
    parts = [cell] if func.outputs() == 1 else [cell[i] for i in range(func.outputs())]
    return tuple(map(hl.cast, func.types(), parts))
