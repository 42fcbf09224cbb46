"""Sizes as expressions agree with Python's integers: here, in the guards and in the executor."""

import operator
import pickle
import random

import numpy as np
import pytest

from hlprims.engine import binding
from hlprims.engine.program import Block, Operand, Program, Store
from hlprims.problems import dims, guards
from hlprims.problems.guards import Guards
from hlprims.problems.tensor import Tensor

NAMES, MOST = "abc", 12
SEEDS = range(5)
OPERATIONS = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul)),
    (dims.minimum, min),
    (dims.maximum, max),
]


def expression(rng, depth=3):
    """Return a function of the symbols' values, which computes on Dims (0) or on ints (1)."""
    if not depth or rng.random() < 0.15:
        name, number = rng.choice(NAMES + "#"), rng.randint(-7, 7)
        return lambda values, side: values.get(name, number)
    left, right, kind = expression(rng, depth - 1), expression(rng, depth - 1), rng.random()
    if kind < 0.6:
        op = rng.choice(OPERATIONS)
        return lambda values, side: op[side](left(values, side), right(values, side))
    divide = rng.choice((operator.floordiv, operator.mod))
    name, number = rng.choice(NAMES + "####"), rng.choice((-3, 1, 2, 3, 4, 6))
    return lambda values, side: divide(left(values, side), values.get(name, number - 1) + 1)


def draw(rng, most=MOST):
    return {name: rng.randint(0, most) for name in NAMES}


def symbols_at(typical):
    return {name: dims.symbol(name, value, 0, MOST) for name, value in typical.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_arithmetic_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(300):
        formula, typical = expression(rng), draw(rng)
        size = formula(symbols_at(typical), 0)
        (low, high), line = dims.bounds(size), dims.affine(size)
        assert dims.typical(size) == formula(typical, 1)
        assert pickle.loads(pickle.dumps(size)) == size
        for values in (draw(rng) for _ in range(10)):
            expected = formula(values, 1)
            assert dims.at(size, values) == expected, size
            assert low <= expected <= high, size
            assert eval(repr(size), dict(values)) == expected, size
            if line:
                assert (line.factor * values[line.label] + line.offset) // line.divisor == expected


def test_what_is_affine():
    a, b, _ = symbols_at(dict.fromkeys(NAMES, 5)).values()
    assert dims.affine((a - 3) // 2 + 1) == ("a", -1, 2, 1)
    assert dims.affine(a * 3 // 2) == ("a", 0, 2, 3)
    assert [dims.affine(size) for size in (7, a + b, a * a, a // 2 * 2)] == [None] * 4


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution(seed):
    rng = random.Random(seed)
    for _ in range(200):
        outer, inner, symbols = expression(rng), expression(rng, 1), symbols_at(draw(rng))
        within = dims.minimum(dims.maximum(inner(symbols, 0), 0), MOST)
        size = dims.substituted(outer(symbols, 0), {dims.atom_of(symbols["a"]): within})
        for values in (draw(rng) for _ in range(10)):
            a = min(max(inner(values, 1), 0), MOST)
            assert dims.at(size, values) == outer(values | {"a": a}, 1), size


def linked(symbols, sizes, conditions=()):
    """Return a program that takes an array as long as each symbol, and writes the sizes."""
    inputs = [Tensor(name, (size,), dtype="uint8") for name, size in symbols.items()]
    target = Tensor("sizes", (len(sizes),), dtype="int64")
    result = Operand(Block(target.span, len(inputs)), 0, target)
    return binding.linked(Program(inputs, [result], [Store(result, sizes)], conditions))[0]


def arrays(values):
    return [np.zeros(size, np.uint8) for size in values.values()]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_executor(seed):
    rng = random.Random(seed)
    formulas, symbols = [expression(rng) for _ in range(200)], symbols_at(draw(rng))
    program = linked(symbols, [formula(symbols, 0) for formula in formulas])
    for values in (draw(rng) for _ in range(20)):
        assert program.run(*arrays(values), found := np.empty(len(formulas), np.int64))
        assert found.tolist() == [formula(values, 1) for formula in formulas]


def test_the_executor_declines_a_size_that_overflows():
    a = dims.symbol("a", 2)
    program, found = linked({"a": a}, [a * a * a * a * a]), np.empty(1, np.int64)
    assert program.run(np.zeros(6208, np.uint8), found) and found[0] == 6208**5
    assert not program.run(np.zeros(6209, np.uint8), found)


QUESTIONS = [
    *(operator.lt, operator.le, operator.gt, operator.ge, guards.equal),
    lambda a, b: bool(a),
    lambda a, b: operator.index(a),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_where_the_guards_hold_the_answers_are_the_same(seed):
    rng, held = random.Random(seed), 0
    for _ in range(150):
        typical = draw(rng, 3)
        asked = [(rng.choice(QUESTIONS), expression(rng, 2), expression(rng, 2)) for _ in range(3)]

        def answers(values, side, asked=asked):
            return [ask(a(values, side), b(values, side)) for ask, a, b in asked]

        with Guards().recording() as recorded:
            given = answers(symbols := symbols_at(typical), 0)
        assert recorded.hold_at(typical) and given == answers(typical, 1)
        program = linked(symbols, [0], list(recorded.conditions))
        for values in (draw(rng, 3) for _ in range(30)):
            holds = recorded.hold_at(values)
            assert program.run(*arrays(values), np.empty(1, np.int64)) == holds
            assert not holds or answers(values, 1) == given, recorded.conditions
            held += holds and values != typical
    assert held > 500
