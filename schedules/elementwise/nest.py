"""The loop nest of an elementwise chain.

parallel for each task, in the order of the result's memory
    for each tile, if an input runs along another axis: transpose it in squares, into L1
    for each few vectors: load, apply the chain and store
"""

import halide as hl

from hlprims.algorithms.elementwise import ElementwiseStages, elementwise
from hlprims.problems.elementwise import Elementwise
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.elementwise.knobs import ElementwiseSchedule
from hlprims.schedules.knobs import vector_axis
from hlprims.schedules.loops import Output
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
    first, side = out.along(dense), loops.square_side(target)
    turned = {
        tensor.name: axis
        for tensor in problem.inputs
        if tensor.label(dense) and (axis := vector_axis(tensor, problem.dynamic)) != dense
        if min(out.along(axis).extent, first.extent) >= side
    }
    if not turned or (out.outer[0].extent > 1 and out.outer[0] is not first):
        lanes = knobs.vectors * target.lanes
        while lanes > target.lanes and first.extent % lanes and first.extent < 4 * lanes:
            lanes //= 2
        out.gather(knobs.elements // out.vectorize(first, lanes))
        out.parallelize()
        return

    second = out.along(next(iter(turned.values())))
    out.vectorize(first, side)
    out.func.unroll(out.take(second, side, out.tail(second)))
    square = out.take(first, max(knobs.width // side, 1))
    out.take(second, max(knobs.run // side, 1))
    out.gather(max(knobs.elements // (knobs.width * knobs.run), 1))
    out.parallelize()
    across, down = (hl.Var(f"axis{loop.axis}") for loop in (first, second))
    for name in (name for name in turned if turned[name] == second.axis):
        loops.by_squares(stages.sources[name], out.func, square, across, down, target)


DEFINITION = Definition(elementwise, nest)
