"""Which cells a cell of pooling's result depends on, along one axis."""

from dataclasses import dataclass
from typing import NamedTuple

import halide as hl

from hlprims.algorithms.base import Size
from hlprims.algorithms.window import Slide
from hlprims.problems.tensor import ceil_div


class Tap(NamedTuple):
    position: hl.Expr
    """In the array that is read, and always within it."""
    number: hl.Expr
    """In its window."""
    real: hl.Expr


@dataclass(frozen=True)
class Reads:
    """Forward: the cells that a window reads."""

    slide: Slide
    count: int
    """How many taps to visit: all, unless most are sure to be padding."""

    def before(self, output: hl.Expr, position: Size) -> hl.Expr:
        """Return how many taps of a window lie before a position."""
        axis = self.slide.axis
        distance = position - self.slide.position(output, 0)
        return hl.clamp((distance + axis.dilation - 1) // axis.dilation, 0, axis.kernel)

    def real_taps(self, output: hl.Expr) -> hl.Expr:
        if not self.slide.padded:
            return hl.i32(self.slide.axis.kernel)
        return self.before(output, self.slide.size) - self.before(output, 0)

    def tap(self, output: hl.Expr, i: hl.Expr) -> Tap:
        """Return tap `i` of `count`. One on padding moves to the nearest real tap, if any is."""
        slide, axis = self.slide, self.slide.axis
        if not slide.padded:
            return Tap(slide.position(output, i), i, hl.Expr(True))
        first = self.before(output, 0)
        if self.count < axis.kernel:
            i = first + i
        real = slide.inside(slide.position(output, i)) & (i < axis.kernel)
        if axis.dilation > 1 or self.count < axis.kernel:
            i = hl.max(hl.min(i, self.before(output, slide.size) - 1), first)
        position = slide.clamp(slide.position(output, i))
        return Tap(position, i if axis.dilation > 1 else position - slide.position(output, 0), real)


@dataclass(frozen=True)
class Readers:
    """Backward: the windows that read a cell."""

    slide: Slide
    count: int
    """How many windows to ask."""

    def tap(self, cell: hl.Expr, i: hl.Expr) -> Tap:
        """Return window `i` of `count`, and which of its taps the cell is."""
        axis, out = self.slide.axis, self.slide.out
        padded = cell + self.slide.before
        if axis.dilation > 1:
            start = padded - i * axis.dilation
            output, number, real = start // axis.stride, i, start % axis.stride == 0
        elif self.count < ceil_div(axis.kernel, axis.stride):
            output, number = i, padded - i * axis.stride
            real = (number >= 0) & (number < axis.kernel)
        else:
            output, number = padded // axis.stride - i, padded % axis.stride + i * axis.stride
            real = number < axis.kernel
        real &= (output >= 0) & (output < out)
        return Tap(hl.clamp(hl.likely(output), 0, out - 1), number, real)
