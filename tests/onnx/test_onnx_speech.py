"""What models of speech are made of: lengths that follow from data, and long signals."""

import numpy as np
import pytest
from onnx_models import agree, checked_in_one_plan, normal, parsed, primitives

import hlprims.onnx
from hlprims.bundles import coverage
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


@pytest.mark.slow
@pytest.mark.parametrize(("taps", "options"), [(8, "pads = [7, 0]"), (3, "dilations = [3]")])
def test_a_long_or_dilated_filter_is_cut_into_short_ones(taps, options):
    weights = {"w": normal(128, 128, taps), "b": normal(128)}
    samples = [{"x": normal(*sizes)} for sizes in [(2, 128, 200), (1, 128, 7), (3, 128, 101)]]
    signature, body = "(float[B, 128, N] x) => (float[] y)", f"y = Conv<{options}>(x, w, b)"
    model = checked_in_one_plan(signature, body, samples, **weights)
    assert model.report().count("winograd") == (taps + 4) // 5
    (x := normal(1, 128, 99))[0, 5, 50] = np.nan
    assert np.isnan(model.run({"x": x})[0]).sum() == 128 * taps


def test_a_real_bin_has_the_phase_that_pytorch_gives_it():
    body = """z = STFT(x, step, window)  re, im = Split<axis = -1>(z)
        slope = Div(im, re)  angle = Atan(slope)  up = Add(angle, pi)  down = Sub(angle, pi)
        is_up = Greater(im, zero)  turned = Where(is_up, up, down)
        is_left = Less(re, zero)  y = Where(is_left, turned, angle)"""
    window, x = np.float32(np.hanning(21)[:-1]), normal(1, 100)
    x[:, 80:] = 0
    numbers = {"step": np.int64(20), "pi": np.float32(np.pi), "zero": np.float32(0)}
    model = parsed("(float[1, 100] x) => (float[] y)", body, window=window, **numbers)
    phases = hlprims.onnx.compile(model).run({"x": x})[0][0, ..., 0]
    expected = np.angle(np.fft.rfft(x.reshape(5, 20) * window))
    assert (expected[:4, ::10] == np.pi).any() and np.isfinite(phases).all()
    np.testing.assert_allclose(phases[:4], expected[:4], atol=1e-4)


def test_all_uses_of_a_mask_share_one_count():
    body = """mask = Greater(x, zero)  read = NonZero(mask)  shape = Shape(x)
        again = Expand(mask, shape)  written = NonZero(again)  y = Add(read, written)"""
    source = OnnxSource(parsed("(float[N] x) => (int64[] y)", body, zero=np.float32(0)))
    assert Planner(source, source.inputs, "float32", "auto", {}).sketch([(9,)]).guards.stages == 1


def test_a_bundle_needs_no_plan_for_each_layer_that_too_many_frames_would_overflow(monkeypatch):
    body = "steps = Range(zero, count, one)  f = Cast<to = 1>(steps)  y0 = Unsqueeze(f, axes)"
    body += "".join(f"  y{i + 1} = ConvTranspose<strides = [4]>(y{i}, w)" for i in range(6))
    numbers = {"zero": np.int64(0), "one": np.int64(1), "axes": [0, 1], "w": normal(1, 1, 4)}
    source = OnnxSource(parsed("(int64 count) => (float[] y6)", body, **numbers))
    monkeypatch.setattr(coverage, "MAX_PLANS", 5)
    planner = Planner(source, source.inputs, "float32", "auto", {})
    assert coverage.Coverage(planner, ["avx2"]).lent == {0}


def test_a_size_of_0_has_no_axis_to_copy():
    model = parsed("(float[4] x) => (float[] y)", "y = Reshape(x, shape)", shape=[4, 0])
    with pytest.raises(ValueError, match=r"a 0 in \(4, 0\) copies an axis that shape \(4,\) lacks"):
        hlprims.onnx.compile(model)
