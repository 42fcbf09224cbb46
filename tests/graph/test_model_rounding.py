"""A rewrite adds no rounding before a step, int8 leaves none out, and products flush denormals."""

import numpy as np
import pytest
from onnx_models import checked, kernels, parsed, primitives
from support import integers

import hlprims as hp
import hlprims.onnx

DENORMAL, LARGE = np.float32(2.0**-130), np.float32(2.0**100)


@pytest.mark.parametrize("step", ["Floor(d)", "Ceil(d)", "Cast<to = 6>(d)", "Equal(d, whole)"])
def test_a_whole_quotient_stays_whole(step):
    whole = np.arange(-60, 60, dtype=np.float32).reshape(10, 12)
    body = f"p = MatMul(x, w)  d = Div(p, c)  s = {step}  y = Cast<to = 1>(s)"
    given = {"w": np.eye(12, dtype=np.float32), "c": 47.0, "whole": whole}
    checked(parsed("(float[10, 12] x) => (float[10, 12] y)", body, **given), 0, x=whole * 47)


@pytest.mark.parametrize(
    "mean",
    ["ReduceMean<axes = [3]>(x)", "AveragePool<kernel_shape = [1, 41]>(x)", "GlobalAveragePool(x)"],
)
def test_a_whole_mean_stays_whole(mean):
    x = np.arange(1, 65, dtype=np.float32).reshape(1, 64, 1, 1).repeat(41, 3)
    model = parsed("(float[1, 64, 1, 41] x) => (float[1, 64, 1, 1] y)", f"m = {mean}  y = Floor(m)")
    checked(model, 0, x=x)


def test_whole_sums_of_a_convolution_stay_whole():
    signature = "(float[1, 32, 24, 24] x) => (float[1, 32, 11, 11] y)"
    body = "c = Conv(x, w)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)  y = Floor(p)"
    checked(parsed(signature, body, w=integers(32, 32, 3, 3)), 0, x=integers(1, 32, 24, 24))


def pair(source, result, scale):
    return f"""{result}_bytes = QuantizeLinear({source}, {scale}, zero)
        {result} = DequantizeLinear({result}_bytes, {scale}, zero) """


@pytest.mark.parametrize("factor", [0.5, 1, 2])
def test_every_rounding_along_a_path_of_residuals_is_taken(factor):
    body = pair("x", "v0", "s0") + "w = DequantizeLinear(bytes, t) "
    for i in range(4):
        body += f"c{i} = Conv(v0, w)  {pair(f'c{i}', f'r{i}', f's{i}')}  a{i} = Add(r{i}, v{i}) "
        body += pair(f"a{i}", f"v{i + 1}", f"s{i + 1}")
    given = {f"s{i}": 0.25 * factor**i for i in range(5)}
    given |= {"zero": np.uint8(120), "t": 2.0**-5, "bytes": integers(8, 8, 1, 1).astype(np.int8)}
    model = parsed("(float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] v4)", body, **given)
    layers = [text for text in kernels(checked(model, 0)) if text.startswith("conv")]
    assert any("add" in text for text in layers)
    assert not any("div" in text for text in layers)


@pytest.mark.parametrize("count", [1, 3])
def test_a_denormal_counts_as_0_in_a_models_products_and_nowhere_else(count, threads):
    threads(count)
    x, w = np.full((8, 4, 64, 64), LARGE), np.full((16, 4, 1, 1), DENORMAL)
    model = parsed(
        "(float[8, 4, 64, 64] x, int64[1] i) => (float[8, 16, 64, 64] y, float[1, 4, 64, 64] z)",
        "y = Conv(x, w)  scaled = Mul(x, tiny)  z = Gather(scaled, i)",
        w=w,
        tiny=DENORMAL,
    )
    compiled = hlprims.onnx.compile(model)
    y, z = compiled.run({"x": x, "i": np.array([7])})
    assert not y.any()
    assert (z == 2.0**-30).all()
    with pytest.raises(RuntimeError, match="Gather"):
        compiled.run({"x": x, "i": np.array([8])})
    assert DENORMAL * LARGE == 2.0**-30
    assert (hp.conv(x, w) == 2.0**-28).all()


def test_a_gate_is_one_kernel_and_a_concatenation_rounds_in_those_before_it():
    body = pair("x", "v", "s") + "w = DequantizeLinear(bytes, t)  c = Conv(v, w) "
    body += pair("c", "r", "u") + "g = Sigmoid(r) " + pair("g", "gate", "fine")
    body += "m = Mul(r, gate) " + pair("m", "p", "s") + "d = Conv(v, w) "
    body += pair("d", "q", "s") + "j = Concat<axis = 1>(p, q) "
    given = {"s": 0.03, "u": 0.047, "fine": 0.0075, "t": 0.1137, "zero": np.uint8(120)}
    given["bytes"] = integers(16, 16, 1, 1).astype(np.int8)
    signature = "(float[1, 16, 6, 6] x) => (float[1, 32, 6, 6] y)"
    model = parsed(signature, body + pair("j", "y", "u"), **given)
    compiled = checked(model, 0)
    # The first and the last go from floats and back to them.
    assert primitives(compiled) == ["elementwise", "conv", "elementwise", "conv", "elementwise"]
    assert kernels(compiled)[2].count("round_to_step") == 2
