"""Maps at any points. Along each axis a point has one, two or four taps, with their weights.

result[p, c, g, n] = sum(down.weight * across.weight * source[across.index, down.index, c, g, n])
"""

from collections.abc import Sequence
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, c, func, g, n, sum_of
from hlprims.algorithms.forms.dtypes import halide_type
from hlprims.problems.grid_sample import TAPS, GridSample

p = hl.Var("p")
CUBIC = -0.75
"""The slope of Keys's kernel at a distance of 1, as in PyTorch and OpenCV."""
FAR = 2.0**28
"""Any point beyond it counts as lying there, so that its taps are still integers."""

Tap = tuple[hl.Expr, hl.Expr, hl.Expr]
"""An element's index, its weight, and the bits of it that count: none if it is padding."""


def grid_sample(problem: GridSample, inputs: Inputs) -> "GridSampleStages":
    real, tables, axes = halide_type(problem.dtype), [], []
    for axis, (label, side) in enumerate(problem.sides.items()):
        size = inputs.size(label, side)
        taps = _taps(problem, _position(problem, inputs, axis, size), size)
        if problem.has_mask and not axis:
            taps = [(at, weight * inputs["mask"][p, g, n], bits) for at, weight, bits in taps]
        tables.append(table := func(f"{label}_taps", (p, g, n), sum(taps, ())))
        numbers = [hl.Expr(table[p, g, n][i]) for i in range(3 * len(taps))]
        indices = (hl.unsafe_promise_clamped(at, 0, size - 1) for at in numbers[::3])
        axes.append(list(zip(indices, numbers[1::3], numbers[2::3], strict=True)))

    def interpolated(axes: Sequence[Sequence[Tap]], *where: hl.Expr) -> hl.Expr:
        if not axes:
            return hl.Expr(inputs["x"][*where, c, g, n])
        terms = []
        for index, weight, bits in axes[0]:
            value = interpolated(axes[1:], index, *where)
            if problem.padding == "zeros":  # A weight of 0 would not hide an infinity.
                value = hl.reinterpret(real, hl.reinterpret(bits.type(), value) & bits)
            terms.append(weight * value)
        return sum_of(terms)

    return GridSampleStages((func("result", (p, c, g, n), interpolated(axes)),), tuple(tables))


def _position(problem: GridSample, inputs: Inputs, axis: int, size: Size) -> hl.Expr:
    """Return a point's fractional index along an axis. A NaN counts as -1, as in PyTorch."""
    are_indices = problem.coordinates == "indices"
    given = hl.Expr(inputs["grid"][axis if are_indices else len(problem.size) - 1 - axis, p, g, n])
    real = given.type()
    length, least, most, stand_in = (hl.cast(real, each) for each in (size, -FAR, FAR, -1))
    # Fast math takes a select on floats to see no NaN.
    bits = (hl.reinterpret(hl.Int(real.bits()), each) for each in (stand_in, given))
    position = hl.reinterpret(real, hl.select(hl.is_nan(given), *bits))
    if problem.coordinates == "corners":
        position = (position + 1) * 0.5 * (length - 1)
    elif problem.coordinates == "edges":
        position = ((position + 1) * length - 1) * 0.5
    return hl.strict_float(hl.clamp(position, least, most))


def _taps(problem: GridSample, position: hl.Expr, size: Size) -> list[Tap]:
    first = hl.round(position) if problem.mode == "nearest" else hl.floor(position)
    taps = []
    for step, weight in enumerate(_weights(problem.mode, hl.strict_float(position - first))):
        index = hl.i32(first) + (step - (TAPS[problem.mode] - 1) // 2)
        index = _reflected(problem, index, size) if problem.padding == "reflection" else index
        inside = hl.clamp(index, 0, size - 1)
        taps.append((inside, weight, -hl.cast(hl.Int(position.type().bits()), inside == index)))
    return taps


def _weights(mode: str, t: hl.Expr) -> list[hl.Expr]:
    if mode != "cubic":
        return [1 - t, t] if mode == "linear" else [hl.cast(t.type(), 1)]
    near = [((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    return [CUBIC * t * (1 - t) * (1 - t), *near, CUBIC * t * t * (1 - t)]


def _reflected(problem: GridSample, index: hl.Expr, size: Size) -> hl.Expr:
    """A mirror at an edge shows the last element again, and one at its centre does not."""
    repeats = int(problem.coordinates == "edges")
    period = hl.max(2 * (hl.i32(size) - 1 + repeats), 1)
    within = index % period
    return hl.min(within, period - repeats - within)


@dataclass(frozen=True)
class GridSampleStages(Stages):
    taps: tuple[hl.Func, ...]
    """For each axis of the maps, the indices and the weights of a point, for all its channels."""
