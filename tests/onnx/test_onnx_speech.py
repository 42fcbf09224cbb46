"""What models of speech are made of: lengths that follow from data, and long signals."""

import numpy as np
import pytest
from onnx_models import agree, checked_in_one_plan, normal, parsed, primitives

import hlprims.onnx
from hlprims.graph.planner import Planner
from hlprims.onnx.source import OnnxSource


def test_a_norm_over_predicted_frames_is_one_kernel():
    body = """frames = Slice(x, zero, count, two)  a = Conv<pads = [1, 1]>(frames, w)
        mean = ReduceMean<axes = [2]>(a)  centred = Sub(a, mean)  squares = Mul(centred, centred)
        variance = ReduceMean<axes = [2]>(squares)  shifted = Add(variance, eps)
        deviation = Sqrt(shifted)  y = Div(centred, deviation)"""
    samples = [{"x": normal(1, 16, 700), "count": np.int64([n])} for n in (9, 700, 100)]
    signature = "(float[1, 16, N] x, int64[1] count) => (float[] y)"
    numbers = {"zero": [0], "two": [2], "eps": 1e-5, "w": normal(16, 16, 3)}
    used = primitives(checked_in_one_plan(signature, body, samples, **numbers))
    assert "layer_norm" in used and "reduce" not in used


def test_phases_at_a_30th_of_the_rate():
    body = 'slow = Resize<mode = "linear">(x, , scales)  y = CumSum(slow, axis)'
    samples = [{"x": abs(normal(1, 2, n)).cumsum(2)} for n in (30, 89, 90, 6000)]
    numbers = {"scales": np.float32([1, 1, 1 / 30]), "axis": np.int64(2)}
    checked_in_one_plan("(float[1, 2, N] x) => (float[] y)", body, samples, **numbers)


@pytest.mark.parametrize("options", ["exclusive = 0", "exclusive = 1, reverse = 1"])
def test_running_sums_of_any_length(options):
    body = f"""y = CumSum<{options}>(x, axis)  z = CumSum<{options}>(n, axis)
        folded = CumSum<{options}>(table, axis)"""
    signature = "(float[2, N, 300] x, int64[1, N] n) => (float[] y, int64[] z, float[] folded)"
    samples = [{"x": normal(2, n, 300), "n": np.full((1, n), 2**40 + 1)} for n in (5, 1, 600)]
    checked_in_one_plan(signature, body, samples, axis=np.int64(1), table=normal(2, 5))


def test_an_input_that_is_left_out_is_no_output_that_is_left_out():
    body = """hidden, unread = RNN<hidden_size = 8>(x, w, r)  y = Resize(hidden, , scales)"""
    weights = {"w": normal(1, 8, 4), "r": normal(1, 8, 8), "scales": np.float32([1, 1, 1, 2])}
    assert not OnnxSource(parsed("(float[T, 1, 4] x) => (float[] y)", body, **weights)).settings


def test_no_plan_is_foreseen_for_a_sentence_shorter_than_a_window():
    body = """limit = Unsqueeze(lengths, one)  start = Slice(x, zero, five, one)
        y = Add(start, limit)"""
    signature = "(int64[B, N] x, int64[B] lengths) => (int64[] y)"
    model = parsed(signature, body, zero=[0], one=[1], five=[5])
    source = OnnxSource(model)
    planner = Planner(source, source.inputs, "float32", "auto", {})
    assert planner.guess()[0] == [(2, 64), (2,)]
    assert len(list(planner.foreseen())) == 1
    agree(hlprims.onnx.compile(model), model, x=np.int64([[7]]), lengths=np.int64([1]))


@pytest.mark.parametrize(("taps", "options"), [(8, "pads = [7, 0]"), (3, "dilations = [3]")])
def test_a_long_or_dilated_filter_is_cut_into_short_ones(taps, options):
    weights = {"w": normal(128, 128, taps), "b": normal(128)}
    samples = [{"x": normal(*sizes)} for sizes in [(2, 128, 200), (1, 128, 7), (3, 128, 101)]]
    signature, body = "(float[B, 128, N] x) => (float[] y)", f"y = Conv<{options}>(x, w, b)"
    model = checked_in_one_plan(signature, body, samples, **weights)
    assert model.report().count("winograd") == (taps + 4) // 5
    (x := normal(1, 128, 99))[0, 5, 50] = np.nan
    assert np.isnan(model.run({"x": x})[0]).sum() == 128 * taps


def test_a_faint_bin_of_a_short_frame_has_a_phase():
    window, x = np.float32(np.hanning(21)[:-1]), np.full((1, 40), -0.0215, np.float32)
    model = parsed("(float[1, 40] x) => (float[] y)", "y = STFT(x, s, w)", s=np.int64(5), w=window)
    (y,) = hlprims.onnx.compile(model).run({"x": x})
    expected = np.fft.rfft(x[0, :20].astype(float) * window).real
    np.testing.assert_allclose(y[0, 2, :, 0], expected, 1e-5)
