"""The corners of ONNX's definitions: functions, old opsets, casts, and the edges of arithmetic."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import agree, checked, classifier, normal, parsed, primitives, reference

import hlprims as hp
from hlprims.onnx import UnsupportedError, compile

INF, NAN = math.inf, math.nan
LARGEST = np.finfo(np.float32).max


def model_of(body, inputs, opset=18, result="float", **constants):
    """The inputs have the types and the shapes of these arrays, and `y` has any shape."""
    listed = (
        f"{a.dtype.name.replace('float32', 'float')}{list(a.shape) or ''} {name}"
        for name, a in inputs.items()
    )
    return parsed(f"({', '.join(listed)}) => ({result}[] y)", body, opset, **constants)


def run(body, x, opset=18, result="float", dtype="float32", **constants):
    x = x if isinstance(x, np.ndarray) else np.float32(x)
    model = model_of(body, {"x": x}, opset, result, **constants)
    return compile(model, dtype=dtype).run({"x": x})[0]


def same(found, expected):
    """The sign of a zero counts too."""
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(*(np.signbit(a[a == 0]) for a in (found, expected)))


def any_floats(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2**32, count, np.uint32).view(np.float32)


def with_functions(body, *functions):
    imports = 'opset_import: ["": {}, "f": 1]'
    text = (
        f"<ir_version: 10, {imports.format(18)}> net (float[1, 2, 2] x) => (float[] y) {{{body}}}"
    )
    for opset, function in functions:
        text += f' <domain: "f", {imports.format(opset)}> {function}'
    return compile(onnx.parser.parse_model(text))


LEAKY = 18, "Leaky <k: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @k>(a) }"


@pytest.mark.parametrize(
    ("body", "slope"),
    [
        ("y = f.Leaky(x)", 0.5),
        ("y = f.Leaky<k = 0.25>(x)", 0.25),
        ("t = f.Leaky<k = 0.25>(x)  y = f.Leaky(t)", 0.125),
        ("y = f.Bare(x)", 0.5),
        ("y = f.Bare<j = 2.0>(x)", 2),
        ("y = f.Steep(x)", 4),
        ("y = f.Branch(x)", 8),
    ],
)
def test_a_functions_attribute_has_the_nearest_default(body, slope):
    call = "f.Leaky<k: float = @j>(a)"
    branch = f"""Branch <j: float = 8.0> (a) => (b) {{ c = Constant<value = bool {{1}}>()
        b = If<then_branch = g () => (float[] t) {{ t = {call} }},
               else_branch = h () => (float[] e) {{ e = Neg(a) }}>(c) }}"""
    bare, steep = (
        f"{head} (a) => (b) {{ b = {call} }}" for head in ("Bare <j>", "Steep <j: float = 4.0>")
    )
    model = with_functions(body, LEAKY, (18, bare), (18, steep), (18, branch))
    assert np.all(model.run({"x": -np.ones((1, 2, 2), np.float32)})[0] == -slope)


def test_a_function_keeps_its_own_opset_and_may_lack_an_input():
    old = "Old (a, low) => (b, unused) { c = Clip(a, low)  b = Softmax(c)  unused = Neg(a) }"
    model = with_functions("t = f.Old(x)  u = Softmax(x)  y = Add(t, u)", (11, old))
    assert np.all(model.run({"x": np.ones((1, 2, 2), np.float32)})[0] == 1 / 4 + 1 / 2)


def test_a_function_that_calls_itself():
    with pytest.raises(ValueError, match="'Loop' calls itself"):
        with_functions("y = f.Loop(x)", (18, "Loop (a) => (b) { b = f.Loop(a) }"))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (6, "y = BatchNormalization(x, v, v, v, v)"),
        (7, "y, a, b, c, d = BatchNormalization(x, v, v, v, v)"),
        (13, "y, a, b, c, d = BatchNormalization(x, v, v, v, v)"),
        (15, "y, a, b = BatchNormalization<training_mode = 1>(x, v, v, v, v)"),
        (6, "y = Dropout(x)"),
    ],
)
def test_training_is_refused(opset, body):
    with pytest.raises(UnsupportedError, match="training mode"):
        run(body, [[1], [2]], opset, v=np.float32([1]))


X, V = np.arange(-4, 4, dtype=np.float32).reshape(1, 2, 2, 2), np.float32([1, 4])


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Add<broadcast = 1, axis = 1>(x, v)", X + V[:, None, None]),
        (1, "y = Mul<broadcast = 1, consumed_inputs = [0, 0]>(x, v)", X * V),
        (6, "y = Pow<broadcast = 1, axis = 2>(x, v)", X ** V[:, None]),
        (1, 'b = Less<broadcast = 1, axis = 2>(x, v)  y = Cast<to = "FLOAT">(b)', V[:, None] > X),
        (
            6,
            "y = BatchNormalization<is_test = 1, epsilon = 0.0>(x, v, v, v, v)",
            (X - V[:, None, None]) * np.sqrt(V[:, None, None]) + V[:, None, None],
        ),
        (7, "y = BatchNormalization<spatial = 0, epsilon = 0.0>(x, w, w, w, w)", (X - 4) * 2 + 4),
        (6, "a, mask = Dropout<is_test = 1>(x)  y = Mul(a, mask)", X),
        (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "y = Pad<paddings = [0, 0, 1, 0, 0, 0, 1, 0]>(x)", np.pad(X, [[0], [0], [1], [0]])),
        (1, "y = Tile(x, two, two)", np.tile(X, (2, 1))),
        (1, "y = Upsample<height_scale = 1.0, width_scale = 2.0>(x)", X.repeat(2, 3)),
        (1, "y = Selu(x)", 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
        (1, "y = Reshape<shape = [2, 4]>(x)", X.reshape(2, 4)),
        (6, "f = Flatten<axis = 3>(x)  y = Gemm<broadcast = 1>(f, m, v)", X.reshape(4, 2) + V),
    ],
)
def test_the_first_opsets(opset, body, expected):
    constants = {"v": V, "w": np.full((2, 2, 2), 4, np.float32), "m": np.eye(2, dtype=np.float32)}
    np.testing.assert_allclose(run(body, X, opset, two=2.0, **constants), expected, 2e-6)


@pytest.mark.parametrize("scales", [(0.6, 1.5), (2.5, 0.4)])
def test_opset_10_finds_the_nearest_by_each_axis_own_scale(scales):
    x = normal(1, 1, 7, 9)
    checked(model_of("y = Resize(x, s)", {"x": x}, 10, s=np.float32([1, 1, *scales])), 0)


@pytest.mark.parametrize("scale", [1 / 3, 2 / 3, 5 / 3, 1 / 7])
@pytest.mark.parametrize(("coordinates", "way"), [("asymmetric", "floor"), ("half_pixel", "ceil")])
def test_integers_and_floats_have_the_same_nearest(scale, coordinates, way):
    how = f'<coordinate_transformation_mode = "{coordinates}", nearest_mode = "{way}">'
    body, x = f'y = Resize{how}(x, "", s)', np.arange(42, dtype=np.uint8).reshape(1, 1, -1)
    s = np.float32([1, 1, scale])
    floats = run(body, x.astype(np.float32), s=s)
    assert run(body, x, result="uint8", s=s).tolist() == floats.tolist()


@pytest.mark.parametrize(
    ("mode", "dtype"), [("linear", "uint8"), ("cubic", "int8"), ("linear", "int32")]
)
def test_interpolated_integers_round_and_saturate(mode, dtype):
    ends = np.iinfo(dtype)
    x = np.array([[[[ends.min, ends.max, ends.max, 1], [7, ends.min, 100, 3]]]], dtype)
    body, s = f'y = Resize<mode = "{mode}">(x, "", s)', np.float32([1, 1, 2, 2])
    # The weights are dyadic, so this matrix of them is exact.
    units = np.eye(8, dtype=np.float32).reshape(8, 1, 2, 4)
    (weights,) = reference(model_of(body, {"x": units}, s=s), {"x": units})
    exact = np.tensordot(x.ravel().astype(float), weights, 1)[None]
    same(run(body, x, result=dtype, s=s), exact.round().clip(ends.min, ends.max).astype(dtype))


@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3, 2)), ((2, 3), (3,)), ((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,))],
)
def test_integer_products_of_vectors(left, right):
    a, b = (np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in (left, right))
    y = run("y = MatMulInteger(x, b, s, t)", a, result="int32", b=b, s=np.uint8(9), t=np.uint8(70))
    same(y, np.asarray((a.astype(np.int32) - 9) @ (b.astype(np.int32) - 70)))


def test_erf_is_accurate_at_every_size():
    x = np.float32([*np.geomspace(1e-37, 10, 500), *np.linspace(-4, 4, 500), 0, INF, -INF, NAN])
    np.testing.assert_allclose(run("y = Erf(x)", x), list(map(math.erf, x)), 1e-6)


@pytest.mark.parametrize(("fmod", "function"), [(1, np.fmod), (0, np.mod)])
def test_a_remainder_is_exact(fmod, function):
    edges = np.meshgrid(*[np.float32([0, -0.0, 7, -14, 1e-45, LARGEST, INF, -INF, NAN])] * 2)
    x, d = (np.append(any_floats(4000, seed), edges[seed]) for seed in range(2))
    with np.errstate(all="ignore"):
        same(run(f"y = Mod<fmod = {fmod}>(x, d)", x, 28, d=d), function(x, d))


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Clip<min = 1.0>(x)", [1, LARGEST]),
        (13, "y = Clip(x)", [-LARGEST, LARGEST]),
        (13, 'y = Clip(x, "", one)', [-LARGEST, 1]),
        (13, "low = ReduceMin<keepdims = 0>(x)  y = Clip(x, low)", [-INF, LARGEST]),
        (13, "h = Cast<to = 10>(x)  c = Clip(h)  y = Cast<to = 1>(c)", [-65504, 65504]),
    ],
)
def test_clip_defaults_to_the_finite_numbers(opset, body, expected):
    same(run(body, [-INF, INF], opset, one=1.0), np.float32(expected))


def every_half_and_tie():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    sizes = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, INF)])
    return np.concatenate([sizes, -sizes, any_floats(1000), np.float32([INF, -INF, NAN, LARGEST])])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("cast", "narrow"),
    [
        ("h = Cast<to = 10>(x)", np.float16),
        ("h = CastLike(x, half)", np.float16),
        ("n = Neg(half)  like = Max(n, n)  h = CastLike(x, like)", np.float16),
        ("d = Cast<to = 11>(x)  h = Cast<to = 10>(d)", np.float16),
        ("like = Cast<to = 1>(half)  h = CastLike(x, like)", np.float32),
        ("h = Cast<to = 16>(x)", ml_dtypes.bfloat16),
    ],
)
def test_a_cast_rounds(cast, narrow, dtype):
    x = every_half_and_tie()
    with np.errstate(all="ignore"):
        expected = x.astype(narrow).astype(np.float32)
    same(run(f"{cast}  y = Cast<to = 1>(h)", x, dtype=dtype, half=np.float16(1)), expected)


def test_a_cast_rounds_constants_integers_and_products():
    back = "h = Cast<to = 10>({})  y = Cast<to = 1>(h)".format
    assert run(back("c"), [0], c=np.float32([2049, 1e5])).tolist() == [2048, INF]
    assert run(back("x"), np.int64([2051, -70000])).tolist() == [2052, -INF]
    product, w = f"p = MatMul(x, w)  {back('p')}", np.float32([[512, 2.0**-40]])
    assert run(product, [[256]], dtype="bfloat16", w=w).tolist() == [[INF, 0]]


def test_a_float_fills_all_of_uint64():
    assert run("y = Cast<to = 13>(x)", [1.5 * 2**63, 3], result="uint64").tolist() == [3 << 62, 3]


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(d, d)  e = Sqrt(s)",
        "a = Abs(d)  l = Log(a)  p = Exp(l)  e = Tanh(p)",
        "s = Sin(d)  r = Relu(s)  c = Clip(r, tiny)  e = Sigmoid(c)",
        "t = Transpose(d)  e = MatMul(d, t)",
        "m = ReduceMean<axes = [1]>(d)  c = Sub(d, m)  e = Softmax(c)",
        "g = Gather<axis = 1>(d, order)  j = Concat<axis = 0>(g, g)  e = Reciprocal(j)",
        "b = Less(d, tiny)  r = Round(d)  e = Where(b, r, d)",
    ],
)
def test_float64_keeps_its_digits(body):
    """What float32 would lose of `e` is the result."""
    whole = f"""w = Cast<to = 11>(x)  d = Add(w, tiny)  {body}
        f = Cast<to = 1>(e)  back = Cast<to = 11>(f)  rest = Sub(e, back)  y = Cast<to = 1>(rest)"""
    constants = {"tiny": np.array(1e-9), "order": [2, 0]}
    checked(model_of(whole, {"x": normal(2, 3)}, 17, **constants), 1e-4)


def test_float64_in_a_bundle(tmp_path):
    body = "d = Cast<to = 11>(x)  e = Add(d, one)  y = Cast<to = 7>(e)"
    inputs = {"x": np.int64([2**40, -3])}
    hp.build(compile(model_of(body, inputs, result="int64", one=np.array(1.0))), tmp_path / "net")
    assert hp.load(tmp_path / "net").run(inputs)[0].tolist() == [2**40 + 1, -2]


def test_wide_integers_have_a_place_and_a_length():
    x = np.int64([2**40, 2**40 + 1, 5])
    assert run("y = ArgMax(x)", x, result="int64").tolist() == [1]
    assert run("y = ReduceL2(x)", np.int32([30000, 40000]), result="int32").tolist() == [50000]


@pytest.mark.parametrize(
    "body",
    [
        "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
        """a = Abs(x)  top = ReduceMax<axes = [0], keepdims = 0>(a)  s = Div(top, steps)
        q = QuantizeLinear(x, s, zeros)  y = DequantizeLinear(q, s, zeros)""",
    ],
)
def test_a_scale_may_be_computed(body):
    checked(model_of(body, {"x": normal(70, 80)}, 17, steps=127.0, zeros=np.zeros(80, np.int8)))


def test_a_dead_channel_may_have_a_denormal_scale():
    body = "w = DequantizeLinear(bytes, s)  y = MatMul(x, w)"
    y = run(body, [[1, 2]], bytes=np.ones((2, 2), np.int8), s=np.float32([1e-40, 0.5]))
    np.testing.assert_allclose(y, [[0, 1.5]], atol=1e-38)


def test_a_window_on_padding_alone_is_minus_infinity_in_bytes_too():
    body = "a = DequantizeLinear(x, s)  p = Pad(a, pads, low)  y = MaxPool<kernel_shape = [2]>(p)"
    y = run(body, np.uint8([[[4, 6]]]), s=0.5, pads=[0, 0, 2, 0, 0, 1], low=-INF)
    assert y.tolist() == [[[-INF, 2, 3, 3]]]


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (13, "y = Softmax(x)", np.zeros((3, 0))),
        (11, "y = LogSoftmax<axis = 0>(x)", np.zeros((3, 0))),
        (17, "y = LayerNormalization(x, none)", np.zeros((3, 0))),
        (13, "p = Softmax(x)  t = Transpose(x)  y = MatMul(p, t)", np.zeros((3, 3))),
    ],
)
def test_rows_of_nothing(opset, body, expected):
    x = np.zeros((3, 0), np.float32)
    same(run(body, x, opset, none=x[0]), np.float32(expected))


def test_a_norm_over_no_axes_takes_them_all():
    model = model_of("y = MeanVarianceNormalization<axes: ints = []>(x)", {"x": V}, 29)
    np.testing.assert_allclose(compile(model).run({"x": V})[0], [-1, 1], 1e-6)


@pytest.mark.parametrize("is_constant", [False, True])
def test_spelled_out_attention_to_nothing_is_nan(is_constant):
    body = "t = Transpose(x)  s = MatMul(x, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, x)"
    given = {"x": normal(2, 4), "mask": np.float32([[-INF, -INF], [0, -INF]])}
    constants = {"mask": given.pop("mask")} if is_constant else {}
    compiled = compile(model_of(body, given, **constants))
    assert "attention" in primitives(compiled)
    np.testing.assert_allclose(compiled.run(given)[0], [[NAN] * 4, given["x"][0]], 1e-6)


def test_a_computed_mask_of_the_least_float_survives_bfloat16():
    body = """bias = MatMul(x, w)  mask = Add(bias, least)
        t = Transpose(x)  s = MatMul(x, t)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, x)"""
    model = model_of(body, {"x": normal(2, 4)}, w=normal(4, 2), least=np.float32([[-LARGEST], [0]]))
    agree(compile(model, dtype="bfloat16"), model, 0.03)


def test_an_input_with_a_default_may_be_given():
    defaults = {"w": normal(3, 2), "shape": np.array([4])}
    body, x = "p = MatMul(x, w)  y = Reshape(p, shape)", normal(2, 3)
    model = model_of(body, {"x": x, **defaults}, **defaults)
    compiled = compile(model)
    for given in ({"w": normal(3, 2, seed=1)}, {}, {"shape": np.array([-1]), "w": -normal(3, 2)}):
        agree(compiled, model, x=x, **given)
    with pytest.raises(ValueError, match=r"'w' has shape \(2, 3\)"):
        compiled.run({"x": x, "w": x})


def test_external_data_may_lie_where_the_model_really_does(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(classifier(), blobs / "1", **options)
    (snapshot / "net.onnx").symlink_to("../../blobs/1")
    agree(compile(snapshot / "net.onnx"), classifier())
    (blobs / "data").rename(blobs / "2")
    (snapshot / "data").symlink_to("../../blobs/2")
    agree(compile(snapshot / "net.onnx"), classifier())
    (blobs / "2").rename(tmp_path / "elsewhere")
    (blobs / "2").symlink_to("../elsewhere")
    with pytest.raises(ValueError, match="outside the model's folder"):
        compile(snapshot / "net.onnx")
