"""Sliding windows: the only place that knows padding, stride and dilation.

A tap that falls on padding can be skipped, or can read a zero. Both give the same sum, so the
schedule chooses, through `windowed`, and the algorithm only reads.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import halide as hl

from hlprims.algorithms import dtypes
from hlprims.algorithms.base import Inputs, Size, ceil_div, x, y, z
from hlprims.problems.conv import ConvBackwardData, ConvGeometry
from hlprims.problems.types import FACTORS, Factors
from hlprims.problems.window import Axis, names

phase = hl.Var("phase")
"""Backward through a stride, neighbours in a row have different taps, and every stride-th element
has the same. So a row is indexed by `x` and `phase`, which mean column `x * stride + phase`."""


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

    def thinned(self) -> Self:
        """Return the slide over only those elements that are read at all."""
        if self.axis.kernel > 1 or self.padded:
            return self
        dense = replace(self.axis, stride=1)
        return replace(self, axis=dense, size=self.out, step=self.axis.stride)

    def backward(self, kind: "type[Reversed]") -> "Reversed":
        return kind(self.axis, self.out, self.size, self.before, not self.axis.pointwise)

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


@dataclass(frozen=True)
class Reversed(Slide):
    """The same axis backward: each element of the input reads the windows that hold it."""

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


def slides(axes: Sequence[Axis], inputs: Inputs) -> list[Slide]:
    """Return the axes in Halide's order: x, y, z."""
    named = zip(axes, names(tuple(axes)), strict=True)
    return [Slide.of(axis, name, inputs) for axis, name in named][::-1]


@dataclass(frozen=True)
class Window:
    """A convolution's three axes, and along which of "xyz" padding is zeros and is skipped."""

    slides: Sequence[Slide]
    zeros: str
    skips: str
    origin: hl.Expr

    def padded(
        self, tensor: hl.Func, channel: hl.Expr, image: hl.Expr, at: Sequence[hl.Expr] = (x, y, z)
    ) -> hl.Expr:
        """Return an element of a feature map, which is 0 past the ends that have zeros."""
        axes = list(zip("xyz", self.slides, at, strict=True))
        index = ((s.clamp(p) if name in self.zeros else p) * s.step for name, s, p in axes)
        value = tensor[*index, channel, image]
        for name, slide, position in axes:
            if name in self.zeros and slide.padded:
                zero = hl.cast(tensor.type(), 0)
                value = hl.select(slide.inside(position), hl.likely(value), zero)
        return value

    def read(
        self, source: hl.Func, taps: hl.RDom, tap: Sequence[hl.Expr], *rest: hl.Expr
    ) -> hl.Expr:
        """Return the element of a `padded` source under a tap of the window at `[x, y, z]`."""
        return source[*self.positions(taps, (x, y, z), tap), *rest]

    def positions(
        self,
        domain: hl.RDom,
        outputs: Sequence[hl.Expr],
        taps: Sequence[hl.Expr],
        always: hl.Expr | None = None,
    ) -> list[hl.Expr]:
        """Return where in the `padded` image a tap reads, and take skipped taps out of `domain`.

        Where `always` holds, nothing is skipped.
        """
        positions = []
        for name, slide, output, tap in zip("xyz", self.slides, outputs, taps, strict=True):
            position, conditions = slide.position(output, tap), slide.lands(output, tap)
            if slide.padded and name in self.skips:
                conditions.append(slide.inside(position))
            if slide.padded and name not in self.zeros:
                position = self._promised(slide.clamp(position), slide.size)
            for condition in conditions:
                domain.where(hl.likely(condition if always is None else condition | always))
            positions.append(position)
        return positions

    def over_outputs(self) -> Self:
        """Return a window that pads the outputs' image, such as `dy`, in place of the input's."""
        return replace(self, slides=[replace(s, size=s.out, step=1) for s in self.slides])

    def _promised(self, position: hl.Expr, size: Size) -> hl.Expr:
        """Tell Halide that a clamped position is in bounds.

        The simplifier drops a clamp that a condition makes needless. Bounds inference then has
        neither, and finds the read out of bounds. A promise of constant bounds would be dropped
        too, so these are measured from an origin that the simplifier does not know.
        """
        return hl.unsafe_promise_clamped(position, self.origin, self.origin + size - 1)


@dataclass(frozen=True)
class Windowed(Inputs):
    window: Window
    batch: Size


def windowed(
    inputs: Inputs,
    conv: ConvGeometry,
    zeros: str = "",
    skips: str = "",
    overhang: str = "",
    factors: Factors = FACTORS["float32"],
) -> Windowed:
    """Give the inputs their window, and their factors a form. A string names some of "xyz".

    Padding is skipped, but reads as `zeros` along those axes, unless `skips` names them too. A tile
    may run past the end of an axis that has an `overhang`.
    """
    forward, inputs = slides(conv.window, inputs), dtypes.as_factors(inputs, conv, factors)
    if isinstance(conv, ConvBackwardData):
        axes = list[Slide](map(Slide.backward, forward, (ReversedByPhase, Reversed, Reversed)))
    else:
        axes = [slide.thinned() for slide in forward]
    named = zip("xyz", axes, strict=True)
    axes = [replace(slide, padded=slide.padded or name in overhang) for name, slide in named]
    skips += "".join(name for name in "xyz" if name not in zeros)
    window = Window(axes, zeros, skips, inputs.origin)
    return Windowed(**vars(inputs), window=window, batch=inputs.size("mb", conv.batch))
