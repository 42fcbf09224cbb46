"""Which cell of the source a tap of a convolution reads, along one axis, in either direction."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Size
from hlprims.algorithms.window import Slide, slides
from hlprims.problems.conv import Conv, MapPass

phase = hl.Var("phase")
"""Backward through a stride, neighbouring cells of a row have different taps, and every stride-th
cell the same. So a row is indexed by `x` and `phase`, and column `x * stride + phase` is meant."""


@dataclass(frozen=True)
class Gather:
    """Forward: the window of each output."""

    slide: Slide
    size: Size
    """Of the source."""
    padded: bool
    """False if no tap can fall outside the source."""
    step: int = 1
    """An axis with one tap passes over cells. Positions count only every `step`-th."""

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return self.slide.position(output, tap)

    def reads(self, output: hl.Expr, tap: hl.Expr, bounded: bool = True) -> list[hl.Expr]:
        """Return the conditions for a tap to count. Unless `bounded`, padding counts."""
        if not (bounded and self.padded):
            return []
        position = self.position(output, tap)
        if self.slide.axis.kernel == 1:
            # Halide would learn the output's range from a plain comparison, drop the clamp on the
            # position as needless, and then find it out of bounds.
            return [hl.u32(position) < hl.u32(self.size)]
        return [self.inside(position)]

    def inside(self, position: hl.Expr) -> hl.Expr:
        return (position >= 0) & (position < self.size)

    def clamp(self, position: hl.Expr) -> hl.Expr:
        """Keep a position in bounds. `likely` lets a schedule split the borders off a loop."""
        return self.slide.clamp_to(position, self.size) if self.padded else position


@dataclass(frozen=True)
class Reversed(Gather):
    """Backward: the windows that hold each input."""

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return self._distance(output, tap) // self.slide.axis.stride

    def reads(self, output: hl.Expr, tap: hl.Expr, bounded: bool = True) -> list[hl.Expr]:
        stride = self.slide.axis.stride
        lands = [self._distance(output, tap) % stride == 0] if stride > 1 else []
        return lands + super().reads(output, tap, bounded)

    def _distance(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        """From the start of the first window, to that of the one whose `tap` is on this cell."""
        return output + self.slide.before - tap * self.slide.axis.dilation


@dataclass(frozen=True)
class ReversedRow(Reversed):
    """The same by phase, in a form that shows that a phase's cells read neighbours."""

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return output + super().position(output, tap)

    def _distance(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return super()._distance(phase, tap)


def gathers(problem: MapPass, inputs: Inputs) -> list[Gather]:
    """Return the axes in Halide's order: x, y, z."""
    window = slides(problem.window, inputs)
    if isinstance(problem, Conv):
        return [Gather(s, s.size, s.padded, step) for step, s in map(Slide.thinned, window)]
    kinds = (ReversedRow, Reversed, Reversed)
    return [kind(s, s.out, not s.axis.pointwise) for kind, s in zip(kinds, window, strict=True)]
