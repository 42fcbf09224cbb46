"""Softmax, the norms, `reduce` and `elementwise`: the primitives on arrays of any rank."""

import itertools
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from support import LAYOUTS, X86, check, integers, job_of, nans

import hlprims as hp
from hlprims.runtime import cpu

INF, NAN = np.inf, np.nan
every_isa = pytest.mark.parametrize("isa", cpu.usable_isas()[1:] or cpu.usable_isas())

CASES = [
    ("softmax", "3x5x197", {}),
    ("softmax", "300x2", {"logarithm": True}),
    ("softmax", "2x300001", {"dtype": "bfloat16"}),
    ("softmax", "2x21x9x11", {"axis": "1", "to": "channels_last"}),
    ("softmax", "2x21x9x11", {"axis": "1", "layout": "blocked8"}),
    ("softmax", "1x12x6x12", {"axis": "2", "layout": "blocked16"}),
    ("layer_norm", "1x8x6x12", {"axis": "2", "layout": "blocked16"}),
    ("reduce", "3x50x19x4", {"axis": "1,3", "kind": "min"}),
    ("reduce", "700x900", {"axis": "0,1", "kind": "mean"}),
    ("reduce", "7000x90", {"axis": "0"}),
    ("reduce", "2x20x7x7", {"axis": "2,3", "layout": "blocked16", "keepdims": True}),
    ("layer_norm", "1x9x768", {"affine": True, "post": ["add", "quantize(0.1,99)"]}),
    ("layer_norm", "4x9x70", {"rms": True, "axis": "1", "dtype": "bfloat16", "affine": True}),
    ("layer_norm", "2x96x5x7", {"layout": "acdb", "affine": True}),
    ("group_norm", "1x64x96x96", {"groups": "8", "layout": "channels_last"}),
    ("group_norm", "3x12", {"groups": "2"}),
    ("elementwise", "3x70x90", {"layout": "acb", "to": "plain", "post": ["add"]}),
    ("elementwise", "1x3x40x41:3x1x1", {"layout": "channels_last", "post": ["sub"]}),
    ("elementwise", "3x70x9", {"dtype": "uint8", "post": ["add", "quantize(2,3)"]}),
    *(("group_norm", "2x20x9x11", {"groups": "5", "affine": True, "layout": k}) for k in LAYOUTS),
    *(
        ("elementwise", "2x20x9x11:2x20x1x1", {"post": ["mul", "gelu"], "layout": k})
        for k in LAYOUTS
    ),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES)), ids=str)
def test_against_the_reference(index, case, dynamic):
    name, text, options = case
    check(name, text, X86[(index + dynamic) % 3], dynamic=dynamic, **options)


def test_rows_of_every_length_around_a_tile():
    plans = {
        kind: hp.plan(hp.reduce, integers(2, 100), kind, 1, dynamic=True) for kind in ("sum", "max")
    }
    for length, kind in itertools.product([*range(1, 140), 2047, 2048, 2049, 4200], plans):
        x = integers(3, length, seed=length) - 5
        assert_array_equal(plans[kind](x), getattr(x, kind)(1))


@every_isa
def test_softmax_at_the_extremes(isa):
    rows = [[1000, 1000], [0, -INF], [-INF, -INF], [0, NAN], [INF, 0], [-3.4e38, -3.4e38]]
    expected = np.array([[0.5, 0.5], [1, 0], *[[NAN, NAN]] * 3, [0.5, 0.5]])
    for copies in (1, 20):
        x = np.tile(np.float32(rows), copies)
        assert_allclose(hp.softmax(x, isa=isa), np.tile(expected, copies) / copies, 1e-6)
    with np.errstate(divide="ignore"):
        assert_allclose(hp.softmax(x, log=True, isa=isa), np.log(np.tile(expected, 20) / 20), 1e-6)


def test_the_logarithm_of_a_near_certainty_keeps_its_digits():
    x = np.full((40, 40), -30, np.float32) * (1 - np.eye(40, dtype=np.float32))
    for axis in (0, 1):
        assert_allclose(hp.softmax(x, axis, log=True).diagonal(), -39 * np.exp(-30), 1e-5)


def test_small_probabilities_keep_their_digits():
    x = np.linspace(-80, 0, 1001, dtype=np.float32)
    exact = np.exp(x.astype(float))
    assert_allclose(hp.softmax(x), exact / exact.sum(), 1e-6)


def test_known_norms():
    assert hp.layer_norm(np.float32([10001, 9999]), eps=0).tolist() == [1, -1]
    assert_allclose(hp.layer_norm(np.float32([3, 4]), eps=0, rms=True), [0.8485, 1.1314], 1e-4)


@pytest.mark.parametrize("layout", ["plain", "channels_last"])
def test_a_mean_far_from_zero_does_not_cancel_the_variance(layout):
    x = integers(1, 4, 300, 300)
    far, equal = (hp.reorder(a, layout) for a in (x + 2**20, np.full_like(x, 1000.1)))
    # The mean is rounded to an eighth here, but the spread must be right.
    assert hp.group_norm(far, 2).std() == pytest.approx(1, abs=1e-3)
    assert not hp.group_norm(equal, 2).any()


@pytest.mark.parametrize(
    ("shape", "axis"), [((5_000_003,), 0), ((300_000, 17), 0), ((900, 3, 1001), (0, 2))]
)
def test_a_long_mean_of_equal_values_is_that_value(shape, axis):
    assert_allclose(hp.reduce(np.full(shape, 0.1, np.float32), "mean", axis), np.float32(0.1), 1e-6)


@every_isa
@pytest.mark.parametrize("kind", ["max", "min", "sum"])
def test_nan_wins_in_every_place_and_infinities_are_kept(kind, isa):
    x = np.ones((43, 40), np.float32)
    x[range(40), range(40)], x[41], x[42] = np.tile([NAN, -NAN], 20), INF, -INF
    for given, axis in [(x, 1), (x.T.copy(), 0)]:
        assert_array_equal(hp.reduce(given, kind, axis, isa=isa), getattr(x, kind)(1))


def test_reduce_follows_numpy_in_its_shapes():
    x = integers(2, 1, 5, 3)
    for axis, keepdims in [(None, False), ((0, -1), True), (1, False), ((), False)]:
        y, expected = hp.reduce(x, "sum", axis, keepdims=keepdims), x.sum(axis, keepdims=keepdims)
        assert_array_equal(y, expected, strict=True)


def test_bfloat16_is_summed_in_float32():
    y = hp.reduce(np.ones((2, 259), bfloat16), "sum", 1)
    assert y.dtype == bfloat16 and y.tolist() == [260, 260]


@pytest.mark.parametrize(
    "shapes",
    [((5, 1), (1, 7), (7,)), ((), (), ()), ((4,), (2, 3, 1), (2, 1, 4)), ((0, 3), (1, 3), (3,))],
    ids=str,
)
def test_x_and_the_operands_broadcast_against_each_other(shapes):
    x, a, b = (np.asarray(integers(*shape, seed=seed)) for seed, shape in enumerate(shapes))
    y = hp.elementwise(x, [hp.post.mul(a), hp.post.sub(b)])
    assert_array_equal(y, x * a - b, strict=True)


def test_a_plan_made_for_one_image_takes_a_gate_for_each_or_for_all():
    x, gate = integers(1, 6, 4, 5), integers(1, 6, 1, 1)
    plan = pickle.loads(pickle.dumps(hp.plan(hp.elementwise, x, [hp.post.mul(gate)])))
    x = integers(3, 6, 4, 5)
    for gate in (integers(3, 6, 1, 1, seed=1), integers(1, 6, 1, 1, seed=2)):
        assert_array_equal(plan(x, gate), x * gate)
    with pytest.raises(ValueError, match="does not broadcast"):
        plan(x, integers(2, 6, 1, 1))


def test_slopes_and_an_operand_in_place():
    x, slopes, out = integers(2, 6, 21), integers(6, seed=1), integers(2, 6, 21, seed=2)
    expected = np.where(x > 0, x, x * slopes[:, None]) + out
    hp.elementwise(x, [hp.post.prelu(slopes), hp.post.add(out)], out=out)
    assert_array_equal(out, expected)


@every_isa
@pytest.mark.parametrize("layer", [hp.elementwise, hp.layer_norm])
def test_an_operand_in_place_is_read_once_at_batch_1(layer, isa):
    """The same kernel would broadcast it over a larger batch. The rows end in part of a vector."""
    x, out = integers(1, 42), integers(1, 42, seed=1)
    expected = layer(x, post=[], isa=isa) + out
    layer(x, post=[hp.post.add(out)], out=out, isa=isa)
    assert_allclose(out, expected, 0, 1e-5)


def test_quantised_data_gives_float32_unless_the_chain_quantises():
    x = hp.Quantized(np.uint8([0, 10, 255]), 0.5, 10)
    assert hp.elementwise(x, []).tolist() == [-5, 0, 122.5]
    assert hp.elementwise(x, [hp.post.add(x), hp.post.quantize(2, 1)]).data.tolist() == [0, 1, 123]


def test_views_are_read_and_written_where_they_lie():
    whole, out = integers(3, 20, 50), nans(3, 30, 21)
    x, part = whole[:, 2:9, 5:25], out[:, 10:17, :20]
    plan = hp.plan(hp.softmax, x, out=part)
    assert plan._program.run(x, part)
    assert_array_equal(part, hp.softmax(x.copy()))
    assert np.isnan(out).sum() == out.size - part.size
    for odd in (whole[::-1, :, ::2], np.broadcast_to(whole[0], (2, 20, 50)), whole.astype(">f4")):
        assert_allclose(hp.softmax(odd), hp.softmax(np.array(odd, np.float32, order="C")), 1e-6)


def test_a_slice_that_outgrows_the_example_is_still_right():
    plan = hp.plan(hp.reduce, integers(3, 10)[:, :6], "sum", 1, dynamic=True)
    for x in (integers(3, 10)[:, :9], integers(4, 25)):
        assert_array_equal(plan(x), x.sum(1))


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [
        ((37, 45), (1, 0), np.float32),
        ((2, 9, 3, 33), (2, 0, 3, 1), bfloat16),
        ((2, 3, 2, 17, 2, 19), (0, 3, 1, 5, 2, 4), np.int64),
        ((3, 40, 50), (2, 1, 0), np.uint8),
    ],
)
def test_a_transposing_copy(shape, axes, dtype):
    x = integers(*shape).astype(dtype).transpose(axes)
    y = hp.reorder(x, "plain")
    assert y.flags.c_contiguous
    assert_array_equal(y, x, strict=True)


def test_neighbours_that_lie_alike_are_one_axis():
    job = job_of("layer_norm", "2x3x4x5x6", axis="3", affine=True)[1]
    assert job.problem.x.shape == (24, 30) and job.problem.weight.shape == (1, 30)


X = np.ones((2, 6, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hp.softmax(X, 3), ValueError, "axis 3 is out of range for an array with 3 axes"),
        (lambda: hp.layer_norm(X, axis=-4), ValueError, "axis -4 is out of range"),
        (lambda: hp.softmax(X[..., :0]), ValueError, "axis 2 has size 0"),
        (lambda: hp.reduce(X[:0], "max", 0), ValueError, "axis 0 has size 0"),
        (lambda: hp.reduce(X, "sum", (1, -2)), ValueError, "names an axis twice"),
        (lambda: hp.reduce(X, "maximum", 0), ValueError, "kind must be one of 'sum'"),
        (lambda: hp.softmax(X.astype(float)), TypeError, r"x is float64.*astype"),
        (lambda: hp.softmax(X.reshape(*[1] * 6, 2, 6, 4)), ValueError, "9 axes; the limit is 8"),
        (lambda: hp.softmax(X, out=X), ValueError, "out overlaps x"),
        (lambda: hp.softmax(X, out=X[0].copy()), ValueError, "out has shape"),
        (lambda: hp.group_norm(X, 4), ValueError, "groups=4 must divide the 6 channels"),
        (lambda: hp.group_norm(X, 0), ValueError, "groups must be at least 1"),
        (lambda: hp.group_norm(X, 2, X[0, 0]), ValueError, r"weight must have shape \(6,\)"),
        (lambda: hp.layer_norm(X, None, np.ones(4)), TypeError, "bias is float64"),
        (lambda: hp.layer_norm(X, eps=-1), ValueError, "eps must be finite"),
        (
            lambda: hp.layer_norm(X, post=[hp.post.add(X[0, :, 0])]),
            ValueError,
            "does not broadcast",
        ),
        (lambda: hp.elementwise(X, [hp.post.add(X[0, :, 0])]), ValueError, "do not broadcast"),
        (lambda: hp.elementwise(X, hp.post.relu()), TypeError, "post must be a list"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_empty_batch():
    assert hp.softmax(X[:0]).shape == hp.group_norm(X[:0], 2).shape == (0, 6, 4)
    assert hp.reduce(X[:0], "max", 2).shape == (0, 6)
