"""The matrix product, for plain and blocked storage alike."""

from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import dtypes, post
from hlprims.algorithms.base import Size, Stages, ceil_div
from hlprims.algorithms.panels import Paneled, batch_axes, half, line, step, strip  # noqa: F401
from hlprims.problems.gemm import Gemm

# The panels' variables are imported for users' schedules, which take them from here.
i, j = hl.vars("i j")
"""A row of the result, and a column."""


@dataclass(frozen=True)
class GemmStages(Stages):
    strips: dict[str, hl.Func]
    """The panels of "a" and of "b", for a schedule that packs them."""
    sums: hl.Func
    """Indexed `[j, i, *batch]`."""
    terms: hl.RDom
    """The place within a pack, and the step along K."""
    batch: tuple[hl.Var, ...]
    sizes: dict[str, Size]
    """By the names of the coordinates, and "step"."""


def gemm(problem: Gemm, inputs: Paneled) -> GemmStages:
    sums, result = hl.funcs("sums result")
    batch, dtype = batch_axes(problem), dtypes.halide_type(problem.y)
    here, steps = (j, i, *batch), ceil_div(inputs.extent(problem.a, -1), problem.pack)
    k = hl.RDom([(0, problem.pack), (0, steps)], "k")

    sums[here] = hl.cast(dtype, 0)
    sums[here] += hl.cast(dtype, inputs.a.read(i, k)) * hl.cast(dtype, inputs.b.read(j, k))

    value = dtypes.scaled(sums[here], problem.alpha, dtype)
    if problem.c and problem.beta:
        value += dtypes.scaled(inputs["c"][*inputs.broadcast(problem.c, here)], problem.beta, dtype)
    result[here] = post.apply(problem.post, hl.cast(dtype, value), here, inputs)

    sizes = {v.name(): inputs.extent(problem.y, -1 - axis) for axis, v in enumerate(here)}
    panels = {"a": inputs.a.func, "b": inputs.b.func}
    return GemmStages((result,), panels, sums, k, batch, sizes | {"step": steps})
