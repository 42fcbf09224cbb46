"""Small models that are called thousands of times a second, where the call itself counts."""

import importlib.util
import itertools
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from real_cases import Arrays, Case, Run, made

CALLS = 100
"""In what is timed, since one is too short for the clock."""


def normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def written(path: Path, text: str, weights: Mapping[str, Any]) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> net {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return made(path, partial(onnx.save, model))


def repeated(title: str, file: Path, inputs: Mapping[str, Any]) -> Case:
    return Case(
        f"{title}, {CALLS} calls", [file], lambda run: [run(inputs) for _ in range(CALLS)][-1]
    )


def mlp(folder: Path) -> Case:
    text = """(float[N, 32] x) => (float[N, 8] y) {
        a = Gemm<transB = 1>(x, w0, b0)  b = Relu(a)  c = Gemm<transB = 1>(b, w1, b1)  d = Relu(c)
        e = Gemm<transB = 1>(d, w2, b2)  y = Softmax(e) }"""
    weights = {}
    for i, (inputs, outputs) in enumerate(itertools.pairwise((32, 128, 64, 8))):
        weights |= {f"w{i}": normal(outputs, inputs) / inputs**0.5, f"b{i}": normal(outputs)}
    file = written(folder / "mlp.onnx", text, weights)
    return repeated("An MLP of 32, 128, 64 and 8", file, {"x": normal(1, 32)})


def lstm(steps: int, folder: Path) -> Case:
    text = """(float[T, N, 16] x, float[1, N, 32] h, float[1, N, 32] c)
        => (float[T, 1, N, 32] y, float[1, N, 32] next_h, float[1, N, 32] next_c) {
        y, next_h, next_c = LSTM<hidden_size = 32>(x, w, r, b, , h, c) }"""
    weights = {"w": normal(1, 128, 16) / 4, "r": normal(1, 128, 32) / 6, "b": normal(1, 256) / 4}
    inputs = {"x": normal(steps, 1, 16), "h": normal(1, 1, 32), "c": normal(1, 1, 32)}
    return repeated(
        f"An LSTM of 32, {steps} steps", written(folder / "lstm.onnx", text, weights), inputs
    )


def silero(folder: Path) -> Case:
    """As its package streams: 512 new samples after 64 old ones, and the state of the last call."""
    package = importlib.util.find_spec("silero_vad")
    if not (package and package.origin):
        raise SystemExit("this case needs the package silero-vad")
    time = np.arange(512 * CALLS + 64, dtype=np.float32) / 16000
    sound = (np.sin(900 * time) * np.sin(20 * time) / 3 + normal(len(time)) / 50)[None]
    chunks = [sound[:, 512 * i : 512 * i + 576].copy() for i in range(CALLS)]

    def stream(run: Run) -> Arrays:
        state, rate, scores = np.zeros((2, 1, 128), np.float32), np.array(16000), []
        for chunk in chunks:
            score, state = run({"input": chunk, "state": state, "sr": rate})
            scores.append(score)
        return [np.concatenate(scores), state]

    file = Path(package.origin).parent / "data/silero_vad.onnx"
    return Case(f"Silero VAD, {CALLS} chunks", [file], stream)


CASES = {"mlp": mlp, "lstm_step": partial(lstm, 1), "lstm": partial(lstm, 50), "silero": silero}
