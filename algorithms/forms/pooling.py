"""What all forms of pooling share: the window, the types, the indices and the divisors."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import halide as hl

from hlprims.algorithms.base import Inputs, c, domain, func, n, sum_of, x, y, z
from hlprims.algorithms.forms import dtypes, maxima
from hlprims.algorithms.forms.quantizing import quantized
from hlprims.algorithms.forms.slide import Slide, slides
from hlprims.algorithms.forms.window import Window
from hlprims.problems.pool import AvgPool, MaxPool, Pool

HERE = (x, y, z, c, n)

Results: TypeAlias = tuple[hl.Func, ...]


@dataclass(frozen=True)
class Pooling(Inputs):
    window: Sequence[Slide]
    """Forward, whichever the pass."""

    def taps(self) -> tuple[hl.RDom, list[hl.Expr]]:
        """Return the real taps of the window at `[x, y, z]`, and where in the image they lie."""
        kx, ky, kz = (slide.axis.kernel for slide in self.window)
        taps = domain(kx=kx, ky=ky, kz=kz)
        return taps, self._positions(taps, (x, y, z))

    def taps_of_all_outputs(self) -> tuple[hl.RDom, list[hl.Expr], list[hl.Expr]]:
        """Return the real taps of every window, their outputs, and where in the image they lie."""
        (kx, ox), (ky, oy), (kz, oz) = ((slide.axis.kernel, slide.out) for slide in self.window)
        taps = domain(kx=kx, ky=ky, kz=kz, ox=ox, oy=oy, oz=oz)
        outputs = [taps[3], taps[4], taps[5]]
        return taps, outputs, self._positions(taps, outputs)

    def index(self, pool: MaxPool, output: Sequence[hl.Expr], tap: Sequence[hl.Expr]) -> hl.Expr:
        """Return the index by which an output names one of its taps."""
        digits = (
            slide.position(output[axis], tap[axis]) if pool.indices == "plane" else tap[axis]
            for axis, slide in enumerate(self.window)
        )
        return sum_of(map(operator.mul, digits, self.index_steps(pool)))

    def first_index(self, pool: MaxPool) -> hl.Expr:
        """Return the index of the first real tap, which wins if all are -inf."""
        first = [s.taps_before(at, 0) for s, at in zip(self.window, (x, y, z), strict=True)]
        return self.index(pool, (x, y, z), first)

    def index_steps(self, pool: MaxPool) -> list[hl.Expr]:
        """Return what a step along each axis adds to an index."""
        is_plane = pool.indices == "plane"
        width, height, _ = (s.size if is_plane else s.axis.kernel for s in self.window)
        return [1, width, width * height]

    def is_empty(self, pool: Pool) -> hl.Expr:
        """Whether the window at `[x, y, z]` has no real tap."""
        is_empty = hl.Expr(False)
        for slide, output in zip(self.window, (x, y, z), strict=True):
            if pool.may_be_empty(slide.axis):
                is_empty |= slide.real_taps(output) == 0
        return is_empty

    def divisor(self, pool: AvgPool) -> hl.Expr:
        counts = []
        for slide, output in zip(self.window, (x, y, z), strict=True):
            if pool.divisor == "exclude_padding":
                counts.append(hl.max(slide.real_taps(output), 1))
            elif pool.divisor == "include_padding":
                counts.append(slide.padded_taps(output))
            else:
                counts.append(hl.i32(slide.axis.kernel))
        return math.prod(counts)

    def _positions(self, taps: hl.RDom, outputs: Sequence[hl.Expr]) -> list[hl.Expr]:
        skipping = Window(self.window, zeros="", skips="xyz", origin=self.origin)
        return skipping.positions(taps, outputs, (taps.x, taps.y, taps.z))


def pooling(inputs: Inputs, pool: Pool) -> Pooling:
    return Pooling(**vars(inputs), window=slides(pool.window, inputs))


def source(pool: Pool, inputs: Inputs) -> hl.Func:
    """Return `x`, or backward `dy`, as float32. An average's has lost its zero point."""
    given = pool.inputs[0]
    element = dtypes.widened(inputs[given.name][HERE], pool.dtype)
    is_average = isinstance(pool, AvgPool)
    return func("source", HERE, dtypes.centred(element, given, inputs) if is_average else element)


def share(pool: AvgPool, inputs: Pooling) -> hl.Func:
    """Return the part of an average's gradient that each of its taps gets."""
    return func(
        "share", HERE, source(pool, inputs)[HERE] * dtypes.quotient(1, inputs.divisor(pool))
    )


def maximum(pool: MaxPool, inputs: Pooling, best: hl.Expr, index: hl.Expr | None = None) -> Results:
    """Return a maximum in the type of the data, and its index if it has one."""
    is_empty = inputs.is_empty(pool)
    value = dtypes.narrowed(maxima.select_bits(is_empty, -math.inf, best), pool.dtype)
    result = func("result", HERE, value)
    if index is None:
        return (result,)
    stored = hl.cast(dtypes.halide_type(pool.outputs[1]), hl.select(is_empty, -1, index))
    return result, func("indices", HERE, stored)


def mean(pool: AvgPool, inputs: Pooling, total: hl.Expr) -> Results:
    """Return a window's total over its divisor, in the type of the data."""
    given, count = pool.inputs[0], hl.f32(inputs.divisor(pool))
    if not given.quantization:
        return rounded(pool, dtypes.quotient(total, count))
    zero = hl.i32(dtypes.parameter(inputs, given, 1))
    return (func("result", HERE, quantized(total, count, zero, pool.dtype)),)


def gradient(pool: Pool, scattered: hl.Func) -> Results:
    # Inlined, the whole scatter would run again for each element. A schedule may move it inwards.
    return rounded(pool, scattered.compute_root()[HERE])


def rounded(pool: Pool, value: hl.Expr) -> Results:
    return (func("result", HERE, dtypes.rounded_sum(value, pool.dtype)),)
