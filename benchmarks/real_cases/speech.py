"""Text to speech. Each call speaks three sentences, so that its sizes keep changing."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from real_cases import Arrays, Case, Run, largest_error

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENTENCES = (
    "həlˈoʊ wˈɜːld!",  # noqa: RUF001
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "ɡˈʊd mˈɔːɹnɪŋ, hˈaʊ ɑːɹ jˈuː?",  # noqa: RUF001
)
FRAME = 512


def piper(_: Path) -> Case:
    """Both engines draw their noise, and then scale it by 0."""
    path, config = (hf_hub_download(PIPER[0], PIPER[1] + end) for end in ("", ".json"))
    table = json.loads(Path(config).read_bytes())["phoneme_id_map"]
    rows = [np.array([[table[s][0] for s in "_".join(f"^{each}$")]]) for each in SENTENCES]
    scales = np.array([0, 1, 0], np.float32)
    calls = [{"input": r, "input_lengths": np.array([r.size]), "scales": scales} for r in rows]
    return Case("Piper, three sentences", [path], lambda run: [run(call)[0] for call in calls])


def kokoro(
    _: Path, file: str = "model.onnx", title: str = "Kokoro", tolerance: float = 0.1
) -> Case:
    """A voice is a vector of style, and any vector takes the same arithmetic."""
    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    rows = [np.array([[tokenizer["model"]["vocab"][s] for s in f"${each}$"]]) for each in SENTENCES]
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10

    def speak(run: Run) -> Arrays:
        speed = np.ones(1, np.float32)
        return [run({"input_ids": row, "style": style, "speed": speed})[0] for row in rows]

    path = hf_hub_download(KOKORO, f"onnx/{file}")
    return Case(f"{title}, three sentences", [path], speak, tolerance, spectral_error)


def spectral_error(ours: Arrays, theirs: Arrays) -> float:
    """Kokoro feeds itself phases, which a rounding can turn by 2 pi. So compare magnitudes."""

    def spectra(sounds: Arrays) -> Arrays:
        frames = (np.lib.stride_tricks.sliding_window_view(s.ravel(), FRAME) for s in sounds)
        return [abs(np.fft.rfft(each[:: FRAME // 4] * np.hanning(FRAME))) for each in frames]

    return largest_error(spectra(ours), spectra(theirs))


CASES = {"piper": piper, "kokoro": kokoro}
