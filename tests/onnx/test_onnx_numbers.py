"""What ONNX's node tests leave out: changing and empty sizes, far ends of ranges, and errors."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import agree, checked, checked_in_one_plan, normal, parsed, reference
from support import BEST

import hlprims as hp
from hlprims.onnx import UnsupportedError, compile

INF, NAN = math.inf, math.nan
CONSTANTS = {"one": 1, "last": -1, "pair": [2, 2], "four": [4], "ends": np.float32([-1, 3])}


def integers(low, high, *shape, dtype="int64"):
    return np.random.default_rng(shape).integers(low, high, shape, dtype)


def rows(a, b):
    return {"x": normal(a, b), "n": integers(0, b, a)}


ROWS = {
    "a product and a count": """p = ReduceProd<axes = [-1]>(x)  c = ReduceSum(n)
        f = Cast<to = 1>(c)  y = Add(p, f)""",
    "the first of the best": "r = Round(x)  y = Hardmax(r)",
    "one hot": """s = Shape<start = 1>(x)  m = Sub(one, n)  y = OneHot<axis = -2>(m, s, ends)""",
    "a diagonal": 'e = EyeLike<k = -1>(x)  y = Einsum<equation = "ij,ij->i">(e, x)',
    "reversed": "y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, n)",
    "a loss": "y = SoftmaxCrossEntropyLoss<ignore_index = 1>(x, n)",
}


@pytest.mark.parametrize("name", ROWS)
def test_one_plan_serves_every_size(name):
    samples = [rows(*shape) for shape in [(3, 5), (1, 1), (2, 700), (9, 2)]]
    signature = "(float[A, B] x, int64[A] n) => (float[] y)"
    compiled = checked_in_one_plan(signature, ROWS[name], samples, **CONSTANTS)
    if name not in ("a loss", "a diagonal"):
        agree(compiled, parsed(signature, ROWS[name], **CONSTANTS), **rows(0, 3))


def test_one_plan_crops_and_pads():
    samples = [{"x": normal(2, size)} for size in (9, 4, 1, 3, 6)]
    body = "y = CenterCropPad<axes = [-1]>(x, four)"
    checked_in_one_plan("(float[2, B] x) => (float[] y)", body, samples, 18, **CONSTANTS)


def test_columns_fold_into_an_image_of_any_size():
    body = "y = Col2Im<pads = [1, 0, 0, 1], strides = [2, 1], dilations = [1, 2]>(x, size, pair)"
    sizes = [(5, 6, 15), (2, 2, 1), (8, 3, 8)]
    samples = [{"x": normal(2, 8, blocks), "size": np.int64(size)} for *size, blocks in sizes]
    model = parsed("(float[2, 8, L] x, int64[2] size) => (float[] y)", body, 18, **CONSTANTS)
    compiled = compile(model)
    for inputs in samples:
        agree(compiled, model, **inputs)
    with pytest.raises(ValueError, match="blocks"):
        compiled.run(samples[0] | {"size": np.int64([5, 7])})


@pytest.mark.parametrize(
    "options",
    [
        'mode = "cubic", exclude_outside = 1',
        'mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize",'
        "extrapolation_value = 7.0",
    ],
)
def test_one_plan_resamples_to_any_size(options):
    pairs = [(5, 9), (12, 7), (2, 3), (30, 1)]
    samples = [{"x": normal(2, given), "z": normal(2, size)} for given, size in pairs]
    body = f'size = Shape<start = 1>(z)  y = Resize<axes = [1], {options}>(x, roi, "", size)'
    signature = "(float[2, A] x, float[2, B] z) => (float[] y)"
    checked_in_one_plan(signature, body, samples, 18, roi=np.float32([-0.23, 0.9]))


def test_capped_attention_to_a_cache_of_any_length():
    signature = """(float[B, 4, L, 8] q, float[B, 2, S, 8] k, int64[B] n)
        => (float[] y, float[] weights)"""
    body = """y, "", "", weights =
        Attention<is_causal = 1, softcap = 1.5, qk_matmul_output_mode = 3>
        (q, k, k, "", "", "", n)"""
    compiled = compile(model := parsed(signature, body, 24))
    for queries, keys, lengths in [(3, 7, [7, 2]), (1, 9, [4]), (2, 2, [0, 2, 2])]:
        q, k = normal(len(lengths), 4, queries, 8), normal(len(lengths), 2, keys, 8)
        as_the_standard(compiled, model, q=q, k=k, n=np.int64(lengths))


def as_the_standard(compiled, model, tolerance=1e-5, **inputs):
    """For what ONNX Runtime lacks."""
    expected = ReferenceEvaluator(model).run(None, inputs)
    for pair in zip(compiled.run(inputs), expected, strict=True):
        np.testing.assert_allclose(*pair, tolerance, tolerance, strict=True)


def test_a_state_is_carried_from_one_call_to_the_next():
    signature = "(float[1, T, 8] x, float[1, 8, 2] c, float[1, 2, 4, 4] s)"
    body = """t = Transpose<perm = [0, 2, 1]>(x)  u, d = CausalConvWithState(t, w, "", c)
        k = Transpose<perm = [0, 2, 1]>(u)
        y, z = LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "gated">
            (x, k, x, s, x)"""
    ends = f"{signature} => (float[] y, float[] d, float[] z)"
    compiled = compile(model := parsed(ends, body, 29, w=normal(8, 1, 3)))
    x, ys = normal(1, 6, 8) / 2, []
    states = {"c": normal(1, 8, 2), "s": normal(1, 2, 4, 4)}
    whole = ReferenceEvaluator(model).run(None, states | {"x": x})
    for part in np.split(x, [4, 4, 5], 1):
        y, states["c"], states["s"] = compiled.run(states | {"x": part})
        ys.append(y)
    for pair in zip([np.concatenate(ys, 1), *states.values()], whole, strict=True):
        np.testing.assert_allclose(*pair, 1e-4, 1e-5)


def test_each_token_goes_to_its_experts():
    signature = "(float[M, 8] x, int32[M, 2] n) => (float[] y)"
    compiled = compile(
        model := parsed(signature, "y = GroupedMatMul(x, w, n)", 29, w=normal(3, 8, 5))
    )
    for count in (7, 1, 0):
        as_the_standard(
            compiled, model, x=normal(count, 8), n=integers(0, 3, count, 2, dtype="int32")
        )
    for group in (3, -1):
        with pytest.raises(RuntimeError, match="GroupedMatMul 'y'"):
            compiled.run({"x": normal(1, 8), "n": np.int32([[0, group]])})


def result(body, x, opset=18, to="", **constants):
    given = {"float32": "float", "float64": "double"}.get(x.dtype.name, x.dtype.name)
    signature = f"({given}{list(x.shape)} x) => ({to or given}[] y)"
    return compile(parsed(signature, body, opset, **constants)).run({"x": x})[0]


def test_a_product_of_wide_integers_wraps():
    a, b = (integers(-(2**63), 2**63, *shape) for shape in [(3, 5), (5, 2)])
    np.testing.assert_array_equal(result("y = MatMul(x, b)", a, b=b), a @ b, strict=True)


def test_a_power_of_integers_is_exact():
    bases, exponents = np.int64([3, -3, 2, -1, 1, 7, 0]), [39, 39, -1, 1001, -5, 0, 0]
    model = parsed("(int64[7] x, int64[7] e) => (int64[] y)", "y = Pow(x, e)")
    (y,) = compile(model).run({"x": bases, "e": np.int64(exponents)})
    assert y.tolist() == [3**39, -(3**39), 0, -1, 1, 1, 1]


def test_einsum_takes_diagonals_and_broadcasts():
    x, w = normal(3, 2, 3, 3), normal(1, 4)
    y = result('y = Einsum<equation = "ijii,jk->ki">(x, w)', x, w=w)
    np.testing.assert_allclose(y, np.einsum("ijii,jk->ki", x, w), 1e-5)


def test_a_determinant_pivots_and_keeps_its_range():
    extreme, singular = np.diag([1e200, 1e200, 1e-200, 1e-200]), np.ones((4, 4))
    x = np.stack([normal(4, 4), np.eye(4)[[1, 0, 2, 3]], extreme, singular, singular * NAN])
    np.testing.assert_allclose(result("y = Det(x)", x), [np.linalg.det(x[0]), -1, 1, 0, NAN])


def test_running_logarithms_neither_overflow_nor_lose_their_ends():
    x = np.array([[-INF, -INF, -1e4, 1e4, 1e4], [0, INF, INF, NAN, 0]])
    expected = [[-INF, -INF, -1e4, 1e4, 1e4 + math.log(2)], [0, INF, INF, NAN, NAN]]
    np.testing.assert_allclose(result("y = LogCumSumExp<axis = -1>(x)", x, 29), expected)


def test_a_cast_of_bits_tells_the_two_halves_apart():
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x = np.array([1.5, -0.0, INF, 3e-5], dtype)
        assert result("y = BitCast<to = 4>(x)", x, 26, "uint16").tolist() == x.view("u2").tolist()


DOUBLES = [
    "y = Conv<group = 2, strides = [2], dilations = [2], pads = [2, 1]>(x, w, v)",
    "y = ConvTranspose<strides = [2], pads = [1, 0], output_padding = [1]>(x, w)",
    "y = MaxPool<kernel_shape = [3], strides = [2], pads = [1, 0], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 0], ceil_mode = 1>(x)",
    "y = InstanceNormalization(x, v, v)",
    "a = Gelu(x)  b = Mish(a)  y = Elu(b)",
]


@pytest.mark.parametrize("body", DOUBLES)
def test_layers_in_float64(body):
    """ONNX Runtime has them in float32, and a change that float32 would lose must still tell."""
    x, weights = normal(2, 4, 7), {"w": normal(4, 2, 3), "v": normal(4)}
    wide = {name: each.astype(float) for name, each in weights.items()}
    compiled = compile(parsed("(double[2, 4, 7] x) => (double[] y)", body, 20, **wide))
    y, near, far = (compiled.run({"x": x * np.float64(1 + step)})[0] for step in (0, 1e-9, 2e-9))
    (expected,) = reference(
        parsed("(float[2, 4, 7] x) => (float[] y)", body, 20, **weights), {"x": x}
    )
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    assert np.any(near != y)
    np.testing.assert_allclose(far - near, near - y, 0, 1e-13)


def test_the_operators_that_were_dropped():
    body = """a = ImageScaler<scale = 0.5, bias = [1.0, 2.0]>(x)  b = Crop<border = [1, 0, 2, 1]>(a)
        c = Affine<alpha = 2.0, beta = -1.0>(b)  d = ScaledTanh<alpha = 3.0, beta = 0.5>(c)
        e = ParametricSoftplus<alpha = 0.5, beta = 2.0>(d)  f = Scale<scale = 3.0>(e)
        y = MeanVarianceNormalization<normalize_variance = 0>(f)"""
    checked(parsed("(float[1, 2, 4, 5] x) => (float[] y)", body, 8))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]], [1, 6], [1]])
def test_sparse_weights(indices):
    model = parsed("(float[2, 3] x) => (float[] y)", "y = Add(x, w)")
    parts = map(onnx.numpy_helper.from_array, (np.float32([3, 4]), np.int64(indices)), "wi")
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    if indices in ([1, 6], [1]):
        with pytest.raises(ValueError, match="indices of 'w' do not fit"):
            compile(model)
    else:
        checked(model)
        agree(compile(model, outputs=["y"]), model)


def test_the_builtins_in_a_bundle_of_any_size(tmp_path):
    body = "s = CumSum(x, last)  m = Mod<fmod = 1>(s, x)  y = Det(m)"
    model = parsed("(double[N, 3, 3] x) => (double[N] y)", body, **CONSTANTS)
    compiled = compile(model, {"x": (range(1, 9), 3, 3)})
    net = hp.load(hp.build(compiled, tmp_path / "net", targets=[BEST]))
    for count in (1, 8):
        x = normal(count, 3, 3).astype(float)
        expected = np.linalg.det(np.fmod(x.cumsum(-1), x))
        np.testing.assert_allclose(net.run({"x": x})[0], expected, 1e-9, 1e-15)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Det(x)", "square matrices"),
        ('y = Einsum<equation = "ii->i">(x)', "'i' have sizes 2 and 3"),
        ("y = NegativeLogLikelihoodLoss(x, four)", r"labels of shape \(1,\)"),
        ("y = OneHot(x, last, ends)", "a depth from 0"),
        ("y = BitCast<to = 7>(x)", "differ in width"),
        (
            'y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, "", "", pair)',
            "roi",
        ),
    ],
)
def test_what_does_not_fit_is_named(body, message):
    with pytest.raises(ValueError, match=message):
        result(body, normal(2, 3), 26, **CONSTANTS)


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        ("StringSplit", "strings"),
        ("ai.onnx.preview.training.Adam", "training"),
        ("ai.onnx.ml.ZipMap", "classical models"),
    ],
)
def test_what_is_left_out_says_so(operator, reason):
    with pytest.raises(UnsupportedError, match=rf"{operator}: 'y'\n.*{reason}"):
        result(f"y = {operator}(x)", normal(2))


def test_a_mask_of_one_column_broadcasts_before_opset_24():
    body = "y = Attention(x, x, x, mask)  z = Attention(x, x, x)"
    signature = "(float[1, 1, 3, 4] x) => (float[] y, float[] z)"
    model = compile(parsed(signature, body, 23, mask=normal(3, 1)))
    np.testing.assert_allclose(*model.run({"x": normal(1, 1, 3, 4)}), atol=1e-5)


@pytest.mark.parametrize("k", [2**63 - 1, -(2**63)])
def test_a_diagonal_far_outside_the_matrix(k):
    body = "y = Trilu<upper = 0>(x, k)  z = Trilu(x, k)"
    model, x = parsed("(float[3, 3] x) => (float[] y, float[] z)", body, k=k), normal(3, 3)
    np.testing.assert_equal(compile(model).run({"x": x}), [x * (k > 0), x * (k < 0)])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y, z = Split<num_outputs = 3, axis = 3>(x)", "2 outputs, but num_outputs is 3"),
        ("y = com.microsoft.RotaryEmbedding(x, place, box, box)", "1 positions for 3 tokens"),
        ('y = RoiAlign<coordinate_transformation_mode = "half">(x, box, image)', "half_pixel"),
    ],
)
def test_attributes_and_shapes_that_make_no_sense(body, cause):
    constants = {"place": [[0]], "box": normal(1, 4), "image": [0]}
    with pytest.raises(ValueError, match=cause):
        compile(parsed("(float[1, 1, 3, 8] x) => (float[] y)", body, 18, **constants))


@pytest.mark.parametrize("source", ["x", "kept"])
def test_an_empty_axis_has_no_best_place(source):
    body = f"mask = Less(x, zero)  kept = Compress(x, mask)  y = ArgMax({source})"
    model = parsed("(float[N] x) => (int64[] y)", body, zero=0.0)
    compiled = checked(model, x=np.float32([-2, 3, -1]))
    with pytest.raises(ValueError, match="axis 0 is empty"):
        compiled.run({"x": np.ones(3 * (source == "kept"), np.float32)})
