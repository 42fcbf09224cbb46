"""LSTM and GRU, unrolled. The inputs of all the steps are multiplied at once."""

from collections.abc import Callable, Sequence

import numpy as np

from hlprims.graph import ops
from hlprims.graph.ir import UnsupportedError, Value, constant
from hlprims.graph.ops import binary, unary
from hlprims.onnx.operators.table import Known, ints, operator
from hlprims.problems.checks import one_of

MAX_STEPS = 4096
_DIRECTIONS = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}

Cell = Callable[[Value, Sequence[Value]], Sequence[Value]]
"""From a step's share of the input, and the states, to the next states. The first is the output."""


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

    def cell_of(way: int) -> tuple[Value, Cell]:
        recurrence = ops.swap(_of(r, way))

        def cell(given: Value, states: Sequence[Value]) -> Sequence[Value]:
            gates = binary("add", ops.matmul(states[0], recurrence), given)
            enter, leave, forget, new = ops.split(gates, 1, [r.shape[-1]] * 4)
            kept = binary("mul", unary("sigmoid", forget), states[1])
            memory = binary("add", kept, binary("mul", unary("sigmoid", enter), unary("tanh", new)))
            return binary("mul", unary("sigmoid", leave), unary("tanh", memory)), memory

        return binary("add", *_biases(bias, r, way)), cell

    return _unrolled(x, w, [h, c], r.shape[-1], direction, layout, cell_of)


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

    def cell_of(way: int) -> tuple[Value, Cell]:
        first, second = _biases(bias, r, way)
        weights, biases = (
            ops.split(v, -1, [2 * size, size]) for v in (ops.swap(_of(r, way)), second)
        )

        def linear(part: int, state: Value) -> Value:
            return binary("add", ops.matmul(state, weights[part]), biases[part])

        def cell(given: Value, states: Sequence[Value]) -> Sequence[Value]:
            (state,), (gates, new) = states, ops.split(given, 1, [2 * size, size])
            update, reset = ops.split(
                unary("sigmoid", binary("add", linear(0, state), gates)), 1, [size] * 2
            )
            recalled = (
                binary("mul", linear(1, state), reset)
                if linear_before_reset
                else linear(1, binary("mul", state, reset))
            )
            new = unary("tanh", binary("add", recalled, new))
            return [binary("add", binary("mul", binary("sub", state, new), update), new)]

        return first, cell

    return _unrolled(x, w, [h], size, direction, layout, cell_of)


def _check_usual(
    x: Value, layout: int, lengths: Known, given: Sequence[bytes], usual: list[bytes]
) -> None:
    if x.shape[layout] > MAX_STEPS:
        raise ValueError(f"it has {x.shape[layout]} steps; the limit is {MAX_STEPS}")
    if list(given) not in ([], usual, 2 * usual) or set(ints(lengths)) - {x.shape[layout]}:
        raise UnsupportedError("it has its own activations, or sequences of other lengths")


def _of(x: Value, way: int) -> Value:
    return ops.take(x, constant(way), 0)


def _biases(bias: Value | None, r: Value, way: int) -> list[Value]:
    both = _of(bias, way) if bias else constant(np.zeros(2 * r.shape[1], r.dtype))
    return ops.split(both, 0, [r.shape[1]] * 2)


def _unrolled(
    x: Value,
    w: Value,
    initial: Sequence[Value | None],
    size: int,
    direction: str,
    layout: int,
    cell_of: Callable[[int], tuple[Value, Cell]],
) -> list[Value]:
    x, zeros = ops.swap(x, 0, layout), constant(np.zeros((x.shape[1 - layout], size), x.dtype))
    outputs, finals = [], []
    for way, step in enumerate(_DIRECTIONS[one_of("direction", direction, _DIRECTIONS)]):
        bias, cell = cell_of(way)
        given = binary("add", ops.matmul(x, ops.swap(_of(w, way))), bias)
        states: Sequence[Value] = [
            _of(ops.swap(s, 0, layout), way) if s else zeros for s in initial
        ]
        sequence = []
        for time in range(x.shape[0])[::step]:
            states = cell(_of(given, time), states)
            sequence.append(states[0])
        outputs.append(ops.stack(sequence[::step], 0))
        finals.append(states)
    y = ops.transpose(ops.stack(outputs, 1), (2, 0, 1, 3) if layout else range(4))
    return [y, *(ops.stack(each, layout) for each in zip(*finals, strict=True))]
