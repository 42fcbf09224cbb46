"""Loops over an array of any rank, for kernels that use each number only once or twice."""

import math
from dataclasses import dataclass
from typing import Self

import halide as hl

from hlprims.algorithms.base import Size, ceil_div
from hlprims.problems import post
from hlprims.problems.problem import Problem
from hlprims.problems.strided import Strided
from hlprims.schedules.knobs import SHORT_AXIS
from hlprims.schedules.loops import GUARD, SHIFT, Cut, Output, parallelize, split_tasks

LONG = 1 << 30
"""Stands for an extent that is known only at run time."""


@dataclass(eq=False)
class Loop:
    var: hl.Var
    axis: int
    extent: int
    size: Size = 1
    """The iterations that it began with, of which each that is left stands for `taken`."""
    taken: int = 1


class Loops:
    """A Func's loops, which move from the outside in, innermost first."""

    def __init__(
        self, func: hl.Func, loops: list[Loop], may_repeat: bool = True, threads: Size = 1
    ) -> None:
        self.func, self.outer, self._may_repeat = func, loops, may_repeat
        self._threads = threads
        self.inner: list[hl.Var] = []

    @classmethod
    def of(cls, out: Output, problem: Problem) -> Self:
        """Return those of an output, in the order of its memory."""
        tensor, loops = out.tensor, []
        for var, digit, extent in zip(
            out.func.args(), tensor.digits[::-1], tensor.extents[::-1], strict=True
        ):
            is_dynamic = not digit.size and tensor.label(digit.axis) in problem.dynamic
            loops.append(
                Loop(
                    var,
                    digit.axis,
                    LONG if is_dynamic else extent,
                    out.extent(digit.axis, digit.step),
                )
            )
        return cls(out.func, loops, not _may_run_in_place(problem), out.threads)

    def along(self, axis: int) -> Loop:
        return next(loop for loop in self.outer if loop.axis == axis)

    def take(self, loop: Loop, most: int, tail: hl.TailStrategy = GUARD) -> hl.Var:
        """Move up to `most` iterations of a loop inside."""
        part, count = hl.Var(f"part{len(self.inner)}"), min(most, loop.extent)
        self.func.split(loop.var, loop.var, part, count, tail)
        loop.extent = LONG if loop.extent == LONG else ceil_div(loop.extent, count)
        loop.taken *= count
        self.inner.append(part)
        return part

    def share(self, loop: Loop, most: int, least: int) -> hl.Var:
        """Move a task's part of a loop inside, which is smaller the more threads there are."""
        others = math.prod(self._count(each) for each in self.outer if each is not loop)
        cut = Cut(loop.var, self._count(loop), most, least)
        (bands,) = split_tasks(self.func, [cut], self._threads, others)
        place = self.outer.index(loop)
        self.outer[place : place + 1] = [Loop(band, loop.axis, LONG) for band in bands]
        self.inner.append(loop.var)
        return loop.var

    def _count(self, loop: Loop) -> Size:
        return ceil_div(loop.size, loop.taken) if loop.extent == LONG else loop.extent

    def tail(self, loop: Loop) -> hl.TailStrategy:
        """A store under a mask is slow, so a last vector overlaps the one before it if it may."""
        return SHIFT if self._may_repeat and loop.extent != LONG else GUARD

    def vectorize(self, loop: Loop, lanes: int) -> int:
        """Return the elements that a vector takes. Short loops within it are unrolled."""
        count = min(lanes, loop.extent)
        within = [
            each for each in self.outer[: self.outer.index(loop)] if each.extent <= SHORT_AXIS
        ]
        self.func.vectorize(self.take(loop, lanes, self.tail(loop)))
        for each in within:
            count *= each.extent
            self.func.unroll(self.take(each, each.extent))
        return count

    def gather(self, count: int) -> None:
        """Move about `count` more iterations inside."""
        for loop in self.outer:
            if count > 1 and loop.extent > 1:
                extent = loop.extent
                self.take(
                    loop, count if extent == LONG else ceil_div(extent, ceil_div(extent, count))
                )
                count //= extent

    def parallelize(self) -> None:
        """Make the loops that are left one parallel loop."""
        parallelize(self.func, self.inner, [loop.var for loop in self.outer])


def _may_run_in_place(problem: Problem) -> bool:
    """Whether an input may be the output, at any of the sizes that one kernel serves."""
    if not isinstance(problem, Strided):
        return any(tensor.in_place for tensor in problem.inputs)
    # An operand that broadcasts along a run-time axis fills the result when that is 1 long.
    least = problem.resized(dict.fromkeys(problem.dynamic, 1))
    operands = post.operands(least.post, least.y)
    return any((t.shape, t.dtype) == (least.y.shape, least.y.dtype) for t in operands)
