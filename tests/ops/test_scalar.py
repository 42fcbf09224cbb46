"""Scalar expressions that are more than a list of post-ops: typed, and with values used twice."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import X86, check, integers

import hlprims as hp
from hlprims.algorithms import scalar as in_halide
from hlprims.engine.chains import Step
from hlprims.ops import scalar_reference
from hlprims.problems import scalar
from hlprims.problems.scalar import FUNCTIONS, Op
from hlprims.runtime import cpu

ISAS = [isa for isa in X86 if isa in cpu.usable_isas()]
SPECIAL = [np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, -2.5, 7, 3e38, -100.25, 1 + 2**-9, 65520]
EXACT = ("add", "sub", "mul", "div", "maximum", "minimum", "mod", "fmod", "and", "or", "xor")
EXACT += ("abs", "sqrt", "floor", "round", "round_to_half", "where", *scalar.COMPARISONS)
EXACT += ("shift_left", "shift_right")


def step(name, *reads, of=None, numbers=(), dtype="float32"):
    return Step(Op(name, numbers, reads=reads, dtype=dtype), of)


def expected(steps, v):
    values = [v]
    for each in steps:
        operand = [] if each.operand is None else [each.operand]
        values.append(
            scalar_reference.evaluate(each.op, *(values[i] for i in each.op.reads), *operand)
        )
    return values[-1]


def sample(rng, dtype, size):
    if "float" in dtype:
        return rng.choice(SPECIAL, size).astype(dtype)
    if dtype == "bool":
        return rng.random(size) < 0.5
    ends = np.iinfo(dtype)
    return rng.choice(
        np.array([ends.min, ends.max, 0, 1, 2, 7, ends.max // 3, -1 * bool(ends.min)], dtype), size
    )


def test_every_function_is_in_both_tables():
    assert {*in_halide.FUNCTIONS, "custom", "quantize", "reinterpret"} == {*FUNCTIONS}
    assert {*scalar_reference.FUNCTIONS, "custom", "quantize", *scalar.CONVERSIONS} == {*FUNCTIONS}


@pytest.mark.parametrize("name", ["sin", "cos", "erf", "floor", "ceil", "round_to_half"])
def test_text_names_any_function_of_floats(name):
    check("conv", "ic3oc5ih4kh1", post=["mul(0.125)", name])


@pytest.mark.parametrize("seed", range(2 * len(scalar.INNER_DTYPES)))
def test_random_expressions_are_exact(seed):
    rng, dtype = np.random.default_rng(seed), scalar.INNER_DTYPES[seed // 2]
    x, steps, dtypes = sample(rng, dtype, 500), [], [scalar.computed_type(dtype)]

    def add(made):
        steps.append(made)
        dtypes.append(scalar.computed_type(made.op.result_type))

    def earlier(dtype):
        return int(rng.choice([i for i, each in enumerate(dtypes) if each == dtype]))

    while len(steps) < 12:
        dtype = dtypes[-1]
        name = rng.choice([name for name in EXACT if dtype in FUNCTIONS[name].dtypes]).item()
        if dtype == "bool" or rng.random() < 0.25:
            to = rng.choice(scalar.INNER_DTYPES).item()
            if "float" in dtype and "int" in to:  # Out of range, a cast is unspecified.
                add(step("less", -1, of=np.array(100, dtype), dtype=dtype))
                add(step("load", of=np.array(5, dtype), dtype=dtype))
                add(step("abs", len(dtypes) - 3, dtype=dtype))
                add(step("minimum", -1, of=np.array(99, dtype), dtype=dtype))
                add(step("where", len(dtypes) - 4, -1, len(dtypes) - 3, dtype=dtype))
            add(step("cast", -1, dtype=to))
        elif name == "where":
            add(step("less", -1, of=sample(rng, dtype, 500), dtype=dtype))
            add(step("where", -1, earlier(dtype), of=sample(rng, dtype, 500), dtype=dtype))
        elif FUNCTIONS[name].arity == 1:
            add(step(name, -1, dtype=dtype))
        elif rng.random() < 0.3:
            add(step(name, earlier(dtype), -1, dtype=dtype))
        else:
            add(step(name, -1, of=sample(rng, dtype, 500), dtype=dtype))
    add(step("cast", -1, dtype=dtypes[-1]))
    y = hp.elementwise(x, steps, isa=ISAS[seed % len(ISAS)])
    assert_array_equal(y, expected(steps, x), err_msg=str(steps), strict=True)


def floats():
    """Return some of every magnitude, and those at which a formula changes or loses digits."""
    every = np.arange(0, 2**31, 40009, dtype=np.uint32).view(np.float32)
    marks = np.float32([1, 2**0.5 - 1, 2**0.5 + 1, 20, 89.41, 2**24, *np.arange(1, 99) * np.pi / 2])
    near = (marks.view(np.int32)[:, None] + np.arange(-9, 9, dtype=np.int32)).view(np.float32)
    x = np.concatenate([every, near.ravel(), np.float32([np.inf, *np.linspace(0, 4, 9999)])])
    return np.concatenate([x, -x])


@pytest.mark.parametrize("isa", [ISAS[0], ISAS[-1]])
@pytest.mark.parametrize("name", sorted({*scalar.TRIGONOMETRY, "log1p"} - {"tanh"}))
@np.errstate(all="ignore")
def test_functions_are_right_to_a_few_ulp(name, isa):
    x = floats()
    exact = scalar_reference.evaluate(Op(name), x.astype(float))
    y = hp.elementwise(x, [step(name, -1)], isa=isa)
    assert_allclose(y, exact.astype(np.float32), 4 * 2.0**-23, 2.0**-149)
    assert_array_equal(np.signbit(y[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("isa", ISAS)
@np.errstate(all="ignore")
def test_float16_converts_exactly(isa):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = halves.astype(np.float32)
    assert_array_equal(hp.elementwise(halves, [step("cast", -1)], isa=isa), wide, strict=True)
    ties = (wide[1:] + wide[:-1]) / 2
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), floats()])
    x = np.append(x, np.float32([65519.996, 65520]))
    narrow = hp.elementwise(x, [step("cast", -1, dtype="float16")], isa=isa)
    assert_array_equal(narrow, x.astype(np.float16), strict=True)


def layers(x):
    """Return functions of post-ops, on channels-last maps, with each kind of fast math."""
    x, ones = hp.reorder(x, "channels_last"), np.ones(16, np.float32)
    w = np.ones((16, 16, 1), np.float32)
    return {
        "conv": lambda post: hp.conv(x, w, ones, post=post),
        "conv_transpose": lambda post: hp.conv_transpose(x, w, ones, stride=2, post=post),
        "gemm": lambda post: hp.gemm(x[0].T, w[..., 0], ones, beta=1, post=post),
        "layer_norm": lambda post: hp.layer_norm(x[0].T, ones, ones, post=post),
        "group_norm": lambda post: hp.group_norm(x[0].T, 2, ones, ones, post=post),
        "float64": lambda post: hp.elementwise(x, [hp.post.abs(), step("pow", -1, of=x), *post]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", layers(integers(1, 16, 2)))
def test_an_epilogue_sees_nan_and_infinities(name):
    x = integers(1, 16, len(SPECIAL))
    x[0, 0] = SPECIAL
    layer = layers(x)[name]
    y = layer([])
    assert np.isnan(y).any()
    is_finite = [step("sub", -1, -1), step("equal", -1, -1)]
    assert_array_equal(layer(is_finite), np.isfinite(y), strict=True)
    assert_array_equal(layer([hp.post.maximum(1)]), np.maximum(y, 1))
    assert (layer([hp.post.quantize(2, 7)]).data[np.isnan(y)] == 7).all()


@pytest.mark.parametrize(
    ("layer", "weights"),
    [
        (lambda x, w, **k: hp.conv(x, w, padding=1, algorithm="direct", **k), (16, 16, 3, 3)),
        (lambda x, w, **k: hp.conv(x, w, padding=1, algorithm="winograd", **k), (16, 16, 3, 3)),
        (lambda x, w, **k: hp.conv(x, w, padding=1, groups=16, **k), (16, 1, 3, 3)),
        (hp.conv_transpose, (16, 16, 1, 1)),
        (hp.gemm, (6, 6)),
    ],
)
def test_sums_of_bytes_become_floats(layer, weights):
    rng = np.random.default_rng(0)
    x = hp.reorder(rng.integers(0, 256, (2, 16, 6, 6), np.uint8), "channels_last")
    w = rng.integers(-128, 128, weights, np.int8)
    steps = [
        step("load", of=np.array(3, np.uint8), dtype="uint8"),
        step("cast", -1, dtype="int32"),
        step("mul", -1, of=rng.integers(-999, 999, (16, 1, 1), np.int32), dtype="int32"),
        step("sub", 0, -1, dtype="int32"),
        step("cast", -1),
        step("mul", -1, of=np.array(0.01, np.float32)),
        step("add", -1, of=integers(2, 16, 6, 6)),
    ]
    assert_array_equal(layer(x, w, post=steps), expected(steps, layer(x, w)), strict=True)


def test_a_cast_to_bfloat16_rounds_within_an_expression():
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8])
    y = hp.elementwise(x, [step("cast", -1, dtype="bfloat16"), step("sub", 0, -1)])
    assert_array_equal(y, np.float32([2**-8, -(2**-8)]), strict=True)
    narrow = hp.elementwise(x, [step("cast", -1, dtype="bfloat16")])
    assert_array_equal(narrow, x.astype(ml_dtypes.bfloat16), strict=True)


def test_a_value_is_computed_once_however_often_it_is_used():
    """Spelled out as a tree, this would have millions of exponentials."""
    steps = [step("tanh", 0)]
    for i in range(1, 31):
        steps.append(step("sub", i, i - 1) if i % 4 else step("tanh", i))
    x = np.linspace(-2, 2, 64, dtype=np.float32)
    assert_allclose(hp.elementwise(x, steps), expected(steps, x.astype(float)), atol=1e-3)


def test_types_that_do_not_fit():
    x = np.ones(3, np.float32)
    with pytest.raises(TypeError, match="work in float32, but the result is bool"):
        hp.elementwise(x, [step("less", -1, of=x), hp.post.relu()])
    with pytest.raises(TypeError, match="post0 is int32, but must be float32"):
        hp.elementwise(x, [hp.post.add(x.astype(np.int32))])
    with pytest.raises(TypeError, match=r"is float64.*astype\(np.float32\)"):
        hp.elementwise(x.astype(float), [hp.post.relu()])


@pytest.mark.parametrize(
    ("name", "dtype"), [("pow", "int64"), ("add", "bool"), ("xor", "float32"), ("mish", "float64")]
)
def test_a_function_refuses_a_type_that_it_lacks(name, dtype):
    with pytest.raises(TypeError, match=f"{name} takes .*, not {dtype}"):
        step(name, -1, dtype=dtype)


def test_an_operand_does_not_take_the_gaps_of_out():
    a, residual, wide = integers(4, 6), integers(4, 6, seed=1), np.ones((4, 9), np.float32)
    b, out = np.eye(6, dtype=np.float32), wide[:, :6]
    plan = hp.plan(hp.gemm, a, b, post=[hp.post.add(residual)], out=out)
    assert [t.has_gaps for t in plan._recipe.problem.inputs] == [False] * 3
    assert_array_equal(hp.gemm(a, b, post=[hp.post.add(out)], out=out), a + 1)
    assert_array_equal(wide[:, 6:], 1)
