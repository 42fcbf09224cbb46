"""What data can do to a model: a loop that never ends, and sizes that are enormous."""

import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx_models import parsed
from programs import run, sanitized
from support import BEST

import hlprims as hp
import hlprims.onnx

NUMBERS = {"yes": True}


def endless():
    body = """y = Loop(, yes, x) <body = b (int64 i, bool go, int64 old) => (bool on, int64 new) {
        new = Identity(old)  is = Equal(i, old)  on = Not(is) }>"""
    return parsed("(int64 x) => (int64 y)", body, **NUMBERS)


def filled():
    body = "all = Expand(x, shape)  y = Neg(all)"
    return parsed("(float x, int64[2] shape) => (float[] y)", body)


@pytest.fixture(params=["compiled", "bundled"])
def ready(request, tmp_path):
    def make(model):
        compiled = hlprims.onnx.compile(model)
        if request.param == "compiled":
            return compiled
        return hp.load(hp.build(compiled, tmp_path / "net", targets=[BEST]))

    return make


def test_a_loop_that_never_ends_can_be_interrupted(ready):
    model = ready(endless())
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            model.run({"x": np.array(-1)})
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert model.run({"x": np.array(7)}) == [7]


@pytest.mark.parametrize("shape", [(2**30, 1), (2**20, 2**20), (2**62, 2**62), (2**40, 1), (-3, 1)])
def test_an_enormous_size_is_refused(shape):
    model, x = hlprims.onnx.compile(filled()), np.array(2, np.float32)
    with pytest.raises(ValueError, match=rf"Expand.*(too large: \d+ bytes|shape \({shape[0]}, )"):
        model.run({"x": x, "shape": np.array(shape)})
    assert model.run({"x": x, "shape": np.array([1, 2])})[0].tolist() == [[-2, -2]]


def test_memory_shrinks_after_a_large_request():
    model, x = hlprims.onnx.compile(filled()), np.array(2, np.float32)
    held = []
    for side in (4000, 10):
        (y,) = model.run({"x": x, "shape": np.array([side, side])})
        assert y.shape == (side, side)
        assert y[0, 0] == y[-1, -1] == -2
        (workspace,) = model._resources.workspaces
        held.append(len(workspace.view(-2)))
    assert held[0] >= 64e6 > 1e5 > held[1]


def test_a_stack_keeps_its_rows_as_its_room_grows():
    body = """y = Loop(, yes) <body = b (int64 i, bool go) => (bool on, int64 row) {
        on = Less(i, last)  row = Identity(i) }>"""
    model = hlprims.onnx.compile(parsed("(int64 last) => (int64[] y)", body, **NUMBERS))
    np.testing.assert_array_equal(*model.run({"last": np.array(10**6 - 1)}), np.arange(10**6))


def test_sizes_with_no_bound_from_c(tmp_path, monkeypatch):
    flags, prefix = sanitized("address,undefined", tmp_path)
    monkeypatch.setenv("CC", " ".join(["cc", *flags]))
    folder = hp.build(hlprims.onnx.compile(filled()), tmp_path / "net", targets=[BEST])
    sources = Path(__file__).parents[1] / "c/unbounded.c", folder / "lib/libnet.a"
    program = tmp_path / "unbounded"
    run("cc", *flags, "-Wall", "-Werror", f"-I{folder}/include", *sources, "-lm", "-o", program)
    command = [*prefix, program, folder / "share/net/weights.bin"]
    done = subprocess.run(command, capture_output=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, b"")
