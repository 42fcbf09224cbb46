"""Operations on each element: numbers as operands, type promotion, and the edges of each domain."""

import math

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed; see `make test-torch`")

import torch.nn.functional as F  # noqa: E402
from torch_models import Net, places  # noqa: E402

from hlprims.torch import optimize, partition  # noqa: E402
from hlprims.torch.aten import OPERATORS  # noqa: E402

pytestmark = pytest.mark.torch

SIZES = [0.0, 1e-30, 0.1, 0.5, 1, 2, 3, 100.5, 2049, 1e5, 2**24, 1e30, math.inf]
FLOATS = torch.tensor([*SIZES, *(-float(size) for size in SIZES), math.nan])
NARROW = FLOATS.bfloat16()
INTEGERS = torch.tensor([0, 1, -1, 3, 4, 257, 2**24, 2**24 + 1, -(2**24) - 1, 2**40 + 1])
BYTES = torch.tensor([0, 1, 2, 44, 128, 255], dtype=torch.uint8)
TRUTHS = torch.tensor([False, True])

MAPPED = {
    "a number and": (lambda x: torch.bitwise_and(5, x), INTEGERS),
    "a number or": (lambda x: torch.bitwise_or(6, x), TRUTHS),
    "a truth and": (lambda x: torch.bitwise_and(True, x), TRUTHS),
    "a number less": (lambda x: torch.sub(2.5, x), INTEGERS),
    "a number less bytes": (lambda x: 3 - x, BYTES),
    "a number times": (lambda x: torch.mul(3, x), TRUTHS),
    "a number over": (lambda x: torch.div(2, x), FLOATS),
    "a number over integers": (lambda x: torch.div(7, x), INTEGERS),
    "a number over bfloat16": (lambda x: torch.div(7, x), NARROW),
    "a number to a power": (lambda x: 2**x, FLOATS),
    "one to a power": (lambda x: 1**x, FLOATS),
    "a negative number to a power": (lambda x: (-2.0) ** x, FLOATS),
    "numbers to choose from": (lambda x: torch.where(x, 1, 2.5), TRUTHS),
    "integers above a float": (lambda x: x > 16777216.0, INTEGERS),
    "integers equal to a float": (lambda x: x == 16777216.0, INTEGERS),
    "integers above an integer": (lambda x: x > 16777216, INTEGERS),
    "integers below a fraction": (lambda x: x < 3.5, INTEGERS),
    "integers and floats": (lambda x: x == x.float(), INTEGERS),
    "integers and bfloat16": (lambda x: x <= x.bfloat16(), INTEGERS),
    "floats and an integer": (lambda x: x >= 16777217, FLOATS),
    "floats and a double": (lambda x: x == torch.tensor(0.1, dtype=torch.float64), FLOATS),
    "bfloat16 and a number": (lambda x: x == 0.1, NARROW),
    "bytes and a wider scalar": (lambda x: x == torch.tensor(300), BYTES),
    "bytes and signed bytes": (lambda x: x > x.to(torch.int8), BYTES),
    "truths and a number": (lambda x: x != 2, TRUTHS),
    "truths in order": (lambda x: x < ~x, TRUTHS),
    "floats as truths": (lambda x: torch.logical_and(x, x - 1), FLOATS),
    "integers as truths": (lambda x: torch.logical_not(x - 1), INTEGERS),
    "integers between fractions": (lambda x: x.clamp(0.5, 3.5), INTEGERS),
    "integers filled with a fraction": (lambda x: x.masked_fill(x > 3, -2.5), INTEGERS),
    "a sum of bytes": (lambda x: x.sum(), BYTES),
    "rsqrt": (torch.rsqrt, FLOATS),
    "rsqrt of bfloat16": (torch.rsqrt, NARROW),
    "rsqrt of integers": (torch.rsqrt, INTEGERS),
    **{f"power {n}": (lambda x, n=n: x**n, FLOATS) for n in (-0.5, 0.5, 0, -1, -2, 3, 1.5, -1.5)},
    **{
        name: (getattr(torch, name), FLOATS)
        for name in ("reciprocal", "sqrt", "log", "exp", "tanh", "sigmoid", "sin", "cos")
    },
    **{
        f"the sign of 0 after {name}": (lambda x, name=name: 1 / getattr(torch, name)(x), FLOATS)
        for name in ("neg", "ceil", "abs")
    },
    "times zero": (lambda x: x * 0, FLOATS),
    "over zero": (lambda x: x / 0, FLOATS),
    "less itself": (lambda x: x - x, FLOATS),
    "unequal to itself": (lambda x: x != x, FLOATS),
    "softplus": (F.softplus, FLOATS),
    "through bfloat16": (lambda x: (x + 1).bfloat16().float() - 1, FLOATS),
}
OTHERS = {
    "arithmetic on truths": (lambda x: (x + x, x + True, x + 1, x * 2.5, x.sum()), TRUTHS),
    "integers to powers": (lambda x: (x**2, 2 ** x.clamp(0, 40), x**-0.5, 2.0**x), INTEGERS),
    "functions of integers": (lambda x: (-x, x.abs(), x.floor(), x.relu(), x.sqrt()), INTEGERS),
    "integers stay exact": (lambda x: (x + 1 - x, x.amax() - x, x.sum() - 2**40), INTEGERS),
    "a number beyond int32": (lambda x: (x.int() < 2**40, x.int() == 2**32 + 1), INTEGERS),
    "a number too small for float32": (lambda x: (x / 1e-50, x * 1e-50, x > 1e-50), FLOATS),
    "bytes negated": (lambda x: (-x, ~x, x.square(), x.to(torch.int8).abs()), BYTES),
    "slopes at the edges": (lambda x: (F.leaky_relu(x), F.elu(x), F.relu6(x), x.relu()), FLOATS),
    "bytes and a number out of range": (lambda x: (x == 300, x > -1, x + 300), BYTES),
    "a comparison in place": (lambda x: ((x + 1).gt_(2), (x + 1).logical_not_()), FLOATS),
    "through float16": (lambda x: (x * 1).half().float() * 1, FLOATS),
    "sums in float16": (lambda x: (x.half() + 1 + 1).float(), FLOATS),
    "bounds that cross": (lambda x: (x.clamp(2, 1), x.clamp(min=math.nan)), FLOATS),
    "bytes resized": (
        lambda x: F.interpolate(x[None, None, None], (1, 17), mode="bilinear"),
        BYTES,
    ),
}


@pytest.mark.parametrize("name", MAPPED | OTHERS)
def test_pytorchs_answer(name, monkeypatch):
    monkeypatch.setattr(partition, "LAYERS", set(OPERATORS))  # Map even an operation on its own.
    function, x = (MAPPED | OTHERS)[name]
    fast = optimize(Net(lambda _, x: function(x)), (x,))
    rtol = 2**-7 if name == "rsqrt of bfloat16" else 1e-5  # PyTorch may round the root first.
    torch.testing.assert_close(fast(x), function(x), rtol=rtol, atol=1e-37, equal_nan=True)
    if name in MAPPED:
        assert {place for _, place in places(fast)} == {"hlprims"}
