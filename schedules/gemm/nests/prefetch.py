"""Which part of a constant b the tiles fetch for later, and how they share that."""

import halide as hl

from hlprims.algorithms.base import Prefetch, ceil_div
from hlprims.algorithms.forms.panels import Paneled
from hlprims.algorithms.forms.prefetch import Position, Turn, prefetch
from hlprims.algorithms.gemm import i, j
from hlprims.problems.gemm import Gemm
from hlprims.schedules.gemm.tiles import GemmSchedule
from hlprims.schedules.targets import Target


def next_item(
    inputs: Paneled, knobs: GemmSchedule, problem: Gemm, target: Target
) -> Prefetch | None:
    """The tiles down a block share the next work item's part of their panel."""
    (rows, columns), pack = knobs.sides(problem), inputs.factors.pack
    if not (knobs.prefetch and knobs.loads_packed_b(problem)):
        return None
    stored = knobs.packings(problem, target)["b"][0].outputs[0].extents[len(problem.b.shape) - 1]
    steps = min(knobs.depth(problem) // pack, stored)
    items = ceil_div(inputs.steps, steps)
    # After its last item, a task goes on to the next block of columns.
    leap = columns.block // columns.tile * stored - items * steps

    def position(_: hl.Expr, k: hl.Expr) -> Position:
        item = k // steps
        start = j // columns.tile * stored + (item + 1) * steps + (item + 1) // items * leap
        return Position(start, k, item * steps)

    tiles = ceil_div(inputs.extent(problem.y, -2), rows.tile)
    turn = Turn.among(i // rows.tile, tiles, rows.block // rows.tile)
    return prefetch(inputs.buffers["b"], position, [turn], steps, columns.tile * pack, knobs.unroll)
