"""Sizes that depend on data, branches and loops."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from hlprims.graph.ir import Graph, UnsupportedError, Value, constant, first_cause
from hlprims.graph.kinds import control
from hlprims.graph.kinds.control import State, with_sizes
from hlprims.graph.kinds.memory import Concat, Slice
from hlprims.graph.ops.arithmetic import binary, cast
from hlprims.graph.ops.effects import (
    bind,
    checkpoint,
    collecting_effects,
    current_scope,
    effect,
    renamed,
)
from hlprims.graph.ops.nodes import apply, builtin
from hlprims.graph.ops.rearranging import concat, cut, expand, reshape, stack
from hlprims.graph.ops.settings import size_in
from hlprims.problems import dims, guards
from hlprims.problems.checks import MAX_EXTENT

TYPICAL = 2
"""Stands for a size that nothing tells beforehand: the least that is no special case."""
ENDLESS = 2**61
"""Exporters give the largest int64 as the count of a loop that has none."""

Case = Callable[[Sequence[Value]], Sequence[Value]]
Body = Callable[[int, Sequence[Value]], Sequence[Value]]


def non_zero(x: Value) -> Value:
    """Return the coordinates of the elements that are not 0, with a row for each axis."""
    if x.data is not None or 0 in x.shape:
        known = np.empty((0, x.ndim)) if x.data is None else np.argwhere(x.data)
        return constant(known.T, np.int64)
    if not x.ndim:
        return cut(non_zero(reshape(x, [1])), 0, slice(0))
    if x not in (found := current_scope().non_zeros):
        found[x] = _coordinates(x)
    return found[x]


def _coordinates(x: Value) -> Value:
    (listed,) = builtin("positions", [reshape(cast(x, "bool"), [x.size])], ([x.size + 1], "int64"))
    (count,) = bind(listed, [0], 0, min(dims.bounds(x.size)[1], MAX_EXTENT), TYPICAL)
    places, rows = apply(Slice(0, 1, count), listed), []
    for size in x.shape[:0:-1]:
        rows.append(binary("mod", places, size))
        places = binary("div", places, size)
    return stack([places, *rows[::-1]], 0)


def decided(condition: Value) -> bool | None:
    """Return None unless it is the same in every run of this plan."""
    flag = size_in(cast(condition, "bool"))
    return bool(flag) if dims.are_fixed([flag]) else None


def branch(
    condition: Value, then: Case, otherwise: Case, given: Sequence[Value]
) -> Sequence[Value]:
    """Return the results of one case. Each is a function of `given`, and may read nothing else."""
    flag = size_in(cast(condition, "bool"))
    if dims.are_fixed([flag]):
        return (then if flag else otherwise)(given)
    undo, cases = checkpoint(), (_case(then, given), _case(otherwise, given))
    if not (graphs := [case for case in cases if isinstance(case, Graph)]):
        raise ValueError(cases[0])
    if len({tuple(value.ndim for value in graph.outputs) for graph in graphs}) > 1:
        # No value has two ranks, so each case gets a plan of its own.
        undo()
        return (then if flag else otherwise)(given)
    read = _computed(given)
    starts = [_take_off_start(graphs, place) for place in range(len(graphs[0].outputs))]
    a, b = graphs[0].outputs, graphs[-1].outputs
    axes = _differing_axes(a, b, "its branches give")
    pairs = [(a[i].shape[axis], b[i].shape[axis]) for i, axis in axes]
    most = (min(max(dims.bounds(size)[1] for size in pair), MAX_EXTENT) for pair in pairs)
    typical = (max(*map(dims.typical, pair), TYPICAL) for pair in pairs)
    symbols = guards.current().bound(*((n, 0, end) for n, end in zip(typical, most, strict=True)))
    shapes = with_sizes([value.shape for value in a], axes, symbols)
    outputs = list(zip(shapes, (value.dtype for value in a), strict=True))
    results = effect(control.Branch(flag, cases, axes, symbols, outputs), *_needed(read, graphs))
    return [
        concat([read[start[0]], y], start[1]) if start else y
        for y, start in zip(results, starts, strict=True)
    ]


def loop(
    body: Body,
    carried: Sequence[Value],
    given: Sequence[Value],
    count: int | None,
    has_condition: bool = False,
    is_reversed: bool = False,
) -> Sequence[Value]:
    """Return the last carried values, and then each further result of `body` as a stack.

    `body` takes the iteration's number, and the carried values followed by `given`. With
    `has_condition`, the first carried value says whether to go on.
    """
    asked, shapes, undo = guards.current(), [value.shape for value in carried], checkpoint()
    count = None if count is None or dims.bounds(count)[0] >= ENDLESS else dims.maximum(count, 0)
    most = min(ENDLESS if count is None else dims.bounds(count)[1], ENDLESS)
    axes: list[tuple[int, int]] = []

    def state(typical: int, *more: tuple[int, int, int]) -> tuple[State, list[int]]:
        sizes = [(max(dims.typical(shapes[i][axis]), TYPICAL), 0, MAX_EXTENT) for i, axis in axes]
        iterations, *rest = asked.bound((typical, 0, most), *sizes, *more)
        return State(iterations, rest[: len(axes)]), rest[len(axes) :]

    # Take each size to stay as it is, until the body is seen to change it.
    while True:
        (between, (goes_on,)), (within, _) = state(0, (1, 0, 1)), state(0)
        pairs = zip(with_sizes(shapes, axes, within.sizes), carried, strict=True)
        own = [Value(shape, value.dtype) for shape, value in pairs]
        graph = _closed(partial(body, within.iterations), own, given, within.iterations)
        changed = _differing_axes(own, graph.outputs[: len(own)], "its body takes and gives")
        if set(changed) <= set(axes):
            break
        axes = sorted({*axes, *changed})
        undo()

    if has_condition and carried[0].number and graph.outputs[0].number:
        has_condition = False
    if count is None and not has_condition:
        raise ValueError("it has no count, and its condition always holds, so it would never end")
    items, (after, _) = graph.outputs[len(own) :], state(TYPICAL)
    for size in (size for item in items for size in item.shape):
        if dims.stage(size) >= dims.stage(between.iterations):
            int(size)  # Items stack only if they are alike, which each iteration then checks.
    length = after.iterations if has_condition or count is None else count
    results = with_sizes(shapes, axes, after.sizes) + [(length, *item.shape) for item in items]
    outputs = list(zip(results, (value.dtype for value in graph.outputs), strict=True))
    flag, states = goes_on if has_condition else None, (between, within, after)
    grown = _take_off_carried(graph, axes)
    # What the body only adds to is joined afterwards, so a loop around this one can append too.
    readers = graph.readers()
    appended = {i: own[i] in readers or carried[i].known is not None for i in grown}
    op = control.Loop(graph, len(own), count, flag, is_reversed, axes, *states, appended, outputs)
    last = effect(op, *carried, *_needed(_computed(given), [graph], len(own)))
    for i, axis in (pair for pair in grown.items() if not appended[pair[0]]):
        start = shapes[i][axis]
        added = renamed(last[i].shape[axis] - start, 0, MAX_EXTENT, is_guessed=True)
        last[i] = concat([carried[i], apply(Slice(axis, start, added), last[i])], axis)
    return last


def _extension(value: Value) -> tuple[Value, set[int], list[Value]]:
    """Return what a value starts with, the axes along which parts are joined to that, and those."""
    axes, rest = set[int](), list[Value]()
    while (node := value.node) and isinstance(node.op, Concat):
        axes.add(node.op.axis)
        value, rest = node.inputs[0], node.inputs[1:] + rest
    return value, axes, rest


def _take_off_carried(body: Graph, free_axes: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Have a body give only what it appends, or time would be quadratic. Return those axes."""
    body.outputs, found = (outputs := list(body.outputs)), {}
    for i, axis in free_axes:
        start, axes, rest = _extension(outputs[i])
        is_alone = sum(other == i for other, _ in free_axes) == 1
        if start is body.inputs[i] and axes == {axis} and is_alone and {*start.shape[:axis]} <= {1}:
            outputs[i], found[i] = concat(rest, axis), axis
    return found


def _take_off_start(cases: Sequence[Graph], place: int) -> tuple[int, int] | None:
    """If all only append to one input, have them give just that, for a loop around them to see.

    Return the input's number, and the axis.
    """
    found = [_extension(case.outputs[place]) for case in cases]
    pairs = zip(cases, found, strict=True)
    starts = {c.inputs.index(start) if start in c.inputs else None for c, (start, *_) in pairs}
    match [*starts], [*set[int]().union(*(axes for _, axes, _ in found))]:
        case [int(number)], [axis]:
            for case, (start, _, rest) in zip(cases, found, strict=True):
                nothing = expand(constant(0, start.dtype), _emptied(start.shape, axis))
                tail = concat(rest, axis) if rest else nothing
                case.outputs = [*case.outputs[:place], tail, *case.outputs[place + 1 :]]
            return number, axis
    return None


def _emptied(shape: Sequence[int], axis: int) -> list[int]:
    return [0 if each == axis else size for each, size in enumerate(shape)]


def _needed(given: Sequence[Value], graphs: Sequence[Graph], own: int = 0) -> list[Value]:
    """Drop the inputs that none of these graphs reads, but for the first few."""
    readers = [graph.readers() for graph in graphs]
    pairs = list(zip(graphs, readers, strict=True))
    kept = [i for i in range(len(given)) if any(g.inputs[own + i] in read for g, read in pairs)]
    for graph in graphs:
        graph.inputs = [*graph.inputs[:own], *(graph.inputs[own + i] for i in kept)]
    return [given[i] for i in kept]


def _computed(values: Sequence[Value]) -> list[Value]:
    return [value for value in values if value.known is None]


def _closed(case: Case, own: Sequence[Value], given: Sequence[Value], *iteration: int) -> Graph:
    """What is known is shared with the graph around, and all else comes in as an input."""
    inside = [Value(v.shape, v.dtype) if v.known is None else v for v in given]
    with collecting_effects(*iteration) as effects:
        return Graph([*own, *_computed(inside)], case([*own, *inside]), effects)


def _case(case: Case, given: Sequence[Value]) -> Graph | str:
    """A case that does not suit the sizes is an error only if it is taken."""
    stages = guards.current().stages
    try:
        return _closed(case, [], given)
    except ValueError as error:
        # The typical value of a size that the case itself binds is only a guess.
        if isinstance(error, UnsupportedError) or dims.stage(guards.current().latest) > stages:
            raise
        # Code that cannot take an expression has said nothing against the sizes themselves.
        if isinstance(first_cause(error), TypeError):
            raise
        return str(error)


def _differing_axes(a: Sequence[Value], b: Sequence[Value], what: str) -> list[tuple[int, int]]:
    first, second = ([(value.dtype, value.ndim) for value in values] for values in (a, b))
    if first != second:
        raise UnsupportedError(f"{what} values of other types or ranks: {first} and {second}")
    pairs = enumerate(zip(a, b, strict=True))
    return [(i, k) for i, (x, y) in pairs for k in range(x.ndim) if x.shape[k] != y.shape[k]]
