"""What ONNX Runtime's quantisers write, against its own answers."""

import numpy as np
import onnx
import pytest
from ml_dtypes import int4
from onnx.reference import ReferenceEvaluator
from onnx_models import agree, checked, kernels, normal, parsed, primitives, quantized
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat
from support import BEST

import hlprims as hp
from hlprims.onnx import UnsupportedError, compile


def contrib(signature, body, opset=21, **constants):
    return parsed(signature, body.replace("ms.", "com.microsoft."), opset, **constants)


def some(dtype, *shape):
    """Return integers from all of a type's range."""
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8).astype(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_integer_convolutions_are_exact(dtype):
    body = """y = ConvInteger<auto_pad = "SAME_LOWER", strides = [2]>(x, w, zero, w_zero)
        z = ConvInteger<group = 2, pads = [3, 0], dilations = [2]>(x, v, zero, w_zero)
        u = ConvInteger<group = 6, pads = [1, 1]>(x, depthwise, zero)"""
    signature = (
        "(uint8[1, 6, L] x, uint8 zero) => (int32[1, 4, A] y, int32[1, 4, B] z, int32[1, 6, C] u)"
    )
    weights = {"w": some("u1", 4, 6, 4), "v": some("u1", 4, 3, 2), "depthwise": some("u1", 6, 1, 3)}
    model = parsed(signature, body, **weights, w_zero=np.uint8(100))
    compiled = compile(model, dtype=dtype)
    for length, zero in ((20, 7), (1, 255), (9, 0)):
        agree(compiled, model, 0, x=some("u1", 1, 6, length), zero=np.array(zero, np.uint8))


def test_a_dynamically_quantised_lstm(tmp_path):
    body = 'y = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r, b)'
    weights = {"w": normal(2, 32, 8), "r": normal(2, 32, 8, seed=1) / 3, "b": normal(2, 64)}
    source = parsed("(float[T, 2, 8] x) => (float[T, 2, 2, 8] y)", body, **weights)
    quantization.quantize_dynamic(source, tmp_path / "q.onnx", per_channel=True)
    model = onnx.load(tmp_path / "q.onnx")
    assert "DynamicQuantizeLSTM" in [node.op_type for node in model.graph.node]
    checked(model, 1e-4, x=normal(3, 2, 8))


@pytest.mark.slow
def test_a_fused_encoder_in_bytes(tmp_path):
    body = """e, lengths = ms.QEmbedLayerNormalization(
            ids, , words, places, , g, g, mask, s, s, , s, s, z, z, , z, z)
        x, step, zero = DynamicQuantizeLinear(e)
        y = ms.QAttention<num_heads = 2>(x, w, bias, step, s, lengths, zero, z)
        b = QuantizeLinear(e, s, z)  p = QLinearMatMul(b, s, z, w, s, z, t, z)"""
    tables = {"words": some("u1", 9, 8), "places": some("u1", 4, 8), "g": some("u1", 8)}
    tables |= {"w": some("u1", 8, 24), "bias": normal(24), "s": 0.01, "z": np.uint8(120)}
    signature = "(int32[1, 3] ids, int32[1, 3] mask) => (float[1, 3, 8] y, uint8[1, 3, 24] p)"
    model = contrib(signature, body, **tables, t=0.07)
    inputs = {"ids": np.int32([[8, 2, 0]]), "mask": np.int32([[1, 1, 0]])}
    bundle = hp.load(hp.build(checked(model, 1e-4, **inputs), tmp_path, targets=[BEST]))
    agree(bundle, model, 1e-4, **inputs)


def test_the_operator_format_stays_in_bytes(tmp_path):
    body = """
        a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(a)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        c = Conv(p, v)  s = Add(c, p)  g = Sigmoid(s)  m = Mul(s, g)  l = LeakyRelu<alpha = 0.2>(s)
        j = Concat<axis = 1>(m, l)  e = AveragePool<kernel_shape = [2, 2]>(j)
        h = GlobalAveragePool(e)  f = Flatten(h)  t = Gemm<transB = 1>(f, head, bias)
        y = Softmax(t)"""
    weights = {"w": normal(8, 3, 3, 3), "b": normal(8), "v": normal(8, 8, 1, 1) / 3}
    weights |= {"head": normal(5, 16) / 9, "bias": normal(5)}
    source = parsed("(float[1, 3, 8, 8] x) => (float[1, 5] y)", body, **weights)
    x = normal(1, 3, 8, 8)
    model = quantized(source, [{"x": x}], tmp_path, "QUInt8", True, QuantFormat.QOperator)
    layers = kernels(checked(model, 0.03, x=x))
    heavy = [problem for problem in layers if problem.startswith(("conv", "gemm", "max"))]
    assert len(heavy) == 4 and all("uint8" in problem for problem in heavy)


def test_the_rarer_operators_on_bytes():
    body = """w = ms.QLinearWhere(flags, x, s, z, x, t, z, t, z)
        y = ms.QLinearGlobalAveragePool<channels_last = 1>(w, t, z, s, z)
        p = QLinearMatMul(x, s, z, b, steps, zeros, t, z)"""
    signature = "(uint8[2, 2, 2, 4] x, bool[4] flags) => (uint8[2, 1, 1, 4] y, uint8[2, 2, 2, 3] p)"
    numbers = {"s": 0.25, "t": 2.0, "z": np.uint8(120), "b": some("i1", 4, 3)}
    numbers |= {"steps": np.float32([1, 2, 4]) / 64, "zeros": np.zeros(3, np.int8)}
    model = contrib(signature, body, **numbers)
    checked(model, 0.005, x=some("u1", 2, 2, 2, 4) // 8 + 100, flags=np.arange(4) > 1)


def n_bits(bits, block, zero_points, level=0, terms=72, columns=20, **more):
    blocks = -(-terms // block)
    weights = {"b": some("u1", columns, blocks, block * bits // 8), "bias": normal(columns)}
    weights["scales"] = normal(columns * blocks)
    packed = some("u1", columns * -(-blocks * bits // 8))
    given = {"packed": packed, "float": normal(columns, blocks) + 7}
    body = f"""p = ms.MatMulNBits<K = {terms}, N = {columns}, bits = {bits}, block_size = {block},
        accuracy_level = {level}>(x, b, scales, zeros, {"g_idx" * bool(more)}, bias)
        r = Relu(p)  y = Add(r, skip)"""
    signature = f"(float[B, T, {terms}] x, float[B, T, {columns}] skip) => (float[B, T, N] y)"
    return contrib(signature, body, **weights, zeros=given[zero_points], **more)


@pytest.mark.parametrize("form", [(4, 32, "packed", 4), (4, 16, "float")])
def test_weights_of_four_bits_serve_any_rows_and_take_post_ops(form):
    compiled = compile(model := n_bits(*form))
    for rows in ((1, 1), (2, 7), (3, 1)):
        agree(compiled, model, x=normal(*rows, 72), skip=normal(*rows, 20))
    assert compiled.run({"x": normal(1, 0, 72), "skip": normal(1, 0, 20)})[0].shape == (1, 0, 20)
    assert [k.split()[0] for k in kernels(compiled) if "relu add" in k] == ["low_bit_gemm"]


def test_a_bundle_keeps_the_four_bits(tmp_path):
    model = n_bits(4, 32, "packed", 4, terms=512, columns=64)
    compiled = compile(model, {"x": (1, range(1, 9), 512)})
    bundle = hp.load(hp.build(compiled, tmp_path / "net", targets=[BEST]))
    assert (tmp_path / "net/share/net/weights.bin").stat().st_size < 512 * 64
    for rows in (1, 8):
        agree(bundle, model, x=normal(1, rows, 512), skip=normal(1, rows, 64))


def test_blocks_whose_terms_are_scattered():
    owners = np.random.default_rng(0).permutation(72).astype(np.int32)
    inputs = {"x": normal(1, 1, 72), "skip": normal(1, 1, 20)}
    checked(n_bits(4, 16, "float", g_idx=owners // 16), **inputs)
    with pytest.raises(UnsupportedError, match="does not give each block 16 terms"):
        compile(n_bits(4, 16, "float", g_idx=owners % 5)).run(inputs)


@pytest.mark.parametrize("kind", [0, 1])
def test_the_levels_of_bitsandbytes(kind):
    body = f"y = ms.MatMulBnb4<K = 40, N = 3, block_size = 16, quant_type = {kind}>(x, b, tops)"
    checked(contrib("(float[1, 40] x) => (float[1, 3] y)", body, b=some("u1", 60), tops=normal(8)))


def test_layers_that_differ_in_their_scales_share_kernels():
    body = "a = ms.DynamicQuantizeMatMul(x, w, s)  y = ms.DynamicQuantizeMatMul(a, w, t)"
    model = contrib("(float[2, 8] x) => (float[2, 8] y)", body, w=some("i1", 8, 8), s=0.3, t=0.7)
    problems = kernels(checked(model))
    assert len(problems) == 2 * len(set(problems))


def test_blocks_of_four_bits_before_a_product():
    body = """w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales, zeros)
        y = MatMul(x, w)  t = Transpose(w)  z = Add(t, x)"""
    numbers = {"codes": some(int4, 40, 1), "scales": normal(2, 1), "zeros": some(int4, 2, 1)}
    model = parsed("(float[1, 40] x) => (float[1, 1] y, float[1, 40] z)", body, 21, **numbers)
    assert "low_bit_gemm" in primitives(checked(model))


@pytest.mark.parametrize("dtype", [np.uint8, int4])
def test_an_embedding_of_four_bits(dtype):
    width = 48 // (2 if dtype is np.uint8 else 1)
    body = "y = ms.GatherBlockQuantized<block_size = 16>(table, ids, scales, zeros)"
    zeros = some(dtype, 9, 2 if dtype is np.uint8 else 3)
    numbers = {"table": some(dtype, 9, width), "scales": normal(9, 3), "zeros": zeros}
    model = contrib("(int64[N] ids) => (float[N, 48] y)", body, **numbers)
    checked(model, 0, ids=np.int64([3, -9, 8, 9, -10]))


@pytest.mark.parametrize(
    ("form", "size"),
    {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "iq4_nl": 18, "mxfp4": 17}.items(),
)
def test_ggufs_formats(form, size):
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("this onnx is older than the operator")
    blocks, opset = some("u1", 6, size), onnx.defs.onnx_opset_version()
    blocks[:, :4] &= 0xBF  # The scales are then finite.
    body = f'y = DequantizePacked<format = "gguf:{form}", shape = [3, 64]>(x)'
    model = parsed("() => (float[3, 64] y)", body, opset, x=blocks.ravel())
    np.testing.assert_array_equal(compile(model).run({}), ReferenceEvaluator(model).run(None, {}))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_quantising_divides_in_the_type_that_is_asked_for(dtype):
    code, scale = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), np.float32(0.3)
    body = f"y = QuantizeLinear<precision = {code}>(x, scale)"
    model = parsed("(float[200] x) => (uint8[200] y)", body, 23, scale=scale)
    x = (np.arange(200, dtype=np.float32) + 0.5) * scale
    expected = np.rint((x.astype(dtype) / scale.astype(dtype)).astype(float))
    assert (expected != np.rint(x / scale)).any()
    np.testing.assert_equal(compile(model).run({"x": x}), [expected])
