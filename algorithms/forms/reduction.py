"""One way to reduce, for softmax, the norms and `reduce`.

The innermost reduced axis is cut into blocks. Each block gives a part in float32, and the parts are
added up in float64, so a sum of any length keeps its digits. Along a contiguous axis a block has
several running results side by side, for the lanes of vectors. Across one it needs only one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, ceil_div, domain, func
from hlprims.algorithms.forms.strided import axes_of
from hlprims.problems.strided import Strided

lane = hl.Var("lane")


class Fold(NamedTuple):
    start: Callable[[], hl.Expr]
    combine: Callable[[hl.Expr, hl.Expr], hl.Expr]
    widen: Callable[[hl.Expr], hl.Expr] = lambda part: part


SUM = Fold(lambda: hl.f32(0), lambda a, b: a + b, hl.f64)


@dataclass(frozen=True)
class Reduction:
    running: hl.Func | None
    """Along a contiguous axis, the results side by side. Indexed by `lane`, then like `parts`."""
    parts: hl.Func
    """Indexed by all the axes, of which the innermost reduced one counts blocks."""
    total: hl.Func
    """Indexed by the axes that are kept."""


@dataclass(frozen=True)
class ReductionStages(Stages):
    reductions: Sequence[Reduction]
    summaries: Sequence[hl.Func] = ()
    """What follows from the totals, and is indexed like them."""
    terms: hl.Func | None = None
    """A value of each element that is costly and is read twice, for a schedule that stores it."""
    source: hl.Func | None = None
    """The input that those are computed from."""


@dataclass(frozen=True)
class Reducing(Inputs):
    axes: tuple[hl.Var, ...]
    reduced: dict[int, Size]
    """The sizes of the reduced axes, by their places in `axes`."""
    width: int
    """The running results of a block."""
    steps: int
    """The terms that each of them takes."""

    @property
    def kept(self) -> tuple[hl.Var, ...]:
        return tuple(axis for place, axis in enumerate(self.axes) if place not in self.reduced)

    @property
    def count(self) -> hl.Expr:
        """The terms of a total."""
        count = hl.f64(1)
        for size in self.reduced.values():
            count *= hl.f64(size)
        return count

    def at(self, changed: dict[int, hl.Expr]) -> list[hl.Expr]:
        return [changed.get(place, axis) for place, axis in enumerate(self.axes)]

    def reduce(self, name: str, fold: Fold, value: hl.Expr) -> Reduction:
        """Fold a value, which is a function of `axes`, over the reduced ones."""
        term, (first, size) = func(f"{name}_term", self.axes, value), min(self.reduced.items())
        whole, parts = size // self.width, func(f"{name}_parts", self.axes, fold.start())

        def read(position: hl.Expr) -> hl.Expr:
            return term[*self.at({first: position})]

        running = self._running(name, fold, read) if self.width > 1 else None
        if running:
            each = hl.RDom([(0, self.width)], "each").x
            parts[self.axes] = fold.combine(parts[self.axes], running[each, *self.axes])
        else:
            parts[self.axes] = fold.combine(parts[self.axes], read(self._steps()))

        blocks = ceil_div(whole, self.steps)
        sizes = self.reduced | {first: blocks if isinstance(blocks, int) else hl.max(blocks, 1)}
        if all(isinstance(size, int) and size == 1 for size in sizes.values()):
            part = parts[*self.at(dict.fromkeys(sizes, 0))]
            return Reduction(running, parts, func(name, self.kept, part))
        every = domain(**{f"part_{self.axes[a].name()}": size for a, size in sizes.items()})
        part = fold.widen(parts[*self.at({place: every[i] for i, place in enumerate(sizes)})])
        total = func(name, self.kept, fold.widen(fold.start()))
        total[self.kept] = fold.combine(total[self.kept], part)
        return Reduction(running, parts, total)

    def _steps(self) -> hl.Expr:
        """Return the number of each whole step of a block, counted from the start of the axis."""
        first, size = min(self.reduced.items())
        whole, is_known = size // self.width, isinstance(size, int)
        step = hl.RDom([(0, min(self.steps, whole) if is_known else self.steps)], "step")
        number = self.axes[first] * self.steps + step.x
        if not (is_known and (whole <= self.steps or whole % self.steps == 0)):
            step.where(number < whole)
            return hl.unsafe_promise_clamped(number, self.origin, self.origin + whole - 1)
        return number

    def _running(self, name: str, fold: Fold, read: Callable[[hl.Expr], hl.Expr]) -> hl.Func:
        (first, size), width, here = min(self.reduced.items()), self.width, (lane, *self.axes)
        running = func(f"{name}_running", here, fold.start())

        def take(position: hl.Expr, is_new: hl.Expr | None = None) -> None:
            if not isinstance(size, int):
                position = hl.unsafe_promise_clamped(position, self.origin, self.origin + size - 1)
            value = (
                read(position)
                if is_new is None
                else hl.select(is_new, read(position), fold.start())
            )
            running[here] = fold.combine(running[here], value)

        def once(condition: hl.Expr) -> hl.Expr:
            single = domain(once=1)
            single.where(condition)
            return single.x

        take(self._steps() * width + lane)
        # What is left is read as the last whole vectors, less the lanes that were counted already.
        if not (isinstance(size, int) and size % width == 0):
            is_ragged = (hl.i32(size) % width > 0) & (hl.i32(size) > width)
            # Only the first block counts any. As a branch, that would put `running` on the heap.
            left = hl.select(self.axes[first] == 0, size % width, 0)
            take(size - width + lane + once(is_ragged), lane >= width - left)
        if not isinstance(size, int):
            take(hl.min(lane, size - 1) + once(size < width), lane < size)
        return running


def reducing(inputs: Inputs, problem: Strided, width: int, steps: int) -> Reducing:
    last = len(problem.x.shape) - 1
    reduced = {last - axis: inputs.extent(problem.x, axis) for axis in reversed(problem.axes)}
    return Reducing(
        **vars(inputs), axes=axes_of(problem), reduced=reduced, width=width, steps=steps
    )
