"""The matrix product, for plain and blocked storage alike.

sums[j, i] += a[k, i] * b[j, k]
result[j, i] = post_ops(alpha * sums[j, i] + beta * c[j, i])
"""

from dataclasses import dataclass, field

import halide as hl

from hlprims.algorithms import scalar
from hlprims.algorithms.base import Size, Stages, domain
from hlprims.algorithms.forms import dtypes, zero_points
from hlprims.algorithms.forms.panels import Paneled, batch_axes
from hlprims.algorithms.forms.prefetch import prefetching
from hlprims.algorithms.forms.row_scales import ScaledRows
from hlprims.problems.gemm import Gemm

i, j = hl.vars("i j")
"""A row of the result, and a column."""


def gemm(problem: Gemm, inputs: Paneled) -> "GemmStages":
    sums, result = hl.funcs("sums result")
    batch, pack = batch_axes(problem), inputs.factors.pack
    here, steps = (j, i, *batch), inputs.steps
    k = domain(k_pack=pack, k=steps)

    weight = dtypes.centred(inputs.b.read(j, k), problem.b, inputs, hl.min(j, inputs.b.lines - 1))
    sums[here] = dtypes.total(0, inputs)
    sums[here] += dtypes.product(inputs.a.read(i, k), prefetching(weight, k, inputs), inputs)

    offsets, total = zero_points.by_column(problem, inputs, sums[here], j)
    total = inputs.rescaled(total, problem, i, j) if problem.rounded_to else total
    value = dtypes.scaled(dtypes.dequantized(total, problem, inputs, j), problem.alpha)
    if problem.c and problem.beta:
        addend = dtypes.real(inputs["c"][*inputs.broadcast(problem.c, here)], problem.c, inputs)
        value = dtypes.added(value, dtypes.scaled(addend, problem.beta), problem)
    is_strict = bool(problem.a.quantization)
    result[here] = scalar.apply(problem.post, value, here, inputs, problem.y, is_strict)

    sizes = {v.name(): inputs.extent(problem.y, -1 - axis) for axis, v in enumerate(here)}
    panels = {"a": inputs.a.func, "b": inputs.b.func}
    words = {"a": inputs.a.words, "b": inputs.b.words}
    sizes["step"] = steps
    return GemmStages((result,), panels, sums, k, batch, sizes, offsets, words, dict(inputs.rows))


@dataclass(frozen=True)
class GemmStages(Stages):
    panels: dict[str, hl.Func]
    """The panels of "a" and of "b", for a schedule that packs them."""
    sums: hl.Func
    """Indexed `[j, i, *batch]`."""
    terms: hl.RDom
    """The place within a pack, and the step along K."""
    batch: tuple[hl.Var, ...]
    sizes: dict[str, Size]
    """By the names of the coordinates, and "step"."""
    offsets: hl.Func | None = None
    """The sum of each column of `b`, if a zero point stays in `a`. Indexed `[j, *batch]`."""
    words: dict[str, hl.Func] = field(default_factory=dict)
    """The panels with each pack as one number."""
    rows: dict[str, ScaledRows] = field(default_factory=dict)
    """The rows of "a" and the columns of "b", where floats are rounded to integers on the way."""
