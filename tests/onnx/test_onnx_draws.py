"""The random operators: their distributions, and when they repeat."""

import math

import numpy as np
import pytest
from onnx_models import parsed
from support import BEST

import hlprims as hp
import hlprims.onnx

COUNT = 200_000
NOISE = "(float[N] x) => (float[] seeded, float[] a, float[] b)"
DRAWS = """seeded = RandomUniformLike<seed = 3.0, low = -1.0, high = 3.0>(x)
    a = RandomNormalLike<mean = 2.0, scale = 0.5>(x)  b = RandomNormalLike(x)"""


def zeros(count):
    return {"x": np.zeros(count, np.float32)}


def assert_follows(sample, distribution):
    """Kolmogorov and Smirnov's test, which a true sample fails once in 1e10."""
    shares = np.vectorize(distribution)(np.sort(sample.ravel()).astype(float))
    assert abs(shares - np.linspace(0, 1, sample.size)).max() < 3.5 / math.sqrt(sample.size)


def assert_unrelated(*samples):
    assert abs(np.corrcoef(samples) - np.eye(len(samples))).max() < 7 / math.sqrt(len(samples[0]))


def gauss(z):
    return math.erfc(-z / math.sqrt(2)) / 2


@pytest.mark.slow
def test_only_a_seed_repeats_them(threads, tmp_path):
    shapes = {"x": (range(COUNT + 1),)}
    model = hlprims.onnx.compile(parsed(NOISE, DRAWS), shapes)
    bundle = hp.load(hp.build(model, tmp_path / "net", targets=[BEST]))
    runs = []
    for count, engine in [(1, model), (3, model), (1, bundle), (2, bundle)]:
        threads(count)
        runs.append(engine.run(zeros(COUNT)))
        np.testing.assert_array_equal(runs[-1][0], runs[0][0])
    seeded, a, b = runs[-1]
    assert_follows(seeded, lambda v: (v + 1) / 4)
    assert_follows(a, lambda v: gauss((v - 2) / 0.5))
    assert_unrelated(seeded, np.roll(seeded, 1), np.roll(b, 1), *(y for r in runs for y in r[1:]))
    np.testing.assert_array_equal(model.run(zeros(5))[0], seeded[:5])


def test_a_model_may_have_no_input():
    body = """y = RandomNormal<shape = [200, 300], dtype = 11>()
        half = RandomUniform<shape = [2], dtype = 10, seed = 1.0>()"""
    y, half = hlprims.onnx.compile(parsed("() => (double[] y, float16[] half)", body)).run({})
    assert (y.shape, y.dtype, half.dtype) == ((200, 300), np.float64, np.float16)
    assert_follows(y, gauss)


def test_each_iteration_draws_anew():
    body = """y = Loop(three, "") <body = draw (int64 i, bool go) => (bool on, float[] each) {
        on = Identity(go)  each = RandomUniformLike<seed = 3.0, low = -1.0, high = 3.0>(x) }>"""
    model = hlprims.onnx.compile(parsed("(float[N] x) => (float[] y)", body, three=np.int64(3)))
    assert_unrelated(*model.run(zeros(COUNT))[0])


def test_a_run_that_starts_again_keeps_its_draw():
    """Otherwise it would favour the draws that suit the plan which is tried first."""
    model = hlprims.onnx.compile(parsed(NOISE, DRAWS))
    first, again = model.run(zeros(9))[1], model._run(*model._call(zeros(9)))[1][1]
    np.testing.assert_array_equal(first, again)


def test_a_model_with_sequences_draws_anew():
    body = "a = RandomNormalLike(x)  y = SequenceConstruct(a)"
    model = hlprims.onnx.compile(parsed("(float[N] x) => (seq(float[N]) y)", body))
    assert_unrelated(*(model.run(zeros(COUNT))[0][0] for _ in range(2)))


def test_coins_and_dropout():
    body = "coins = Bernoulli<dtype = 9>(x)  y, kept = Dropout(x, ratio, on)"
    signature = "(float[N] x) => (bool[] coins, float[] y, bool[] kept)"
    x = np.float32([0, 0.3, 1]).repeat(COUNT)
    model = hlprims.onnx.compile(parsed(signature, body, ratio=0.75, on=True))
    coins, y, kept = model.run({"x": x})
    assert coins.reshape(3, -1).mean(1).tolist() == [0, pytest.approx(0.3, abs=0.01), 1]
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(y, 4 * x * kept)


def test_classes_by_their_logarithms():
    body = f"y = Multinomial<sample_size = {COUNT}>(x)"
    model = hlprims.onnx.compile(parsed("(float[B, C] x) => (int32[] y)", body))
    for chances in ([[0, 0.2, 0, 0.8, 0], [0.1, 0.2, 0.3, 0.2, 0.2]], [[1], [1]]):
        with np.errstate(divide="ignore"):
            (y,) = model.run({"x": np.log(np.float32(chances)) + 900})
        shares = np.array([np.bincount(row, minlength=len(chances[0])) for row in y]) / COUNT
        np.testing.assert_allclose(shares, chances, 0.05)
