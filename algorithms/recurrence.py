"""A narrow LSTM or GRU, with its loop over time.

recalled[gate, c] = sum(r[gate, c, k] * h[k, t, n])
states[c, t + 1, n] = cell(shares[gate, c, t, n], recalled[gate, c], states[c, t, n])

Only a Func's own update may read what it wrote before. So the sum is part of that update, with all
its terms written out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import halide as hl

from hlprims.algorithms import arithmetic, elementary
from hlprims.algorithms.base import Inputs, Stages, c, domain, func, n, sum_of
from hlprims.algorithms.forms.dtypes import from_bits
from hlprims.problems.recurrence import Recurrence

t, state = hl.vars("t state")


def recurrence(problem: Recurrence, inputs: Inputs) -> "RecurrenceStages":
    steps, width, states = inputs.size("t", problem.steps), problem.width, hl.Func("states")
    r, is_lstm = domain(unit=width, step=steps), problem.cell == "lstm"

    sigmoid, tanh = _strict(elementary.sigmoid), _strict(elementary.tanh)

    def in_turn(step: hl.Expr) -> hl.Expr:
        return steps - 1 - step if problem.is_reversed else step

    def held(which: int, unit: hl.Expr | int, step: hl.Expr) -> hl.Expr:
        return states[unit, step, n][which] if is_lstm else states[unit, step, n]

    def given(gate: int) -> hl.Expr:
        return inputs["shares"][gate * width + r.x, n, in_turn(r.y)]

    def recalled(gate: int, start: hl.Expr) -> hl.Expr:
        terms = (inputs["r"][gate * width + r.x, k] * held(0, k, r.y) for k in range(width))
        return sum_of([start, *terms])

    first = [inputs[name][c, n] for name in "hc"[: problem.states]]
    states[c, t, n] = hl.Tuple([hl.undef(hl.Float(32))] * len(first))
    states[c, 0, n] = hl.Tuple(first)
    gates = [sigmoid(recalled(gate, given(gate))) for gate in range(problem.gates - 1)]
    if is_lstm:
        memory = gates[2] * held(1, r.x, r.y) + gates[0] * tanh(recalled(3, given(3)))
        states[r.x, r.y + 1, n] = gates[1] * tanh(memory), memory
    else:
        new = tanh(given(2) + gates[1] * recalled(2, inputs["bias"][r.x]))
        states[r.x, r.y + 1, n] = new + gates[0] * (held(0, r.x, r.y) - new)

    last = [held(which, c, in_turn(t) + 1) for which in range(problem.states)]
    result = func("result", (c, n, t, state), hl.mux(state, last))
    return RecurrenceStages((result,), states, r.x, r.y)


def _strict(function: Callable[[hl.Expr], hl.Expr]) -> Callable[[hl.Expr], hl.Expr]:
    """As a Func of its argument's bits, it can be strict while the sum before it keeps its FMAs."""
    bits = hl.Var("bits")
    inlined = func(function.__name__, [bits], hl.strict_float(function(from_bits(bits))))
    return lambda value: inlined[hl.reinterpret(hl.Int(32), arithmetic.opaque(value))]


@dataclass(frozen=True)
class RecurrenceStages(Stages):
    states: hl.Func
    """Indexed `[c, t, n]`. Its first update gives the first states, and its second all others."""
    units: hl.RVar
    """A step reads only the one before, so these are independent."""
    steps: hl.RVar
