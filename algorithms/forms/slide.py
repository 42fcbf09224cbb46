"""One axis of a sliding window: where each tap reads, given the padding, stride and dilation."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import halide as hl

from hlprims.algorithms.base import Inputs, Size, ceil_div
from hlprims.problems.window import Axis, names


class Tap(NamedTuple):
    position: hl.Expr
    """In the array that is read, and always within it."""
    number: hl.Expr
    """In its window."""
    real: hl.Expr
    """False for padding."""


@dataclass(frozen=True)
class Slide:
    """One axis of a window, whose sizes may be run-time values."""

    axis: Axis
    size: Size
    """Of the array that is read."""
    out: Size
    before: Size
    padded: bool
    """False if no read can fall outside the array."""
    step: int = 1
    """An axis with one tap passes over elements, so positions count only every `step`-th."""

    @classmethod
    def of(cls, axis: Axis, name: str, inputs: Inputs) -> Self:
        size, out = inputs.size(f"i{name}", axis.size), inputs.size(f"o{name}", axis.out)
        if isinstance(size, int):
            return cls(axis, size, out, axis.before, axis.padded)
        if not axis.same:
            return cls(axis, size, out, axis.before, axis.before > 0 or axis.after > 0 or axis.ceil)
        pads = hl.max((out - 1) * axis.stride + axis.extent - size, 0)
        before = (pads + int(axis.same == "same_lower")) // 2
        return cls(axis, size, out, before, axis.kernel > 1 or axis.ceil)

    @property
    def lead(self) -> Size:
        """How far before the array the first window starts."""
        return self.before

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return output * self.axis.stride - self.before + tap * self.axis.dilation

    def lands(self, output: hl.Expr, tap: hl.Expr) -> list[hl.Expr]:
        """Return the conditions for a tap to have a position at all."""
        return []

    def inside(self, position: hl.Expr) -> hl.Expr:
        return (position >= 0) & (position < self.size)

    def is_real(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        conditions = [self.inside(self.position(output, tap)), *self.lands(output, tap)]
        return functools.reduce(operator.and_, conditions)

    def kind(self, output: hl.Expr) -> hl.Expr:
        """Number the outputs so that most of those which have the same real taps share a number."""
        (start, _, period, count), repeats = self._middle, self._repeats
        skipped = hl.clamp((output - start) // period * period, 0, repeats)
        return hl.clamp(output - skipped, 0, count - repeats - 1)

    def example(self, kind: hl.Expr) -> hl.Expr:
        """Return an output of that kind."""
        start, _, period, _ = self._middle
        return hl.select(kind < start + period, kind, kind + self._repeats)

    @property
    def _middle(self) -> tuple[Size, Size, int, Size]:
        """Where no tap is padding: the start, the end, the period of the taps, and all outputs."""
        end = (self.size + self.before - self.axis.extent) // self.axis.stride + 1
        return ceil_div(self.before, self.axis.stride), end, 1, self.out

    @property
    def _repeats(self) -> hl.Expr:
        start, end, period, count = self._middle
        return hl.max((hl.min(hl.i32(end), count) - start) // period - 1, 0) * period

    def holds(self, output: hl.Expr, position: hl.Expr) -> hl.Expr:
        """Whether some tap of a window lies on a position."""
        offset = position - self.position(output, 0)
        return (offset >= 0) & (offset < self.axis.extent) & (offset % self.axis.dilation == 0)

    def clamp(self, position: hl.Expr) -> hl.Expr:
        """Keep a position in bounds. `likely` lets a schedule split the borders off a loop."""
        return hl.clamp(hl.likely(position), 0, self.size - 1) if self.padded else position

    def subsampled(self) -> Self:
        """Return the slide over only those elements that are read at all."""
        if self.axis.kernel > 1 or self.padded:
            return self
        dense = replace(self.axis, stride=1)
        return replace(self, axis=dense, size=self.out, step=self.axis.stride)

    def taps_before(self, output: hl.Expr, position: Size) -> hl.Expr:
        distance = position - self.position(output, 0)
        return hl.clamp(ceil_div(distance, self.axis.dilation), 0, self.axis.kernel)

    def real_taps(self, output: hl.Expr) -> hl.Expr:
        if not self.padded:
            return hl.i32(self.axis.kernel)
        return self.taps_before(output, self.size) - self.taps_before(output, 0)

    def padded_taps(self, output: hl.Expr) -> hl.Expr:
        """Count the taps on the array or its padding, and not those of `ceil_mode` beyond that."""
        if self.axis.ceil and not self.axis.same:
            return self.taps_before(output, self.size + self.axis.after)
        return hl.i32(self.axis.kernel)

    def visit(self, output: hl.Expr, i: hl.Expr, visits: int) -> Tap:
        """Return tap `i` of `visits`. One on padding moves to the nearest real tap, if any is.

        There are fewer visits than taps only where most taps are sure to be padding.
        """
        axis = self.axis
        if not self.padded:
            return Tap(self.position(output, i), i, hl.Expr(True))
        first = self.taps_before(output, 0)
        if visits < axis.kernel:
            i = first + i
        real = self.inside(self.position(output, i)) & (i < axis.kernel)
        if axis.dilation > 1 or visits < axis.kernel:
            i = hl.max(hl.min(i, self.taps_before(output, self.size) - 1), first)
        position = self.clamp(self.position(output, i))
        return Tap(position, i if axis.dilation > 1 else position - self.position(output, 0), real)


def slides(axes: Sequence[Axis], inputs: Inputs) -> list[Slide]:
    """Return the axes in Halide's order: x, y, z."""
    named = zip(axes, names(tuple(axes)), strict=True)
    return [Slide.of(axis, name, inputs) for axis, name in named][::-1]
