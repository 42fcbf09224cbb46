"""examples/speak.py, on a voice that gives a sample for each id."""

import json
import runpy
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import parsed

EXAMPLE = str(Path(__file__).parents[1] / "examples/speak.py")
SIGNATURE = "(int64[1, N] input, int64[1] input_lengths, float[3] scales) => (float[] output)"
CONFIG = {
    "audio": {"sample_rate": 8000},
    "inference": {"noise_scale": 0.6, "length_scale": 1, "noise_w": 0.3},
    "phoneme_id_map": {symbol: [number] for number, symbol in enumerate("_^$ab ")},
}


def test_phonemes_become_a_wav_file(tmp_path, monkeypatch, capsys):
    def speak(phonemes):
        monkeypatch.setattr("sys.argv", ["speak.py", phonemes, "--voice", "voice.onnx"])
        runpy.run_path(EXAMPLE, run_name="__main__")

    monkeypatch.chdir(tmp_path)
    body = "ids = Cast<to = 1>(input)  output = Div(ids, four)"
    onnx.save(parsed(SIGNATURE, body, four=4.0), "voice.onnx")
    Path("voice.onnx.json").write_text(json.dumps(CONFIG))
    with pytest.raises(SystemExit):
        speak("abz")
    assert "no phoneme 'z'" in capsys.readouterr().err and not Path("speech.wav").exists()
    speak("a b\n")
    with wave.open("speech.wav") as file:
        samples, rate = np.frombuffer(file.readframes(99), np.int16), file.getframerate()
    assert (samples.tolist(), rate) == ([8192, 0, 24575, 0, 32767, 0, 32767, 0, 16384], 8000)
