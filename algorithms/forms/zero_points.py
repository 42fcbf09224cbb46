"""Making up for a zero point that stays in the data, because a byte has no room to lose it.

The sum of w (x - zero) is the sum of w x, less zero times the sum of w. So a sum starts from that
offset. The weights are added up when they are packed, and each total is kept as one more pack.
"""

from collections.abc import Callable, Sequence

import halide as hl

from hlprims.algorithms.base import c, domain, g, phase, x, y, z
from hlprims.algorithms.forms import dtypes
from hlprims.algorithms.forms.panels import Paneled, batch_axes
from hlprims.algorithms.forms.window import Windowed
from hlprims.problems import types
from hlprims.problems.conv import DataPass
from hlprims.problems.gemm import Gemm
from hlprims.problems.tensor import round_up


def packed_total(weight: Callable[[int], hl.Expr], depth: int) -> hl.Expr:
    """Return the sum of `depth` packed weights, whose four bytes follow them."""
    return hl.i32(hl.concat_bits([hl.u8(weight(depth + byte)) for byte in range(4)]))


def by_column(
    problem: Gemm, inputs: Paneled, total: hl.Expr, column: hl.Var
) -> tuple[hl.Func | None, hl.Expr]:
    """Return the offsets of a matrix product's columns, if it needs any, and a sum with its own."""
    if not types.has_offsets(problem.a, inputs.factors):
        return None, total
    offsets, batch, b = hl.Func("offsets"), batch_axes(problem), inputs["b"]
    if inputs.b.is_packed:
        depth = round_up(problem.k, inputs.factors.pack)
        offsets[column, *batch] = packed_total(lambda k: b[column, k, *batch], depth)
    else:
        k = domain(k=inputs.extent(problem.b, -2))
        offsets[column, *batch] = 0
        offsets[column, *batch] += hl.i32(b[column, k.x, *batch])
    own = offsets[column, *inputs.b.stack]
    return offsets, hl.i32(
        hl.u32(total) - hl.u32(own) * hl.u32(dtypes.zero_point(problem.a, inputs))
    )


def by_window(
    problem: DataPass,
    inputs: Windowed,
    weight: Callable[[hl.Expr, Sequence[hl.Expr]], hl.Expr],
    depth: int,
) -> tuple[hl.Func | None, hl.Expr]:
    """Return a table of offsets, if one is needed, and the start of the sum at `[x, y, z]`.

    Only real taps count. All the windows that lie clear of the padding share an entry.
    """
    data, slides = problem.factors[0], inputs.window.slides
    if not types.has_offsets(data, inputs.factors):
        return None, dtypes.zero(problem, inputs)
    kx, ky, kz = (slide.axis.kernel for slide in slides)
    offsets, taps = hl.Func("offsets"), domain(kx=kx, ky=ky, kz=kz)
    tap, is_real = (taps.x, taps.y, taps.z), hl.Expr(True)
    for slide, kind, number in zip(slides, (x, y, z), tap, strict=True):
        is_real &= slide.is_real(slide.example(kind), number)

    total = packed_total(lambda channel: weight(channel, tap), depth)
    offsets[x, phase, y, z, c, g] = 0
    offsets[x, phase, y, z, c, g] -= hl.select(is_real, dtypes.zero_point(data, inputs), 0) * total
    across, down, deep = (s.kind(at) for s, at in zip(slides, (x, y, z), strict=True))
    return offsets, offsets[across, phase, down, deep, c, g]
