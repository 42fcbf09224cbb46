"""Lowers a graph's nodes in turn, with its branches and loops."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hlprims.engine import program
from hlprims.engine.program import Block, Operand
from hlprims.engine.views import View
from hlprims.graph import layouts
from hlprims.graph.ir import Alias, Graph, Node, Origin, Sizes, Value
from hlprims.graph.kinds.control import Bind, Branch, Builtin, Loop, Result, State, with_sizes
from hlprims.graph.kinds.kernels import Kernel
from hlprims.graph.kinds.memory import Concat
from hlprims.graph.kinds.traced import Traced
from hlprims.graph.lowering import kernels
from hlprims.graph.lowering.places import Places
from hlprims.graph.lowering.steps import Place, Steps
from hlprims.graph.scheduling import ScheduleError
from hlprims.problems import dims, guards


def lower_nodes(places: Places) -> None:
    results: dict[Value, Sequence[Place]] = {}
    for value, node in places.graph.nodes():
        try:
            match op := node.op:
                case Kernel():
                    kernels.call(places, value, node, op)
                case Alias():
                    places.alias(value, node)
                case Concat(axis):
                    places.concat(value, node, axis)
                case Sizes(sizes):
                    places.settle(value, place := _new(value.shape, value.dtype))
                    places.steps.made.append(program.Store(place.flat, guards.simplified(sizes)))
                case Builtin():
                    results[value] = _builtin(places, value, node, op)
                case Bind(symbols, sources):
                    places.steps.made.append(program.Bind(symbols, _sources(places, node, sources)))
                case Branch():
                    results[value] = _branch(places, node, op)
                case Loop():
                    results[value] = _loop(places, node, op)
                case Traced():
                    results[value] = kernels.call_traced(places, node, op)
                case Result(index):
                    places.settle(value, results[node.inputs[0]][index])
                case _:
                    raise AssertionError(f"a pass should have replaced {op}")
        except ScheduleError:
            raise
        except (TypeError, ValueError) as error:
            layer = "".join(f"{name} {operation}: " for name, operation in node.origins[:1])
            raise ValueError(f"{layer}{error}") from error
        places.done.add(value)


def _builtin(places: Places, value: Value, node: Node, op: Builtin) -> list[Place]:
    given = [places.dense(each, node) for each in node.inputs]
    made, blocks = [_new(*output) for output in op.outputs], [place.block for place in given]
    is_whole = op.in_place and made[0].view.nbytes == blocks[0].nbytes
    if is_whole and blocks.count(blocks[0]) == 1 and places.is_spare(blocks[0], value):
        made[0] = made[0]._replace(block=blocks[0])
    places.steps.builtin(op.name, [place.whole for place in (*given, *made)], node.origins)
    return made


def _sources(places: Places, node: Node, sources: Sequence[int]) -> Sequence[int | Operand]:
    if not node.inputs:
        return guards.simplified(tuple(sources))
    block, view = places.dense(node.inputs[0], node)
    vector = view.reshaped([view.size])
    assert vector
    return [Place(block, vector.sliced(0, place, 1)).flat for place in sources]


def _branch(places: Places, node: Node, op: Branch) -> list[Place]:
    steps, given, cases = places.steps, list(map(places.of, node.inputs)), []
    homes = [_new(*output) for output in op.outputs]
    for case in op.cases:
        with steps.apart() as made:
            if isinstance(case, str):
                where = "".join(f"{o.operation} {o.layer!r}: " for o in node.origins[:1])
                made.append(program.Fail(where + case))
            else:
                results = _results(case, steps, given)
                made.append(program.Bind(op.symbols, _free_sizes(results, op.free_axes)))
                _move(steps, results, homes, node)
        cases.append(made)
    steps.made.append(program.Branch(op.condition, *cases))
    return homes


def _loop(places: Places, node: Node, op: Loop) -> list[Place]:
    """The carried values wait in blocks of their own, from each iteration to the next."""
    steps, carried = places.steps, node.inputs[: op.carried]
    first = [places.dense(value, node) for value in carried]
    between, within, after = (
        _views(carried, op, state) for state in (op.between, op.within, op.after)
    )
    homes = list(map(Place.new, between))

    def carry(values: Sequence[Place], iterations: int, kept: Mapping[int, View]) -> None:
        """What is `kept` stays in its home, and the value goes behind it."""
        sizes = (
            values[i].view.shape[axis] + (kept[i].shape[axis] if i in kept else 0)
            for i, axis in op.free_axes
        )
        symbols = [op.between.iterations, *op.between.sizes]
        sources: list[int | Operand] = [iterations, *sizes]
        if op.goes_on is not None:
            symbols, sources = [*symbols, op.goes_on], [*sources, values[0].flat]
        steps.made.append(program.Bind(symbols, sources))
        for i, (value, home) in enumerate(zip(values, homes, strict=True)):
            if i in kept:
                end = Place(home.block, replace(value.view, offset=kept[i].nbytes))
                steps.builtin("move", [value.flat, end.flat], _copying(node))
            elif op.appended.get(i, True):
                _move(steps, [value], [home], node)

    carry(first, 0, {})
    index, stacks = op.within.iterations, []
    with steps.apart() as body:
        body.append(_renaming(op.within, op.between))
        given = [Place(home.block, view) for home, view in zip(homes, within, strict=True)]
        results = _results(op.body, steps, [*given, *map(places.of, node.inputs[op.carried :])])
        for item, (shape, dtype) in zip(
            results[op.carried :], op.outputs[op.carried :], strict=True
        ):
            whole = View.dense(guards.simplified(shape), dtype)
            # A stack whose length only the end will tell grows with each iteration.
            room = index + 1 if shape[0] == op.after.iterations else whole.shape[0]
            stacks.append(Place(Block(room * item.view.nbytes), whole))
            row = whole.sliced(0, whole.shape[0] - 1 - index if op.is_reversed else index, 1)
            _move(steps, [item], [Place(stacks[-1].block, row)], node)
        values, blocks = results[: op.carried], {home.block for home in homes}
        for i, (value, own) in enumerate(zip(values, given, strict=True)):
            if value.block in blocks and value != own:  # Another's move could overwrite it.
                values[i] = _new(value.view.shape, value.view.dtype.name)
                _move(steps, [value], values[i : i + 1], node)
        carry(values, index + 1, {i: within[i] for i in op.appended})
    left = [] if op.count is None else [op.count - op.between.iterations]
    condition = functools.reduce(dims.minimum, left, 1 if op.goes_on is None else op.goes_on)
    steps.made += program.Loop(condition, body), _renaming(op.after, op.between)
    return [*(Place(home.block, view) for home, view in zip(homes, after, strict=True)), *stacks]


def _results(body: Graph, steps: Steps, inputs: Sequence[Place]) -> list[Place]:
    places = Places(body, steps, inputs, [layouts.plain(value.ndim) for value in body.outputs])
    lower_nodes(places)
    return [places.dense(value, value.node) for value in body.outputs]


def _new(shape: tuple[int, ...], dtype: str) -> Place:
    return Place.new(View.dense(guards.simplified(shape), dtype))


def _views(carried: Sequence[Value], op: Loop, state: State) -> list[View]:
    shapes = with_sizes([value.shape for value in carried], op.free_axes, state.sizes)
    return [View.dense(guards.simplified(s), v.dtype) for s, v in zip(shapes, carried, strict=True)]


def _free_sizes(values: Sequence[Place], axes: Sequence[tuple[int, int]]) -> list[int]:
    return [values[i].view.shape[axis] for i, axis in axes]


def _renaming(new: State, old: State) -> program.Bind:
    return program.Bind([new.iterations, *new.sizes], [old.iterations, *old.sizes])


def _move(steps: Steps, sources: Sequence[Place], targets: Sequence[Place], node: Node) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source.block is not target.block:
            steps.builtin("move", [source.flat, target.flat], _copying(node))


def _copying(node: Node) -> list[Origin]:
    return [origin._replace(operation="copy") for origin in node.origins[:1]]
