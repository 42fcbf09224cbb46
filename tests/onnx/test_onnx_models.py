"""Whole ONNX models against ONNX Runtime, and what a bad file or a bad call is told."""

import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx_models import (
    agree,
    checked,
    classifier,
    kernels,
    normal,
    parsed,
    primitives,
    quantized,
    reference,
    segmenter,
)
from onnxruntime import quantization
from support import integers

from hlprims.cli import main
from hlprims.engine import kernels as compiled_kernels
from hlprims.onnx import UnsupportedError, compile, nodes


def encoder():
    """A block of BERT as opset 11 spells it, with its shapes worked out in the graph."""
    body = """
        x = Gather(table, tokens)
        mean = ReduceMean<axes = [-1]>(x)  d = Sub(x, mean)  squares = Pow(d, two)
        variance = ReduceMean<axes = [-1]>(squares)  shifted = Add(variance, eps)
        deviation = Sqrt(shifted)  unit = Div(d, deviation)  n = Mul(unit, gain)
        leading = Shape(tokens)  by_heads = Concat<axis = 0>(leading, heads)
        packed = MatMul(n, w)  split = Reshape(packed, by_heads)
        turned = Transpose<perm = [0, 2, 1, 3]>(split)  q, k, v = Split<axis = 1>(turned)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  products = MatMul(q, kt)
        scores = Div(products, two)
        wide = Unsqueeze<axes = [1, 2]>(mask)  seen = Cast<to = 1>(wide)  unseen = Sub(one, seen)
        bias = Mul(unseen, far)  masked = Add(scores, bias)  weights = Softmax<axis = 3>(masked)
        mixed = MatMul(weights, v)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(back, flat)  h = MatMul(joined, u)
        scaled = Div(h, root)  erf = Erf(scaled)  up = Add(erf, one)  g = Mul(h, up)
        y = Div(g, two)"""
    signature = "(int64[B, L] tokens, int64[B, L] mask) => (float[B, L, 16] y)"
    weights = {
        "table": normal(50, 16),
        "gain": normal(16),
        "w": normal(16, 48) / 4,
        "u": normal(16, 16),
    }
    numbers = {"one": 1.0, "two": 2.0, "eps": 1e-5, "far": -1e4, "root": 2**0.5}
    return parsed(signature, body, 11, heads=[6, 8], flat=[0, 0, -1], **weights, **numbers)


def sentences(batch, length):
    rng = np.random.default_rng(length)
    return {
        "tokens": rng.integers(0, 50, (batch, length)),
        "mask": np.tile(np.arange(length) % 4 < 3, (batch, 1)).astype(np.int64),
    }


def test_what_an_exporter_spelled_out_is_one_kernel_each():
    model, inputs = encoder(), sentences(2, 9)
    compiled = compile(model, {name: array.shape for name, array in inputs.items()})
    agree(compiled, model, **inputs)
    heavy = [name for name in primitives(compiled) if name not in ("pointwise", "elementwise")]
    assert heavy == ["take", "layer_norm", "gemm", "attention", "gemm"]
    assert kernels(compiled)[-1].endswith("gelu")


def test_pads_norms_residuals_and_concatenation_cost_no_kernel():
    compiled = checked(segmenter())
    assert primitives(compiled)[:5] == ["conv", "max_pool", "conv", "resize", "conv"]
    assert "Pad + Conv + BatchNormalization + Relu" in compiled.report()


@pytest.mark.parametrize(
    ("model", "calls"),
    [
        (
            encoder,
            [sentences(*size) for size in ((2, 9), (3, 40), (2, 2), (5, 131), (1, 7), (1, 1))],
        ),
        (
            lambda: segmenter("N, 3, H, W"),
            [
                {"x": normal(n, 3, h, w)}
                for n, h, w in (
                    (2, 16, 16),
                    (3, 8, 30),
                    (2, 44, 6),
                    (2, 4, 4),
                    (1, 6, 8),
                    (1, 2, 2),
                )
            ],
        ),
    ],
)
def test_new_sizes_reuse_the_kernels(model, calls, monkeypatch):
    model = model()
    compiled = checked(model, **calls[0])
    with monkeypatch.context() as patch:
        patch.setattr(compiled_kernels, "_emit_here", None)
        patch.setattr("hlprims.generators.workers.Workers", None)
        for inputs in calls[1:4]:
            agree(compiled, model, **inputs)
    for inputs in calls[4:]:  # A size of 1 may compile.
        agree(compiled, model, **inputs)


def test_many_threads_and_an_empty_batch():
    model = classifier("N, 3, 8, 8")
    compiled, calls = (
        compile(model),
        [{"x": integers(2 + i % 3, 3, 8, 8, seed=i)} for i in range(60)],
    )
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(
            list(threads.map(compiled.run, calls)), [reference(model, call) for call in calls]
        )
    assert compiled.run({"x": integers(0, 3, 8, 8)})[0].shape == (0, 5)


def test_a_model_holds_only_its_packed_weights():
    w = normal(1024, 1024)
    model = parsed(
        "(float[8, 1024] x) => (float[8, 1024] y)",
        "p = MatMul(x, w)  y = Mul(p, two)",
        w=w,
        two=2.0,
    )
    compile(model)
    gc.disable()
    tracemalloc.start()
    try:
        compiled = compile(model)
        assert w.nbytes < tracemalloc.get_traced_memory()[0] < 1.2 * w.nbytes, compiled.report()
    finally:
        tracemalloc.stop()
        gc.enable()


def test_bfloat16():
    model = segmenter()
    compiled = compile(model, dtype="bfloat16")
    agree(compiled, model, 0.02)
    assert all("bfloat16" in problem for problem in kernels(compiled)[:-1])  # and then a copy


@pytest.mark.parametrize(("data", "per_channel"), [("QInt8", False), ("QUInt8", True)])
def test_a_quantised_file_stays_in_bytes(data, per_channel, tmp_path):
    inputs = {"x": normal(1, 3, 16, 16)}
    onnx.save(segmenter(), tmp_path / "given.onnx")
    quantization.quant_pre_process(
        tmp_path / "given.onnx", tmp_path / "float.onnx", skip_symbolic_shape=True
    )
    model = quantized(onnx.load(tmp_path / "float.onnx"), [inputs], tmp_path, data, per_channel)
    compiled = checked(model, 0.03, **inputs)
    assert all("uint8" in problem for problem in kernels(compiled))
    assert primitives(compiled).count("conv") == 3


@pytest.mark.parametrize(("unit", "divides"), [(1.0, False), (2.0**-60, True)])
def test_a_layer_in_bytes_counts_in_steps_of_its_result(unit, divides):
    """Scales that are powers of two leave nothing to round but the result."""
    body = """
        a = DequantizeLinear(x, half, low)  w = DequantizeLinear<axis = 0>(bytes, scales, zeros)
        r = DequantizeLinear(skip, fine, low)
        p = Conv(a, w, b)  c = Clip(p, least, most)  s = Add(c, r)
        y = QuantizeLinear(s, step, low)"""
    signature = "(uint8[1, 8, 5, 5] x, uint8[1, 4, 5, 5] skip) => (uint8[1, 4, 5, 5] y)"
    rng = np.random.default_rng(0)
    sizes = {"fine": 0.25, "step": 4.0, "least": -90.0, "most": 700.0}
    model = parsed(
        signature,
        body,
        bytes=rng.integers(-9, 10, (4, 8, 1, 1), np.int8),
        scales=np.float32([1, 0.5, 0.25, 2]) * np.float32(unit),
        zeros=np.zeros(4, np.int8),
        b=np.float32([3, -20, 50, 0]) * np.float32(unit),
        half=0.5,
        low=np.uint8(31),
        **{name: size * unit for name, size in sizes.items()},
    )
    x, skip = (rng.integers(0, 256, (1, channels, 5, 5), np.uint8) for channels in (8, 4))
    compiled = checked(model, 0, x=x, skip=skip)
    (layer,) = (problem for problem in kernels(compiled) if problem.startswith("conv"))
    assert ("quantize(1, 31" not in layer) == divides


def test_a_row_of_the_least_float_survives_bfloat16():
    body = "s = MatMul(x, w)  masked = Add(s, mask)  y = Softmax(masked)"
    mask = np.float32([[0], [np.finfo(np.float32).min]])
    model = parsed("(float[2, 4] x) => (float[2, 3] y)", body, w=normal(4, 3), mask=mask)
    agree(compile(model, dtype="bfloat16"), model, 0.02)


def test_a_coarse_rounding_is_kept_and_its_integers_can_be_read():
    body = """p = MatMul(x, w)  q = QuantizeLinear(p, coarse, zero)
        d = DequantizeLinear(q, coarse, zero)
        y = QuantizeLinear(d, fine, zero)  z = Cast<to = 6>(q)"""
    numbers = {"w": normal(4, 3), "coarse": 0.5, "fine": 0.02, "zero": np.uint8(128)}
    checked(parsed("(float[5, 4] x) => (uint8[5, 3] y, int32[5, 3] z)", body, **numbers), 0)


def test_a_dynamically_quantised_product_is_exact():
    body = "q, scale, zero = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, zero, w_zero)"
    w = np.random.default_rng(0).integers(0, 256, (40, 9), np.uint8)
    checked(parsed("(float[5, 40] x) => (int32[5, 9] y)", body, w=w, w_zero=np.uint8(120)), 0)


def test_old_habits_of_exporters():
    body = "y = Upsample(flat, scales)  flat = Softmax(x)  unused = Neg(y)"
    model = parsed(
        "(float[1, 2, 3, 4] x, float[4] scales) => (float[1, 2, 6, 12] y)",
        body,
        9,
        scales=np.float32([1, 1, 2, 3]),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert [each.name for each in checked(model).inputs] == ["x"]


def test_an_input_that_is_a_shape_a_branch_and_outputs_that_compute_nothing():
    body = """r = Reshape(x, shape)  size = Size(x)  big = Greater(size, five)  z = Identity(x)
        y = If<then_branch = a () => (float[A, B] t) { t = Neg(r) },
               else_branch = b () => (float[A, B] e) { e = Abs(r) }>(big)"""
    model = parsed(
        "(float[N] x, int64[2] shape) => (float[A, B] y, float[N] z, int64 size)", body, five=5
    )
    compiled = compile(model)
    for shape in ([2, 3], [3, 2], [2, 2]):
        agree(compiled, model, x=normal(shape[0] * shape[1]), shape=np.array(shape))


def test_every_missing_operator_is_named_at_once():
    body = "[first] a = Odd(x)  [second] b = Odd(a)  [third] y = com.example.Magic(b)"
    with pytest.raises(
        UnsupportedError, match=r"Odd: 'first', 'second'\n  com.example.Magic: 'third'"
    ):
        compile(parsed("(float[N, 2, 2] x) => (float y)", body))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"X": integers(1, 3, 8, 8)}, ValueError, "name of an input.*'X'"),
        ({}, ValueError, "'x' is missing"),
        ({"x": np.ones((1, 3, 8, 8))}, TypeError, "x is float64, but must be float32"),
        ({"x": integers(1, 8, 8, 3)}, ValueError, r"shape \(1, 8, 8, 3\).*\('N', 3, 8, 8\)"),
        ([integers(1, 3, 8, 8)], TypeError, r"dict with the keys \['x'\]"),
    ],
)
def test_a_wrong_input(inputs, error, message):
    with pytest.raises(error, match=message):
        compile(classifier("N, 3, 8, 8")).run(inputs)


@pytest.mark.parametrize("index", [3, -4, 2**32])
def test_an_index_out_of_range_fails_the_call(index):
    compiled = compile(
        parsed("(int64[2] i) => (float[2, 4] y)", "y = Gather(t, i)", t=normal(3, 4))
    )
    with pytest.raises(
        RuntimeError, match=r"^Gather 'y': -?\d+ is out of range as an index into an axis of 3$"
    ):
        compiled.run({"i": np.array([0, index])})


@pytest.mark.parametrize(
    ("operator", "inputs", "name"),
    [("Resize", ["x", "", "s"], "scales"), ("Expand", ["x", ""], "shape")],
)
def test_a_missing_input_is_named_where_the_opset_has_no_schema(operator, inputs, name):
    model = parsed("(float[2] x) => (float[4] y)", "y = Identity(x)", 7, s=np.float32([2]))
    model.graph.node[0].CopyFrom(onnx.helper.make_node(operator, inputs, ["y"]))
    with pytest.raises(ValueError, match=f"{operator} 'y': its input {name} is missing"):
        compile(model)


def test_a_truncated_file():
    data = classifier().SerializeToString()
    for end in (0, 2, 100, len(data) - 6, len(data) - 1):
        with pytest.raises(ValueError, match="truncated"):
            compile(data[:end])


def test_external_data_comes_only_from_the_models_folder(tmp_path):
    path, data = tmp_path / "in/net.onnx", tmp_path / "in/data"
    path.parent.mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, location="data", size_threshold=0)
    agree(compile(path), classifier())
    with pytest.raises(ValueError, match="give the model's path"):
        compile(path.read_bytes())
    whole = data.read_bytes()
    data.write_bytes(whole[:-1])
    with pytest.raises(ValueError, match="'data', which is truncated"):
        compile(path)
    data.unlink()
    with pytest.raises(FileNotFoundError, match="weights of 'w'"):
        compile(path)
    (tmp_path / "data").write_bytes(whole)
    data.symlink_to(tmp_path / "data")
    model = onnx.load(path, load_external_data=False)
    for location in ("data", "../data", str(tmp_path / "data")):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="outside the model's folder"):
            compile(path)


def test_limits(monkeypatch):
    with pytest.raises(ValueError, match=r"ConstantOfShape 'y'.*limit"):
        compile(parsed("() => (float[A, B] y)", "y = ConstantOfShape(shape)", shape=[10**6, 10**6]))
    monkeypatch.setattr(nodes, "MAX_NODES", 7)
    with pytest.raises(ValueError, match="more than 7 nodes"):
        compile(classifier())


def test_bench_and_tune(tmp_path, capsys, threads):
    path, log = tmp_path / "Net.ONNX", tmp_path / "log"
    path.write_bytes(classifier("N, 3, 8, 8").SerializeToString())
    assert main(["bench", str(path)]) == 2
    assert "--shape x=Nx3x8x8" in capsys.readouterr().err
    given = [str(path), "--shape", "x=1x3x8x8", "--threads", "1"]
    assert main(["bench", *given, "--seconds", "0", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert results["hlprims"]["seconds"] > 0 and results["ONNX Runtime"]["difference"] < 1e-5
    assert main(["tune", *given, "--layers", "1", "--budget", "0.1", "--log", str(log)]) == 0
    assert json.loads(log.read_text().splitlines()[-1])["kind"] == "best"
