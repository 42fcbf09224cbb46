"""One axis of a sliding window in a backward pass, in each form that a loop nest needs."""

from dataclasses import dataclass
from typing import Self

import halide as hl

from hlprims.algorithms.base import Size, ceil_div, phase, x, y, z
from hlprims.algorithms.forms.slide import Slide, Tap


@dataclass(frozen=True)
class Reversed(Slide):
    """The same axis backward: each element of the input reads the windows that hold it."""

    @classmethod
    def from_forward(cls, slide: Slide) -> Self:
        return cls(slide.axis, slide.out, slide.size, slide.before, not slide.axis.pointwise)

    @property
    def lead(self) -> Size:
        return self.axis.extent - 1 - self.before

    @property
    def _middle(self) -> tuple[Size, Size, int, Size]:
        end = (self.size - 1) * self.axis.stride - self.before + 1
        return hl.max(hl.i32(self.lead), 0), end, self.axis.stride, self.out

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return self._distance(output, tap) // self.axis.stride

    def lands(self, output: hl.Expr, tap: hl.Expr) -> list[hl.Expr]:
        stride = self.axis.stride
        return [self._distance(output, tap) % stride == 0] if stride > 1 else []

    def visit(self, output: hl.Expr, i: hl.Expr, visits: int) -> Tap:
        """Return window `i` of the `visits` that may hold an element, and which tap that is."""
        axis, shifted = self.axis, output + self.before
        if axis.dilation > 1:
            start = shifted - i * axis.dilation
            window, number, real = start // axis.stride, i, start % axis.stride == 0
        elif visits < ceil_div(axis.kernel, axis.stride):
            window, number = i, shifted - i * axis.stride
            real = (number >= 0) & (number < axis.kernel)
        else:
            window, number = shifted // axis.stride - i, shifted % axis.stride + i * axis.stride
            real = number < axis.kernel
        position = hl.clamp(hl.likely(window), 0, self.size - 1)
        return Tap(position, number, real & self.inside(window))

    def _distance(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        """From the start of the first window to that of the one whose `tap` is on this element."""
        return output + self.before - tap * self.axis.dilation


@dataclass(frozen=True)
class ReversedByPhase(Reversed):
    """A row backward, in a form which shows that the elements of one phase read neighbours."""

    @property
    def _middle(self) -> tuple[Size, Size, int, Size]:
        start, _, stride, count = super()._middle
        end = self.size - ceil_div(self.before, stride)
        return ceil_div(start, stride), end, 1, ceil_div(count, stride)

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return output + super().position(output, tap)

    def _distance(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return super()._distance(phase, tap)


@dataclass(frozen=True)
class ReversedByWindow(Reversed):
    """Backward without dilation, counting only the windows that may hold an element."""

    @property
    def taps(self) -> int:
        return ceil_div(self.axis.kernel, self.axis.stride)

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return (output + self.before) // self.axis.stride - tap

    def number(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        """Return which of that window's taps lies on the element."""
        return (output + self.before) % self.axis.stride + tap * self.axis.stride

    def lands(self, output: hl.Expr, tap: hl.Expr) -> list[hl.Expr]:
        is_uneven = self.axis.kernel % self.axis.stride
        return [self.number(output, tap) < self.axis.kernel] if is_uneven else []


@dataclass(frozen=True)
class ReversedByPeriod(ReversedByWindow):
    """Likewise for a row, in a form which shows that all the phases read the same windows."""

    windows: range = range(1)
    """Those that may hold an element of the first stride."""

    @property
    def taps(self) -> int:
        return len(self.windows)

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return output + self.windows.start + tap

    def number(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        """It is out of range for a phase that the window does not hold."""
        return phase + self.before - (self.windows.start + tap) * self.axis.stride

    def lands(self, output: hl.Expr, tap: hl.Expr) -> list[hl.Expr]:
        return []


def interleaved(sums: hl.Func, phases: int, *rest: hl.Expr) -> hl.Expr:
    """Return column `x` of sums that are indexed by `x` and `phase`."""
    return sums[x // phases, x % phases, y, z, *rest]
