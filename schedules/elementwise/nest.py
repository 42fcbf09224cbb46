"""The loop nest of an elementwise chain.

parallel for each task, in the order of the result's memory
    for each tile, if an input runs along another axis: transpose it in squares, into L1
    for each few vectors: load, apply the chain and store
"""

import halide as hl

from hlprims.algorithms.elementwise import ElementwiseStages, elementwise
from hlprims.problems.elementwise import Elementwise
from hlprims.problems.tensor import Tensor
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.elementwise.knobs import ElementwiseSchedule
from hlprims.schedules.knobs import vector_axis
from hlprims.schedules.loops import GUARD, SHIFT, Output
from hlprims.schedules.streams import Loops
from hlprims.schedules.targets import Target


def nest(
    stages: ElementwiseStages,
    outputs: list[Output],
    knobs: ElementwiseSchedule,
    problem: Elementwise,
    target: Target,
) -> None:
    out, dense = Loops.of(outputs[0], problem), vector_axis(problem.y, problem.dynamic)
    first, lanes = out.along(dense), knobs.vectors * target.lanes
    while lanes > target.lanes and first.extent % lanes and first.extent < 4 * lanes:
        lanes //= 2
    taken = out.vectorize(first, lanes)

    turned = {
        tensor: axis
        for tensor in problem.inputs
        if tensor.label(dense) and tensor.layout != problem.y.layout
        if (axis := vector_axis(tensor, problem.dynamic)) != dense
        if min(out.along(axis).extent, first.extent * taken) >= loops.square_side(target)
    }
    if turned:
        out.take(first, max(knobs.tile // taken, 1))
        for axis in dict.fromkeys(turned.values()):
            out.take(out.along(axis), knobs.tile)
            taken = knobs.tile * (taken if taken >= knobs.tile**2 else knobs.tile)
        tile = out.take(first, max(knobs.elements // taken, 1))
        for tensor, axis in turned.items():
            _transposed(
                stages.sources[tensor.name], tensor, dense, axis, problem, target
            ).compute_at(out.func, tile)
    else:
        out.gather(knobs.elements // taken)
    out.parallelize()


def _transposed(
    source: hl.Func, tensor: Tensor, dense: int, along: int, problem: Elementwise, target: Target
) -> hl.Func:
    """Return a copy of an input that runs along the result's axis. It moves whole squares."""
    copy, side, (lane, line) = source.in_(), loops.square_side(target), hl.vars("lane line")
    across, down = (hl.Var(f"axis{axis}") for axis in (dense, along))
    tails = [GUARD if tensor.label(axis) in problem.dynamic else SHIFT for axis in (dense, along)]
    others = [axis for axis in source.args() if axis.name() not in (across.name(), down.name())]
    copy.reorder_storage(across, down, *others).split(across, across, lane, side, tails[0])
    copy.split(down, down, line, side, tails[1]).reorder(lane, line, down, across, *others)
    source.compute_at(copy.vectorize(lane).unroll(line), down).reorder_storage(
        down, across, *others
    )
    source.bound_storage(across, side).bound_storage(down, side).reorder(down, across, *others)
    source.vectorize(down, side, GUARD).unroll(across, side, GUARD)
    return copy


DEFINITION = Definition(elementwise, nest)
