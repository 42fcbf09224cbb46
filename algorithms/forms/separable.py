"""A reduction over a box, taken one axis at a time, so that neighbouring windows share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import halide as hl

from hlprims.algorithms.base import Inputs, c, ceil_div, domain, func, n, x
from hlprims.algorithms.forms.pooling import HERE, Pooling
from hlprims.algorithms.forms.reversed_slide import Reversed
from hlprims.algorithms.forms.slide import Slide, Tap, slides
from hlprims.problems.pool import Pool

Value: TypeAlias = tuple[hl.Expr, ...]
"""A number, followed by its index if it has one."""


@dataclass(frozen=True)
class Reduction:
    """How to reduce along an axis."""

    start: Callable[[int], Value]
    term: Callable[[Value, int, Tap], Value]
    """Gives what an element contributes, as a tap along an axis."""
    combine: Callable[[list[Value]], Value]


@dataclass(frozen=True)
class Fold:
    """The stages that reduce along one axis."""

    func: hl.Func
    accumulator: hl.Func | None = None
    """Where the taps are too many to write out as one formula, this takes a group at a time."""
    groups: hl.RDom | None = None


@dataclass(frozen=True)
class Visits:
    """The elements along one axis that a result reads, `group` of them at a time."""

    slide: Slide
    count: int
    group: int

    @property
    def groups(self) -> int:
        return ceil_div(self.count, self.group)

    def one(self, at: hl.Var, number: hl.Expr) -> Tap:
        return self.slide.visit(at, number, self.count)

    def several(self, at: hl.Var, group: hl.Expr) -> list[Tap]:
        """Return the taps of a group. A short last one is filled with repeats, none real."""
        if self.groups == 1:
            return [self.one(at, hl.i32(i)) for i in range(self.count)]
        taps = []
        for number in (group * self.group + i for i in range(self.group)):
            tap = self.one(at, hl.min(number, self.count - 1))
            taps.append(tap._replace(real=tap.real & (number < self.count)))
        return taps


@dataclass(frozen=True)
class Separable(Pooling):
    visits: Sequence[Visits]
    """In the direction of the pass."""

    def reduce(self, source: hl.Func, reduction: Reduction) -> tuple[Fold, ...]:
        """Reduce across, down and then deep."""
        if any(axis.groups > 1 for axis in self.visits[1:]):
            # Under nested loops over taps, Halide loses track of which rows and planes are read.
            row, plane = (hl.clamp(HERE[a], 0, self.visits[a].slide.size - 1) for a in (1, 2))
            source = func("bounded", HERE, source[x, row, plane, c, n])
        folds = []
        for axis, name in enumerate(("across", "down", "deep")):
            groups = domain(**{"k" + "xyz"[axis]: self.visits[axis].groups})
            terms = []
            for tap in self.visits[axis].several(HERE[axis], groups.x):
                there = (*HERE[:axis], tap.position, *HERE[axis + 1 :])
                terms.append(reduction.term(values(source, there), axis, tap))
            if self.visits[axis].groups == 1:
                folds.append(Fold(func(name, HERE, reduction.combine(terms))))
            else:
                total = func(f"{name}_total", HERE, reduction.start(axis))
                total[HERE] = reduction.combine([values(total, HERE), *terms])
                folds.append(Fold(func(name, HERE, values(total, HERE)), total, groups))
            source = folds[-1].func
        return tuple(folds)


def separable(inputs: Inputs, pool: Pool, group: int) -> Separable:
    """Give the inputs their window, of which `group` taps along an axis are written out."""
    window = slides(pool.window, inputs)
    directed = (Reversed.from_forward(slide) if pool.backward else slide for slide in window)
    visits = [Visits(slide, pool.visits(slide.axis), group) for slide in directed]
    return Separable(**vars(inputs), window=window, visits=visits)


def values(source: hl.Func, at: Sequence[hl.Expr]) -> Value:
    element = source[tuple(at)]
    parts = [element] if source.outputs() == 1 else [element[i] for i in range(source.outputs())]
    return tuple(map(hl.cast, source.types(), parts))
