"""The loop nest of a copy between any two layouts."""

import halide as hl

from hlprims.algorithms.forms.row_scales import ScaledRows
from hlprims.algorithms.reorder import CopyStages, copy
from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import Tensor, ceil_div
from hlprims.schedules import row_scales
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import CACHE_LINE, TASK_ELEMENTS
from hlprims.schedules.loops import GUARD, Output
from hlprims.schedules.reorder.knobs import CopySchedule
from hlprims.schedules.streams import LONG, Loop, Loops
from hlprims.schedules.targets import Target


def nest(
    stages: CopyStages, outputs: list[Output], knobs: CopySchedule, problem: Copy, target: Target
) -> None:
    """Write a cache line in the result's order, and follow the source for a run between lines."""
    (out,), elements = outputs, 1
    loops, size = Loops.of(out, problem), out.tensor.numpy_dtype.itemsize
    for loop in loops.outer:
        loop.extent = TASK_ELEMENTS if loop.extent == LONG else loop.extent

    def take(loop: Loop, most: int) -> hl.Var:
        nonlocal elements
        elements *= min(most, loop.extent)
        return loops.take(loop, most)

    first = next((loop for loop in loops.outer if loop.extent > 1), loops.outer[0])
    out.func.vectorize(take(first, target.lanes * 4 // size))
    if (followed := _innermost_axis(problem.source)) != first.axis:
        take(first, max(CACHE_LINE // size // elements, 1))
        take(loops.along(followed), knobs.run)
    for loop in loops.outer[:-1]:
        if elements < TASK_ELEMENTS and loop.extent > 1:
            take(loop, ceil_div(TASK_ELEMENTS, elements))
    loops.parallelize()
    if stages.totals:
        stages.totals.compute_root()
    if stages.rows:
        _find_scales(stages.rows, problem, target)


def _find_scales(rows: ScaledRows, problem: Copy, target: Target) -> None:
    """Find them all beforehand, with vectors along the rows unless those lie side by side."""
    source, band = problem.source, hl.Var("band")
    axes = [axis for axis in reversed(source.order) if axis != problem.terms]
    inner = next((axis for axis in axes if source.shape[axis] >= target.lanes), axes[0])
    group, scales = hl.Var(f"axis{len(source.shape) - 1 - inner}"), rows.scale.in_().compute_root()
    find = row_scales.across if inner == _innermost_axis(source) else row_scales.along
    find(rows, hl.LoopLevel(scales, band), group, target)
    scales.split(group, band, group, 4 * target.lanes, GUARD).parallel(band)
    scales.reorder(*row_scales.innermost(scales, group), band)
    rows.inverse.compute_root()


def _innermost_axis(tensor: Tensor) -> int:
    long = [digit.axis for digit, n in zip(tensor.digits, tensor.extents, strict=True) if n > 1]
    return long[-1] if long else tensor.digits[-1].axis


DEFINITION = Definition(copy, nest)
