"""LSTM and GRU, as loops. The inputs of all the steps are multiplied at once."""

from collections.abc import Callable, Sequence
from functools import partial

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.kinds.memory import Slice
from hlprims.graph.ops import binary, unary
from hlprims.onnx.operators.table import Known, ints, operator
from hlprims.problems import guards
from hlprims.problems.checks import one_of

_DIRECTIONS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}

Cell = Callable[..., Sequence[Value]]
"""From a step's share of the input, the states and the weights, to the next states. The first of
those is the output."""


@operator("LSTM")
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Known = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activations: Sequence[bytes] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    _check_usual(x, layout, lengths, activations, [b"Sigmoid", b"Tanh", b"Tanh"])
    if peepholes or input_forget:
        raise UnsupportedError("it has peepholes, or couples its gates")

    def cell(given: Value, state: Value, memory: Value, recurrence: Value) -> list[Value]:
        gates = binary("add", ops.matmul(state, recurrence), given)
        enter, leave, forget, new = ops.split(gates, 1, [r.shape[-1]] * 4)
        kept = binary("mul", unary("sigmoid", forget), memory)
        memory = binary("add", kept, binary("mul", unary("sigmoid", enter), unary("tanh", new)))
        return [binary("mul", unary("sigmoid", leave), unary("tanh", memory)), memory]

    def parameters(way: int) -> list[Value]:
        return [binary("add", *_biases(bias, r, way)), ops.swap(_of(r, way))]

    return _looped(x, w, [h, c], r.shape[-1], direction, layout, cell, parameters)


@operator("GRU")
def _gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Known = None,
    h: Value | None = None,
    *,
    activations: Sequence[bytes] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    _check_usual(x, layout, lengths, activations, [b"Sigmoid", b"Tanh"])
    size = r.shape[-1]

    def cell(given: Value, state: Value, *weights: Value) -> list[Value]:
        def linear(part: int, x: Value) -> Value:
            return binary("add", ops.matmul(x, weights[part]), weights[2 + part])

        gates, new = ops.split(given, 1, [2 * size, size])
        gates = unary("sigmoid", binary("add", linear(0, state), gates))
        update, reset = ops.split(gates, 1, [size] * 2)
        recalled = (
            binary("mul", linear(1, state), reset)
            if linear_before_reset
            else linear(1, binary("mul", state, reset))
        )
        new = unary("tanh", binary("add", recalled, new))
        return [binary("add", binary("mul", binary("sub", state, new), update), new)]

    def parameters(way: int) -> list[Value]:
        first, second = _biases(bias, r, way)
        halves = (ops.split(v, -1, [2 * size, size]) for v in (ops.swap(_of(r, way)), second))
        return [first, *(part for both in halves for part in both)]

    return _looped(x, w, [h], size, direction, layout, cell, parameters)


def _check_usual(
    x: Value, layout: int, lengths: Known, given: Sequence[bytes], usual: list[bytes]
) -> None:
    is_whole = all(guards.equal(length, x.shape[layout]) for length in ints(lengths))
    if list(given) not in ([], usual, 2 * usual) or not is_whole:
        raise UnsupportedError("it has its own activations, or sequences of other lengths")


def _of(x: Value, way: int) -> Value:
    return ops.take(x, constant(way), 0)


def _biases(bias: Value | None, r: Value, way: int) -> list[Value]:
    both = _of(bias, way) if bias else ops.expand(constant(0, r.dtype), [2 * r.shape[1]])
    return ops.split(both, 0, [r.shape[1]] * 2)


def _looped(
    x: Value,
    w: Value,
    initial: Sequence[Value | None],
    size: int,
    direction: str,
    layout: int,
    cell: Cell,
    parameters: Callable[[int], Sequence[Value]],
) -> list[Value]:
    """Those of a direction are the bias of its inputs, and then the cell's weights."""
    x = ops.swap(x, 0, layout)
    steps, shape, outputs, finals = x.shape[0], (x.shape[1], size), [], []

    def iteration(is_reversed: bool, number: int, values: Sequence[Value]) -> list[Value]:
        *states, sequence = values[: len(initial) + 1]
        row = ops.apply(Slice(0, steps - 1 - number if is_reversed else number, 1), sequence)
        new = cell(ops.reshape(row, row.shape[1:]), *states, *values[len(initial) + 1 :])
        return [*new, new[0]]

    for way, step in enumerate(_DIRECTIONS[one_of("direction", direction, _DIRECTIONS)]):
        bias, *weights = parameters(way)
        given = binary("add", ops.matmul(x, ops.swap(_of(w, way))), bias)
        first = (_of(ops.swap(s, 0, layout), way) if s else constant(0, x.dtype) for s in initial)
        states, body = [ops.expand(each, shape) for each in first], partial(iteration, step < 0)
        *last, sequence = ops.loop(body, states, [given, *weights], steps, is_reversed=step < 0)
        outputs.append(sequence)
        finals.append(last)
    y = ops.transpose(ops.stack(outputs, 1), (2, 0, 1, 3) if layout else range(4))
    return [y, *(ops.stack(each, layout) for each in zip(*finals, strict=True))]
