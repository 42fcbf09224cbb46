"""Branches and loops. `around` has the values that the subgraphs read from outside."""

from collections.abc import Callable, Sequence
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import Value, constant
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops.control import decided
from hlprims.graph.ops.effects import renamed, require
from hlprims.onnx.operators.containers import Forms, Thing, passed_in, tensor
from hlprims.onnx.operators.table import operator
from hlprims.problems import dims, guards
from hlprims.problems.checks import axis_of

Subgraph = Callable[[Sequence[Thing]], Sequence[Thing]]
"""It takes its own inputs, and then those around it."""


@operator("If")
def _if(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, around: Sequence[Thing]
) -> Sequence[Thing]:
    if (is_true := decided(condition)) is not None:
        return (then_branch if is_true else else_branch)(around)
    (given, inside), forms = passed_in(around), Forms()

    def case(subgraph: Subgraph, values: Sequence[Value]) -> list[Value]:
        return forms.flat(subgraph(inside(values)))

    cases = partial(case, then_branch), partial(case, else_branch)
    return forms.settled(lambda: forms.restored(ops.branch(condition, *cases, given))[0])


def looped(
    body: Callable[[int, list[Thing]], Sequence[Thing]],
    carried: Sequence[Thing],
    around: Sequence[Thing],
    count: int | None,
    has_condition: bool = False,
) -> Sequence[Thing]:
    """Like `ops.loop`, but it may carry and read sequences and optionals."""
    (given, inside), forms = passed_in(around), Forms()

    def iteration(number: int, values: Sequence[Value]) -> list[Value]:
        own, rest = forms.restored(values)
        results = body(number, [*own, *inside(rest)])
        return [*forms.flat(results[: len(own)]), *map(tensor, results[len(own) :])]

    def work() -> list[Thing]:
        results = ops.loop(iteration, forms.flat(carried), given, count, has_condition)
        last, stacks = forms.restored(results)
        return [*last, *stacks]

    return forms.settled(work)


@operator("Loop")
def _loop(
    count: Value | None = None,
    condition: Value | None = None,
    *carried: Thing,
    body: Subgraph,
    around: Sequence[Thing],
) -> Sequence[Thing]:
    """As in ONNX Runtime, the body's condition counts even if the loop is given none."""

    def iteration(number: int, values: Sequence[Thing]) -> Sequence[Thing]:
        # Within the body, the condition is known to hold.
        flag, *results = body([ops.literal(number), constant(True), *values[1:]])
        return [ops.reshape(tensor(flag), ()), *results]

    first = ops.reshape(condition or constant(True), ())
    most = ops.size_in(count) if count else None
    return looped(iteration, [first, *carried], around, most, has_condition=True)[1:]


@operator("Scan")
def _scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    around: Sequence[Thing],
) -> list[Value]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"it has {len(inputs)} inputs, and cannot scan {num_scan_inputs}")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    pairs = zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)
    scanned = tuple(_moved(x, axis, 0) for x, axis in pairs)
    count, ways = scanned[0].shape[0], scan_input_directions or [0] * len(scanned)
    if not guards.agree([x.shape[0] for x in scanned], [count] * len(scanned)):
        raise ValueError(f"its inputs have the lengths {[x.shape[0] for x in scanned]}")

    def iteration(number: int, values: Sequence[Thing]) -> Sequence[Thing]:
        pairs = zip(values[len(states) : len(inputs)], ways, strict=True)
        rows = (_row(tensor(x), count - 1 - number if is_back else number) for x, is_back in pairs)
        return body([*values[: len(states)], *rows, *values[len(inputs) :]])

    results = list(map(tensor, looped(iteration, states, [*scanned, *around], count)))
    stacks = results[len(states) :]
    axes, ways = (each or [0] * len(stacks) for each in (scan_output_axes, scan_output_directions))
    return results[: len(states)] + [
        _moved(ops.cut(y, 0, slice(None, None, -1)) if is_back else y, 0, axis)
        for y, axis, is_back in zip(stacks, axes, ways, strict=True)
    ]


@operator("Scan", before=9)
def _batched_scan(
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    around: Sequence[Thing],
) -> Sequence[Thing]:
    """It scans each of a batch. Past a sequence's length the results are 0."""
    states, (batch, longest, *_) = len(inputs) - num_scan_inputs, inputs[-1].shape
    given = [*inputs, *filter(None, [lengths])]
    if not guards.agree([x.shape[0] for x in given], [batch] * len(given)):
        raise ValueError(f"its inputs have the batches {[x.shape[0] for x in given]}")

    def iteration(number: int, values: Sequence[Thing]) -> Sequence[Thing]:
        rows = [_row(tensor(x), number) for x in values[: len(given)]]
        if lengths:
            length = ops.size_in(rows.pop())
            require(dims.minimum(length, longest - length), "a length is out of range")
            length = renamed(length, 0, dims.bounds(longest)[1])
            rows[states:] = [ops.apply(Slice(0, 0, length), x) for x in rows[states:]]
        options = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        results = _scan(*rows, body=body, around=values[len(given) :], **options)  # type: ignore[arg-type]
        return [*results[:states], *(_lengthened(y, longest) for y in results[states:])]

    return looped(iteration, [], [*given, *around], batch)


def _lengthened(x: Value, length: int) -> Value:
    if x.shape[0] == length:
        return x
    zeros = ops.expand(constant(0, x.dtype), [length, *x.shape[1:]])
    return ops.apply(Slice(0, 0, length), ops.concat([x, zeros], 0))


def _row(x: Value, number: int) -> Value:
    return ops.reshape(ops.apply(Slice(0, number, 1), x), x.shape[1:])


def _moved(x: Value, old: int, new: int) -> Value:
    order = list(range(x.ndim))
    order.insert(axis_of(new, x.ndim), order.pop(axis_of(old, x.ndim)))
    return ops.transpose(x, order)
