"""Text to speech. Each call speaks three sentences, so that its sizes keep changing."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from real_cases import Arrays, Case, Run, largest_error, made, onnx_runtime

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = (
    "həlˈoʊ wˈɜːld!",  # noqa: RUF001
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "ɡˈʊd mˈɔːɹnɪŋ, hˈaʊ ɑːɹ jˈuː?",  # noqa: RUF001
)
TAPS = (
    "/encoder/Div_output_0",
    "/decoder/decoder/Unsqueeze_output_0",
    "/decoder/decoder/generator/Where_1_output_0",
)
"""Kokoro's durations, its pitch, and the phases of the tone that it makes from that pitch."""


def piper(_: Path) -> Case:
    """Both engines draw their noise, and then scale it by 0."""
    path, config = (hf_hub_download(PIPER[0], PIPER[1] + end) for end in ("", ".json"))
    table = json.loads(Path(config).read_bytes())["phoneme_id_map"]
    rows = [np.array([[table[s][0] for s in "_".join(f"^{each}$")]]) for each in SENTENCES]
    scales = np.array([0, 1, 0], np.float32)
    calls = [{"input": r, "input_lengths": np.array([r.size]), "scales": scales} for r in rows]
    return Case("Piper, three sentences", [path], lambda run: [run(call)[0] for call in calls])


def kokoro(folder: Path, file: str, title: str, tolerance: float) -> Case:
    """A voice is a vector of style, and any vector takes the same arithmetic.

    No two engines give one waveform, since a rounding can add a frame or turn the phase of a faint
    bin. So the file also puts out `TAPS`, and ONNX Runtime checks each stage from our values.
    """
    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    rows = [np.array([[tokenizer["model"]["vocab"][s] for s in f"${each}$"]]) for each in SENTENCES]
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    calls = [{"input_ids": row, "style": style, "speed": np.ones(1, np.float32)} for row in rows]

    def write(path: str) -> None:
        model = onnx.load(hf_hub_download(KOKORO, f"onnx/{file}"))
        model.graph.output.extend(map(_floats, TAPS))
        onnx.save(model, path)

    def error(ours: Arrays, _: Arrays) -> float:
        follow, errors = _following(path), []
        for i, call in enumerate(calls):
            sound, *taps = ours[i * (1 + len(TAPS)) :][: 1 + len(TAPS)]
            theirs = follow(call | dict(zip(TAPS, taps, strict=True)))
            errors.append(largest_error([sound, *taps[:-1]], theirs[:-1]))
        return float(np.max(errors))

    def speak(run: Run) -> Arrays:
        return [output for call in calls for output in run(call)]

    path = made(folder / f"kokoro_{file}", write)
    return Case(f"{title}, three sentences", [path], speak, tolerance, error)


def _floats(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)


def _following(path: Path) -> Run:
    """Return a model that works out each of `TAPS`, but goes on with a value that it is given."""
    model = onnx.load(path)
    own = {name: f"{name}/own" for name in TAPS}
    for node in model.graph.node:
        node.output[:] = [own.get(name, name) for name in node.output]
    for output in model.graph.output:
        output.name = own.get(output.name, output.name)
    model.graph.input.extend(map(_floats, TAPS))
    return onnx_runtime(model.SerializeToString())


CASES = {
    "piper": piper,
    "kokoro": partial(kokoro, file="model.onnx", title="Kokoro", tolerance=0.02),
    "kokoro_int8": partial(
        kokoro, file="model_quantized.onnx", title="Kokoro in int8", tolerance=0.4
    ),
}
