"""Resampling. Each output has a position on each axis of the input, which a table holds.

result[x] = source[low[x]] + (source[high[x]] - source[low[x]]) * fraction[x]   along each axis
"""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms.base import Inputs, Size, Stages, c, func, n, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.quantizing import quantized
from hlprims.problems.resize import Resize

HERE = (x, y, z, c, n)
p = hl.Var("p")


def resize(problem: Resize, inputs: Inputs) -> "ResizeStages":
    sizes = [inputs.extent(problem.x, axis) for axis in (4, 3, 2)]
    positions = [_position(problem, inputs, axis) for axis in (4, 3, 2)]
    tables: list[hl.Func] = []

    def table(value: hl.Expr, at: hl.Var) -> hl.Expr:
        tables.append(func("table", [p], value))
        return hl.cast(value.type(), tables[-1][at])

    def index(whole: hl.Expr, at: hl.Var, size: Size) -> hl.Expr:
        within = table(hl.i32(hl.clamp(whole, hl.f64(0), hl.f64(size - 1))), at)
        return hl.unsafe_promise_clamped(within, 0, size - 1)

    if problem.mode == "nearest":
        nearest = (
            at // int(ratio)
            if (ratio := problem.ratio(axis)) and _repeats(problem, axis)
            else index(_ROUNDINGS[problem.rounding](position), at, size)
            for axis, at, position, size in zip((4, 3, 2), HERE, positions, sizes, strict=False)
        )
        return ResizeStages((func("result", HERE, inputs["x"][*nearest, c, n]),), tables)

    def interpolated(source: hl.Func, place: int) -> hl.Func:
        if problem.ratio(4 - place) == 1:
            return source
        at, size = HERE[place], sizes[place]
        position = hl.clamp(positions[place], hl.f64(0), hl.f64(size - 1))
        low, high = (
            source[*HERE[:place], index(whole(position), at, size), *HERE[place + 1 :]]
            for whole in (hl.floor, hl.ceil)
        )
        fraction = table(hl.f32(position - hl.floor(position)), at)
        return func(f"along_{at.name()}", HERE, low + (high - low) * fraction)

    source = func("source", HERE, dtypes.widened(inputs["x"][HERE], problem.x.dtype))
    rows = interpolated(interpolated(source, 2), 1)
    value = hl.f32(interpolated(rows, 0)[HERE])
    if problem.x.quantization:
        zero = hl.i32(dtypes.parameter(inputs, problem.x, 1))
        steps = func("steps", HERE, value - hl.f32(zero))
        value = quantized(steps[HERE], hl.f32(1), zero, problem.y.dtype)
    return ResizeStages((func("result", HERE, dtypes.stored(value, problem.y)),), tables, rows)


@dataclass(frozen=True)
class ResizeStages(Stages):
    tables: list[hl.Func]
    rows: hl.Func | None = None
    """The input after interpolating along z and y: the output's rows, with its own columns."""


_ROUNDINGS = {
    "floor": hl.floor,
    "ceil": hl.ceil,
    "round_prefer_ceil": lambda position: hl.floor(position + hl.f64(0.5)),
    "round_prefer_floor": lambda position: hl.ceil(position - hl.f64(0.5)),
}


def _position(problem: Resize, inputs: Inputs, axis: int) -> hl.Expr:
    """Return where output `p` lies in the input. One division of whole numbers keeps ties exact."""
    size, out = (hl.f64(inputs.extent(tensor, axis)) for tensor in (problem.x, problem.y))
    ratio, at = problem.ratio(axis), hl.f64(p)
    up, down = (hl.f64(ratio.numerator), hl.f64(ratio.denominator)) if ratio else (out, size)
    dividend, divisor = {
        "asymmetric": (at * down, up),
        "align_corners": (at * (size - 1), hl.max(out - 1, 1)),
    }.get(problem.coordinates, ((at * 2 + 1) * down - up, up * 2))
    position = hl.strict_float(dividend / divisor)
    return (
        hl.select(out == 1, hl.f64(0), position) if "pytorch" in problem.coordinates else position
    )


def _repeats(problem: Resize, axis: int) -> bool:
    """Whether each input just serves so many outputs in turn, which takes no table."""
    ratio, is_centred = problem.ratio(axis), "half_pixel" in problem.coordinates
    rounds_so = "round" in problem.rounding if is_centred else problem.rounding == "floor"
    is_regular = rounds_so and problem.coordinates != "align_corners"
    return ratio == 1 or bool(ratio and ratio.denominator == 1 and is_regular)
