"""From floats to bytes, with a scale that is given or that comes from the range of the data.

result = saturate(round(source / scale) + zero_point)
"""

from dataclasses import dataclass

import halide as hl
import numpy as np

from hlprims.algorithms.base import Inputs, Stages, c, domain, func, n, x
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.quantizing import quantized
from hlprims.problems.quantize import Quantize


def quantize(problem: Quantize, inputs: Inputs) -> "QuantizeStages":
    source = func("source", (x, c, n), dtypes.widened(inputs["x"][x, c, n], problem.source.dtype))

    def result(scale: hl.Expr, zero: hl.Expr) -> hl.Func:
        value = quantized(source[x, c, n], scale, hl.i32(zero), problem.dtype)
        return func("result", (x, c, n), value)

    if not problem.finds_range:
        given = (dtypes.parameter(inputs, problem.result, which, c) for which in (0, 1))
        return QuantizeStages((result(*given),))

    own = () if problem.axis is None else (c,)
    axes = {"each_x": 2, "each_n": 0} | ({} if own else {"each_c": 1})
    every = domain(**{name: inputs.extent(problem.source, axis) for name, axis in axes.items()})
    value = source[every.x, c if own else every.z, every.y]
    finite = hl.select(hl.is_finite(value), value, 0.0)
    ends = func("ends", own, (0.0, 0.0))
    ends[own] = hl.min(ends[own][0], finite), hl.max(ends[own][1], finite)

    parameters = func("parameters", own, _spanning(ends[own][0], ends[own][1], problem.dtype))
    found = [func(name, own, parameters[own][k]) for k, name in enumerate(("scale", "zero_point"))]
    return QuantizeStages((result(*(f[own] for f in found)), *found), ends, parameters)


@dataclass(frozen=True)
class QuantizeStages(Stages):
    ends: hl.Func | None = None
    """The least and the greatest finite value, with 0 among them. Indexed like the scales."""
    parameters: hl.Func | None = None
    """The scale and the zero point that follow from those."""


def _spanning(least: hl.Expr, most: hl.Expr, dtype: str) -> tuple[hl.Expr, hl.Expr]:
    """Unsigned bytes span the range. Signed ones are symmetric about 0, as weights should be."""
    span = hl.f64(most) - hl.f64(least) if dtype == "uint8" else hl.f64(hl.max(most, -least))
    step = hl.f32(hl.strict_float(span / np.iinfo(dtype).max))
    scale = hl.select(span == 0, 1.0, hl.max(step, hl.f32(float(np.finfo(np.float32).tiny))))
    zero = quantized(-least, scale, hl.i32(0), dtype) if dtype == "uint8" else hl.i8(0)
    return scale, zero
