"""The first files of each format, byte for byte, still open. Never make these files again."""

import json
import platform
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import integers, needs

import hlprims as hp
from hlprims import explore
from hlprims.runtime import cpu

STORED = Path(__file__).parents[1] / "data/format1"
TUNED = [
    ("conv", "mb1ic16oc16ih12kh3sh2"),
    ("conv_backward_weights", "mb1ic16oc16ih8kh1"),
    ("gemm", "24x32:32x48"),
    ("max_pool", "mb1ic16ih12kh2sh2"),
]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86 code")
@pytest.mark.parametrize("isa", ["sse41", "avx2"])
def test_a_bundle(isa):
    needs(isa)
    bundle = hp.load(STORED / "bundle")
    x, w, bias = np.moveaxis(integers(2, 9, 4, 4), -1, 1), integers(8, 4, 3, 3), integers(8)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
    y = (np.einsum("nihwyx,oiyx->nohw", windows, w) + bias[:, None, None]).clip(0)
    assert_array_equal(bundle.layer(x, w, bias, isa=isa), y)
    assert_array_equal(hp.plan(bundle.layer, x, hp.constant(w), bias, isa=isa)(x, bias), y)
    a, b = integers(7, 5), integers(5, 4, seed=1)
    assert_array_equal(bundle.product(a, b, isa=isa), a @ b)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("op", "text"), TUNED)
def test_a_tuning_log(op, text, monkeypatch, threads):
    needs("sse41")
    entries = map(json.loads, (STORED / "tuned.jsonl").read_text().splitlines())
    (best,) = [entry for entry in entries if (entry["kind"], entry["op"]) == ("best", op)]
    monkeypatch.setenv("HLPRIMS_TUNING_LOG", str(STORED / "tuned.jsonl"))
    monkeypatch.setattr(cpu, "model", lambda: best["cpu"])
    threads(1)
    knobs = explore.knobs_of(explore.problem(op, text), isa="sse41")
    assert best["knobs"].items() <= asdict(knobs).items()
    assert explore.attempt(explore.problem(op, text), knobs, isa="sse41", seconds=0.001).error == 0


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86 code")
def test_a_models_bundle():
    needs("sse41")
    model, x = hp.load(STORED.parent / "format2/bundle"), integers(3, 5)
    assert model.inputs == (("x", (3, 5), "float32"),)
    (y,) = model.run({"x": x})
    assert_array_equal(y, (x @ (np.arange(20).reshape(5, 4) - 9) + 1).clip(0))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86 code")
def test_a_models_bundle_for_a_range():
    needs("sse41")
    model = hp.load(STORED.parent / "format3/bundle")
    assert model.inputs == (("x", (range(1, 10, 2), 5), "float32"),)
    for x in (integers(1, 5), integers(9, 5)):
        y, places = model.run({"x": x})
        assert_array_equal(y, x @ (np.arange(20).reshape(5, 4) - 9))
        assert_array_equal(places, np.nonzero(x.ravel()))
