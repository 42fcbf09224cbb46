"""A sliding window's index arithmetic."""

from dataclasses import dataclass, replace

import halide as hl

from hlprims.algorithms.base import Inputs, Size, promised
from hlprims.problems.window import Axis, Window, names


@dataclass(frozen=True)
class Slide:
    """One axis of a window, with sizes that may be run-time values."""

    axis: Axis
    size: Size
    out: Size
    before: Size
    padded: bool
    """False if no tap can read padding."""
    origin: hl.Expr

    def position(self, output: hl.Expr, tap: hl.Expr) -> hl.Expr:
        return output * self.axis.stride - self.before + tap * self.axis.dilation

    def inside(self, position: hl.Expr) -> hl.Expr:
        return (position >= 0) & (position < self.size)

    def clamp(self, position: hl.Expr) -> hl.Expr:
        """Keep a position in bounds. `likely` lets a schedule split the borders off a loop."""
        return hl.clamp(hl.likely(position), 0, self.size - 1) if self.padded else position

    def clamp_to(self, position: hl.Expr, size: Size) -> hl.Expr:
        """The same, for a read that a condition guards too."""
        return promised(hl.clamp(hl.likely(position), 0, size - 1), size, self.origin)

    def thinned(self) -> tuple[int, "Slide"]:
        """Return the step between the cells that are read at all, and the slide over only those."""
        step = self.axis.stride
        if self.axis.kernel > 1 or self.padded:
            return 1, self
        return step, replace(self, axis=replace(self.axis, stride=1), size=self.out)


def slides(window: Window, inputs: Inputs) -> list[Slide]:
    """Return the axes in Halide's order: x, y, z."""
    result = []
    for axis, name in zip(window, names(window), strict=True):
        size, out = inputs.size(f"i{name}", axis.size), inputs.size(f"o{name}", axis.out)
        before, padded = axis.before, axis.padded
        if not isinstance(size, int):
            padded = axis.before > 0 or axis.after > 0 or (bool(axis.same) and axis.kernel > 1)
            padded = padded or axis.ceil
            if axis.same:
                total = hl.max((out - 1) * axis.stride + axis.extent - size, 0)
                before = (total + int(axis.same == "same_lower")) // 2
        result.append(Slide(axis, size, out, before, padded, inputs.origin))
    return result[::-1]
