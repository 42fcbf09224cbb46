"""Speak a sentence of phonemes into a WAV file, with one of Piper's voices running on hlprims.

Needs `pip install ".[examples]"`, and downloads a voice from Hugging Face on its first run.
`espeak-ng -q --ipa -v en-us "Some text."` prints the phonemes of a text.
"""

import argparse
import json
import time
import unicodedata
import wave
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import hlprims.onnx

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
START, PAUSE, END = "^", "_", "$"


def ids_of(phonemes: str, table: Mapping[str, Sequence[int]]) -> list[int]:
    """A voice was trained with a pause after each symbol."""
    symbols = unicodedata.normalize("NFD", " ".join(phonemes.split()))
    if unknown := sorted(set(symbols) - set(table)):
        raise ValueError(f"the voice has no phoneme {', '.join(map(repr, unknown))}")
    return [number for symbol in PAUSE.join([START, *symbols, END]) for number in table[symbol]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phonemes", nargs="?", default=SENTENCE)
    parser.add_argument("-o", "--output", type=Path, default="speech.wav")
    parser.add_argument("--voice", help="another voice's .onnx file, beside its .onnx.json")
    options = parser.parse_args()
    voice, description = (
        options.voice + end if options.voice else hf_hub_download(VOICES, VOICE + end)
        for end in ("", ".json")
    )
    try:
        config = json.loads(Path(description).read_bytes())
        ids = ids_of(options.phonemes, config["phoneme_id_map"])
    except (OSError, ValueError) as error:
        parser.error(str(error))

    start = time.perf_counter()
    model = hlprims.onnx.compile(voice)
    compiled = time.perf_counter()
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    inputs = {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array(scales, np.float32),
        "sid": np.array([0], np.int64),  # Only a voice with several speakers takes it.
    }
    sound = model.run({each.name: inputs[each.name] for each in model.inputs})[0].ravel()
    spoken, rate = time.perf_counter(), config["audio"]["sample_rate"]

    with options.output.open("wb") as file, wave.open(file) as recording:
        recording.setnchannels(1)
        recording.setsampwidth(2)
        recording.setframerate(rate)
        recording.writeframes(np.rint(sound.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    print(
        f"{options.output}: {sound.size / rate:.1f} s of speech in {spoken - compiled:.2f} s, "
        f"after {compiled - start:.1f} s to compile"
    )


if __name__ == "__main__":
    main()
