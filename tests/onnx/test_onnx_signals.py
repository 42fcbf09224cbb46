"""Fourier transforms, against NumPy's."""

import numpy as np
import pytest
from onnx_models import agree, normal, parsed

import hlprims.onnx
from hlprims.onnx.source import OnnxSource


def assert_near(found, expected, tolerance=2e-6):
    found = found @ [1, 1j][: found.shape[-1]]
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, 0, tolerance * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("length", [15, 1200, 521])
def test_by_a_table_by_factors_and_by_a_chirp(length):
    body = """y = DFT(x, length, axis)  back = DFT<inverse = 1, onesided = 1>(x, length, axis)"""
    numbers = {"length": np.int64(length), "axis": np.int64(0)}
    model = parsed("(float[600, 3, 2] x) => (float[] y, float[] back)", body, 20, **numbers)
    x = normal(600, 3, 2)
    y, back = hlprims.onnx.compile(model).run({"x": x})
    assert_near(y, np.fft.fft(x @ [1, 1j], length, 0))
    assert_near(back, np.fft.irfft(x @ [1, 1j], length, 0))


@pytest.mark.slow
def test_one_plan_serves_many_lengths(monkeypatch):
    body = "y = DFT<onesided = 1>(x)  back = DFT<inverse = 1>(x)"
    model = hlprims.onnx.compile(parsed("(float[B, N, 1] x) => (float[] y, float[] back)", body))
    monkeypatch.setattr(OnnxSource, "translate", None)
    for shape in [(2, 64), (1, 255), (3, 1), (2, 2), (4, 97)]:
        x = normal(*shape, 1)
        y, back = model.run({"x": x})
        assert_near(y, np.fft.rfft(x[..., 0]))
        assert not y[:, [0, 0 if shape[1] % 2 else -1], 1].any()
        assert_near(back, np.fft.ifft(x[..., 0]))


def test_a_long_signal_needs_no_square_table():
    model = hlprims.onnx.compile(parsed("(float[1, 262144, 1] x) => (float[] y)", "y = DFT(x)"))
    x = normal(1, 1 << 18, 1)
    assert_near(model.run({"x": x})[0], np.fft.fft(x[..., 0].astype(float)))


def test_a_mel_spectrogram_of_any_length():
    body = """window = HammingWindow(length)  y = STFT(x, step, window)
        power = ReduceSumSquare<axes = [-1], keepdims = 0>(y)
        bands = MelWeightMatrix(count, length, rate, low, high)  mel = MatMul(power, bands)"""
    numbers = {"length": 400, "step": 160, "count": 80, "rate": 16000}
    numbers = {name: np.int64(n) for name, n in numbers.items()} | {"low": 20.0, "high": 8000.0}
    model = parsed("(float[B, N, 1] x) => (float[] y, float[] mel)", body, **numbers)
    compiled = hlprims.onnx.compile(model)
    for shape in [(2, 1000), (1, 400), (1, 2345)]:
        agree(compiled, model, 1e-4, x=normal(*shape, 1))
    with pytest.raises(ValueError, match="399 samples do not fill a frame of 400"):
        compiled.run({"x": normal(1, 399, 1)})


def test_windows_of_any_size():
    body = "n = Size(x)  hann = HannWindow<periodic = 0>(n)  blackman = BlackmanWindow(n)"
    model = hlprims.onnx.compile(parsed("(float[N] x) => (float[] hann, float[] blackman)", body))
    for size in (2, 7, 64):
        hann, blackman = model.run({"x": normal(size)})
        np.testing.assert_allclose(hann, np.hanning(size), atol=1e-7)
        np.testing.assert_allclose(blackman, np.blackman(size + 1)[:-1], atol=1e-7)
