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
from hlprims.schedules.loops import FILL, GUARD, ROUND_UP, SHIFT, Output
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
    # Even results that are found one by one are read as vectors, if the output lies along them.
    axes = list(dict.fromkeys([dense, written]))
    read_along = [axis for axis in axes if axis in kept]
    for reduction in stages.reductions:
        host = _in_tasks(reduction.parts, knobs, problem, target) if knobs.by_passes else level
        _parts(reduction, host, across, lanes)
        _whole_vectors(reduction.parts, read_along, problem, target)
    for func in (*(reduction.total for reduction in stages.reductions), *stages.summaries):
        _whole_vectors(func.compute_at(level), read_along, problem, target)
        if across and "group" not in func.name():
            _across(func, across, lanes)
        elif func.has_update_definition():
            func.update().unscheduled()
    if stages.terms and knobs.store_terms and not knobs.by_passes:
        _store_terms(stages, level, axes, problem, target)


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
    written = vector_axis(problem.y, problem.dynamic)
    width, tail = _vector(written, problem, target)
    if tail == ROUND_UP and written not in problem.axes:
        loops.whole_tiles(stored.func, (hl.Var(f"axis{written}"), width))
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
    if func.has_update_definition():
        (first, *others), few, each = func.rvars(), hl.RVar("few"), hl.Var("each")
        update = (
            func.update()
            .split(first, first, few, ROWS, GUARD)
            .split(axis, axis, each, lanes, GUARD)
        )
        update.reorder(each, few, axis, first, *others).vectorize(each).unroll(few)


def _store_terms(
    stages: ReductionStages, level: hl.LoopLevel, axes: list[int], problem: Strided, target: Target
) -> None:
    assert stages.terms and stages.source
    axis, (width, tail) = axes[0], _vector(axes[0], problem, target)
    if tail == FILL and problem.x.label(axis) not in problem.dynamic:
        if problem.x.shape[axis] < width:
            # Halide works out a polynomial lane by lane in such a tail, which here is all there is.
            _whole_vectors(stages.source.in_(stages.terms).compute_at(level), axes, problem, target)
            tail = ROUND_UP
        elif axis in problem.axes:
            tail = SHIFT
    along = hl.Var(f"axis{axis}")
    _first(stages.terms.compute_at(level), along).vectorize(along, width, tail)
    _whole_blocks(stages.terms, axes[1:], problem, target)


def _whole_vectors(func: hl.Func, axes: list[int], problem: Strided, target: Target) -> None:
    """Write all the lanes that are read along the first axis, and any block's spare ones."""
    if axes:
        along, (width, tail) = hl.Var(f"axis{axes[0]}"), _vector(axes[0], problem, target)
        # Halide may now lose the stage's constant size, and would then allocate it each time.
        _first(func, along).vectorize(along, width, tail).store_in(hl.MemoryType.Stack)
        _whole_blocks(func, axes[1:], problem, target)


def _whole_blocks(func: hl.Func, axes: list[int], problem: Strided, target: Target) -> None:
    for axis in axes:
        along, (width, tail) = hl.Var(f"axis{axis}"), _vector(axis, problem, target)
        if tail == ROUND_UP:
            func.split(along, along, vector, width, tail)


def _vector(axis: int, problem: Strided, target: Target) -> tuple[int, hl.TailStrategy]:
    """Return the width of what is read at a time along an axis, and the tail that fills it."""
    y, last = problem.y, problem.y.digits[-1]
    if last.size and last.axis == axis:
        # Where a last block has spare lanes, the inputs are clamped for them.
        return last.size, ROUND_UP if y.shape[axis] % last.size else FILL
    size = target.lanes if y.label(axis) in problem.dynamic else y.shape[axis]
    return min(target.lanes, loops.loaded_lanes(size)), FILL


def _first(func: hl.Func, axis: hl.Var) -> hl.Func:
    order = [axis, *(other for other in func.args() if other.name() != axis.name())]
    return func.reorder_storage(*order).reorder(*order) if len(order) > 1 else func


SOFTMAX, NORM, REDUCE = (Definition(algorithm, nest, read) for algorithm in (softmax, norm, reduce))
