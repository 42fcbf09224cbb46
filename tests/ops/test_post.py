"""Post-ops, each through a convolution that changes nothing."""

import pickle

import halide as hl
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, X86, check, integers, job_of, row, trial_of

import hlprims as hp
from hlprims.generators import pipeline
from hlprims.ops import scalar_reference as reference

INF, NAN = np.inf, np.nan
ONE = row(1)

# Each with its limits at minus and plus infinity.
LIMITS = {
    "relu": (0, INF),
    "relu(0.1)": (-INF, INF),
    "elu(2)": (-2, INF),
    "clip(-1,6)": (-1, 6),
    "linear(-2,3)": (INF, -INF),
    "abs": (INF, INF),
    "square": (INF, INF),
    "sqrt": (NAN, INF),
    "exp": (0, INF),
    "log": (NAN, INF),
    "tanh": (-1, 1),
    "pow(3)": (-INF, INF),
    "pow(-2)": (0, 0),
    "pow(1.5)": (INF, INF),
    "sigmoid": (0, 1),
    "swish(2)": (0, INF),
    "softplus": (0, INF),
    "mish": (0, INF),
    "hardsigmoid": (0, 1),
    "hardswish": (0, INF),
    "gelu": (0, INF),
    "gelu(1)": (0, INF),
    "round": (-INF, INF),
    "div(7)": (-INF, INF),
    "maximum(1)": (1, INF),
    "minimum(1)": (-INF, 1),
    "swish": (0, INF),
    "div(0)": (-INF, INF),
}
SIZES = np.float32([0, 1e-42, 1e-20, 1e-4, 0.5, 1.5, 2.5, 30, 87, 100, 1e10])
FINITE = np.concatenate([SIZES, -SIZES, np.linspace(-12, 12, 999, dtype=np.float32)])


@pytest.mark.parametrize(("index", "text"), list(enumerate(LIMITS)))
def test_values_and_limits(index, text):
    values = np.concatenate([np.float32([-INF, INF, NAN]), FINITE])
    trial = trial_of("conv", f"mb1ic1oc1iw{len(values)}kw1", X86[index % 3], post=[text], bias=True)
    plan = hp.Plan(trial.plan._recipe, {"w": ONE, "bias": np.float32([-0.0])}, trial.job)
    y = plan(row(*values)).ravel()
    assert_array_equal(y[:3], [*LIMITS[text], NAN])
    with np.errstate(all="ignore"):
        expected = reference.apply(
            trial.problem.post, FINITE.astype(float), {}, trial.problem.outputs[0]
        ).astype(np.float32)
    small = 1e-6 if text.startswith(("gelu", "hard")) else 1e-37
    assert_allclose(y[3:], expected, rtol=1e-5, atol=small)


@pytest.mark.parametrize("isa", X86)
def test_transcendentals_are_vectorised(isa):
    _, job = job_of("conv", "ic1oc16iw8kw1", isa, post=["tanh", "log", "gelu", "round"])
    code = pipeline.emit(job.nominal(), "kernel", "assembly").decode()
    assert "divps" in code
    assert not [word for word in ("tanhf", "logf", "expf", "erff", "divss") if word in code]


def test_every_public_function_names_its_post_op():
    numbers = {
        "clip": (0, 1),
        "linear": (2, 1),
        "pow": (2,),
        "quantize": (2,),
        "prelu": (np.ones(1, "f"),),
    }
    numbers |= dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum"), (2,))
    for name in set(hp.post.__all__) - {"custom"}:
        assert getattr(hp.post, name)(*numbers.get(name, ())).op.name == name


def test_order_matters():
    for post, expected in [("sum relu", (0, 3)), ("relu sum", (2, 3))]:
        steps = {"sum": hp.post.sum(2), "relu": hp.post.relu()}
        out = row(1, 1)
        hp.conv(row(-3, 1), ONE, post=[steps[name] for name in post.split()], out=out)
        assert_array_equal(out, row(*expected))


def test_sum_needs_out():
    with pytest.raises(ValueError, match="needs out="):
        hp.conv(row(-3, 1), ONE, post=[hp.post.sum(2), hp.post.relu()])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_of_every_broadcast_shape(layout):
    x, w = integers(2, 5, 3, 4), np.eye(5, dtype=np.float32)[..., None, None]
    shapes = [(), (4,), (3, 1), (5, 1, 1), (2, 1, 3, 4), (1, 5, 3, 4)]
    a, b, c, d, e, f = (integers(*shape, seed=i) for i, shape in enumerate(shapes))
    slopes, p = integers(5, seed=9), hp.post
    post = [p.add(np.asarray(a)), p.mul(b), p.sub(c), p.prelu(slopes), p.maximum(d), p.minimum(e)]
    y = hp.conv(hp.reorder(x, layout), w, post=[*post, p.add(f)])
    v = (x + a) * b - c
    v = np.where(v > 0, v, v * slopes[:, None, None])
    assert_array_equal(np.asarray(y), np.minimum(np.maximum(v, d), e) + f)


def test_nan_in_an_operand_wins():
    post = [hp.post.maximum(row(NAN, 0, 0)), hp.post.minimum(row(9, NAN, 9))]
    assert_array_equal(hp.conv(row(1, 2, 3), ONE, post=post), row(NAN, NAN, 3))


@pytest.mark.parametrize("layout", ["channels_last", "plain"])
def test_an_operand_may_be_out(layout):
    x, w = hp.reorder(integers(1, 16, 13), layout), integers(16, 16, 1)
    expected = np.einsum("oi,niw->now", w[..., 0], x) + 1
    out = np.ones_like(x)
    assert_array_equal(hp.conv(x, w, post=[hp.post.add(out)], out=out), expected)


def test_spare_lanes_stay_zero():
    assert check("conv", "ic3oc20ih4kh1", layout="blocked16", bias=True, post=["sigmoid"]) < 1e-6


def test_custom_functions_differ_by_their_last_bit():
    def scale(factor):
        return hp.post.custom(lambda v: hl.select(v > 0, v * hl.f32(factor), hl.f32(7)))

    near = float(np.nextafter(np.float32(1), np.float32(2)))
    assert repr(scale(1.5)) == repr(scale(1.5)) != repr(scale(near)) != repr(scale(1.0))
    plan = hp.plan(hp.conv, row(1, -1), hp.constant(ONE), post=[scale(near)])
    assert_array_equal(pickle.loads(pickle.dumps(plan))(row(1, -1)), row(near, 7))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: hp.post.clip(2, 1), ValueError, "lo must not exceed"),
        (lambda: hp.post.relu("a"), TypeError, "relu's slope must be a number"),
        (lambda: hp.post.elu(NAN), ValueError, "must be finite"),
        (lambda: hp.post.add(None), TypeError, "a number or an array"),
        (lambda: hp.post.custom(lambda v: v > 0), TypeError, "one float32 Halide expression"),
        (lambda: hp.conv(ONE, ONE, post=[hp.post.abs()] * 33), ValueError, "the limit is 32"),
        (lambda: hp.conv(ONE, ONE, post=[hp.post.prelu(row(1, 2))]), ValueError, "one slope"),
    ],
)
def test_bad_post_ops(make, error, message):
    with pytest.raises(error, match=message):
        make()
