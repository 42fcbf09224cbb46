"""The loop nest of softmax, the norms and `reduce`.

    parallel for each task, and each set of results in it
        for each reduction: the part of each block, and then the totals
        what follows from the totals
        the output

Where one result's terms outgrow the cache, each of those steps goes through the whole array.
"""

import math

import halide as hl

from hlprims.algorithms.base import Inputs
from hlprims.algorithms.forms.reduction import Reducing, Reduction, ReductionStages, lane, reducing
from hlprims.algorithms.norm import norm
from hlprims.algorithms.reduce import reduce
from hlprims.algorithms.softmax import softmax
from hlprims.problems.strided import Strided
from hlprims.problems.tensor import ceil_div, round_up
from hlprims.schedules import loops
from hlprims.schedules.definition import Definition
from hlprims.schedules.knobs import TASK_ELEMENTS, vector_axis
from hlprims.schedules.loops import FILL, GUARD, SHIFT, Output
from hlprims.schedules.reduction.knobs import MAX_STEPS, ReductionSchedule
from hlprims.schedules.streams import LONG, Loop, Loops
from hlprims.schedules.targets import Target

vector = hl.Var("vector")
MIN_TASK_ELEMENTS = TASK_ELEMENTS // 4
"""A small array is cut finer for many threads, down to a task that is still worth handing out."""
ROWS = 4
"""So many rows at a time save most of the loads and stores of the sums."""


def read(inputs: Inputs, knobs: ReductionSchedule, problem: Strided, target: Target) -> Reducing:
    return reducing(inputs, problem, knobs.width(problem, target), MAX_STEPS)


def nest(
    stages: ReductionStages,
    outputs: list[Output],
    knobs: ReductionSchedule,
    problem: Strided,
    target: Target,
) -> None:
    out, lanes = Loops.of(outputs[0], problem), knobs.lanes(problem, target)
    kept = [axis for axis in range(len(problem.x.shape)) if axis not in problem.axes]
    written = vector_axis(problem.y, problem.dynamic)
    taken = out.vectorize(out.along(written), target.lanes)
    if knobs.by_passes:
        out.gather(TASK_ELEMENTS // taken)
        level = hl.LoopLevel.root()
    else:
        level = _by_results(out, knobs, problem, kept, taken if written in kept else 1)
    out.parallelize()

    dense = vector_axis(problem.x, problem.dynamic)
    across = hl.Var(f"axis{dense}") if dense in kept else None
    for reduction in stages.reductions:
        host = _in_tasks(reduction.parts, knobs, problem, target) if knobs.by_passes else level
        _parts(reduction, host, across, lanes)
    for func in (*(reduction.total for reduction in stages.reductions), *stages.summaries):
        func.compute_at(level)
        if across and "group" not in func.name():
            _across(func, across, lanes)
        elif not across and written in kept and func.has_update_definition():
            # The totals are found one by one, but are read as vectors.
            func.vectorize(hl.Var(f"axis{written}"), target.lanes, FILL).update().unscheduled()
    if stages.terms and knobs.store_terms and not knobs.by_passes:
        tail = FILL if problem.x.label(dense) in problem.dynamic or across else SHIFT
        along = hl.Var(f"axis{dense}")
        _first(stages.terms.compute_at(level), along).vectorize(along, lanes, tail)


def _by_results(
    out: Loops, knobs: ReductionSchedule, problem: Strided, kept: list[int], taken: int
) -> hl.LoopLevel:
    """Cut the kept axes into sets of results, and return the loop over those of a task."""
    results, group = max(knobs.results // taken, 1), getattr(problem, "group", 1)
    # A set takes whole blocks of channels, since one of nothing but spare lanes would be empty.
    block = next((d.size for d in problem.y.digits if d.size and d.axis in kept), 1)
    results = round_up(results, math.lcm(group, ceil_div(block, taken)))
    for loop in out.outer:
        extent = loop.extent
        if loop.axis not in kept and extent > 1:
            # A loop of run-time length can move inside only as a whole.
            whole, loop.extent = hl.Var(f"all_{loop.var.name()}"), 0
            out.func.rename(loop.var, whole)
            out.inner.append(whole)
        elif results > 1 and extent > 1:
            out.take(loop, results)
            results //= extent
    out.outer = [loop for loop in out.outer if loop.extent]
    first = next((loop for loop in out.outer if loop.extent > 1), out.outer[0])
    terms = math.prod(problem.x.shape[axis] for axis in problem.axes)
    least = max(MIN_TASK_ELEMENTS // (terms * knobs.results), 1)
    return hl.LoopLevel(out.func, out.share(first, knobs.span, least))


def _in_tasks(
    parts: hl.Func, knobs: ReductionSchedule, problem: Strided, target: Target
) -> hl.LoopLevel:
    """Store all the parts, and share them out. Return the loop over tasks."""
    x, block = problem.x, MAX_STEPS * knobs.width(problem, target)
    extents = [
        LONG if x.label(axis) in problem.dynamic else size for axis, size in enumerate(x.shape)
    ]
    if extents[problem.axes[-1]] != LONG:
        extents[problem.axes[-1]] = ceil_div(extents[problem.axes[-1]], block)
    every = [Loop(hl.Var(f"axis{axis}"), axis, extent) for axis, extent in enumerate(extents)]
    stored = Loops(parts.in_().compute_root(), every[::-1])
    dense = vector_axis(x, problem.dynamic)
    taken = 1 if dense in problem.axes else stored.vectorize(stored.along(dense), target.lanes)
    stored.gather(4 * TASK_ELEMENTS // (block * taken))
    stored.parallelize()
    return hl.LoopLevel(stored.func, loops.task)


def _parts(reduction: Reduction, level: hl.LoopLevel, across: hl.Var | None, lanes: int) -> None:
    parts, running = reduction.parts.compute_at(level), reduction.running
    if across:
        _across(parts, across, lanes)
    if not running:
        return
    # One block's running results stay in registers, and are folded in a tree at its end.
    (each,) = parts.rvars()
    parts.update().atomic().vectorize(each)
    running.compute_at(parts, parts.args()[0])
    for stage in (running, *map(running.update, range(running.num_update_definitions()))):
        stage.split(lane, vector, lane, lanes).vectorize(lane).unroll(vector)
    for number in range(running.num_update_definitions()):
        running.update(number).reorder(lane, vector, *running.rvars(number))


def _across(func: hl.Func, axis: hl.Var, lanes: int) -> None:
    """Add whole rows to a row in L1, so that memory is read in its own order."""
    _first(func, axis).vectorize(axis, lanes, FILL)
    if func.has_update_definition():
        (first, *others), few, each = func.rvars(), hl.RVar("few"), hl.Var("each")
        update = (
            func.update()
            .split(first, first, few, ROWS, GUARD)
            .split(axis, axis, each, lanes, GUARD)
        )
        update.reorder(each, few, axis, first, *others).vectorize(each).unroll(few)


def _first(func: hl.Func, axis: hl.Var) -> hl.Func:
    order = [axis, *(other for other in func.args() if other.name() != axis.name())]
    return func.reorder_storage(*order).reorder(*order) if len(order) > 1 else func


SOFTMAX, NORM, REDUCE = (Definition(algorithm, nest, read) for algorithm in (softmax, norm, reduce))
