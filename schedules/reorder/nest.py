"""The loop nest of a copy between any two layouts."""

import halide as hl

from hlprims.algorithms.reorder import CopyStages, copy
from hlprims.problems.reorder import Copy
from hlprims.problems.tensor import Tensor, ceil_div
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import CACHE_LINE, TASK_ELEMENTS
from hlprims.schedules.loops import GUARD, Output, parallelize
from hlprims.schedules.reorder.knobs import CopySchedule
from hlprims.schedules.targets import Target


def nest(
    stages: CopyStages, outputs: list[Output], knobs: CopySchedule, problem: Copy, target: Target
) -> None:
    """Write a cache line in the result's order, and follow the source for a run between lines."""
    (out,) = outputs
    func, tensor = out.func, out.tensor
    # Loops and their extents, innermost first. A dynamic one counts as long.
    loops = [
        (var, TASK_ELEMENTS if not d.size and tensor.label(d.axis) in problem.dynamic else extent)
        for var, d, extent in zip(
            func.args(), tensor.digits[::-1], tensor.extents[::-1], strict=True
        )
    ]
    axes = [digit.axis for digit in tensor.digits[::-1]]
    inner: list[hl.Var] = []
    elements = 1

    def take(index: int, most: int) -> hl.Var:
        """Move up to `most` iterations of a loop into the task."""
        nonlocal elements
        var, extent = loops[index]
        part, count = hl.Var(f"part{len(inner)}"), min(most, extent)
        func.split(var, var, part, count, GUARD)
        loops[index] = (var, ceil_div(extent, count))
        inner.append(part)
        elements *= count
        return part

    first = next((i for i, (_, extent) in enumerate(loops) if extent > 1), 0)
    size = tensor.numpy_dtype.itemsize
    func.vectorize(take(first, target.lanes * 4 // size))
    followed = _innermost_axis(problem.source)
    if followed != axes[first]:
        take(first, max(CACHE_LINE // size // elements, 1))
        take(axes.index(followed), knobs.run)
    for index in range(len(loops)):
        if elements < TASK_ELEMENTS and loops[index][1] > 1 and index < len(loops) - 1:
            take(index, ceil_div(TASK_ELEMENTS, elements))
    parallelize(func, inner, [var for var, _ in loops])
    if stages.totals:
        stages.totals.compute_root()


def _innermost_axis(tensor: Tensor) -> int:
    long = [digit.axis for digit, n in zip(tensor.digits, tensor.extents, strict=True) if n > 1]
    return long[-1] if long else tensor.digits[-1].axis


DEFINITION = Definition(copy, nest)
