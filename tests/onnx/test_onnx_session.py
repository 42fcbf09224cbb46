"""ONNX Runtime's interface, and a choice of a model's values as its outputs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import normal, parsed
from support import product_types

import hlprims as hp
import hlprims.onnx
from hlprims.cli import main

X = np.float32([[1, -2], [3, 4]])


def network(last="Neg"):
    body = f"a = Add(x, w)  r = Relu(a)  y = {last}(r)  n = Shape(r)"
    model = parsed("(float[N, 2] x, float[2] w) => (float[N, ?] y, int64[2] n)", body, w=X[1])
    model.producer_name, model.doc_string = "a test", "two outputs"
    onnx.helper.set_model_props(model, {"classes": "cat dog"})
    return model


def test_a_session_answers_as_onnx_runtime_does():
    data = network().SerializeToString()
    ours, theirs = (
        each.InferenceSession(data, providers=["CPUExecutionProvider"])
        for each in (hlprims.onnx, onnxruntime)
    )
    for getter in ("get_inputs", "get_overridable_initializers"):
        found, expected = (getattr(each, getter)() for each in (ours, theirs))
        assert found == [(arg.name, arg.type, arg.shape) for arg in expected]
    assert ours.get_outputs() == [("y", "tensor(float)", ["N", None]), ("n", "tensor(int64)", [2])]
    for field, value in ours.get_modelmeta()._asdict().items():
        assert value == getattr(theirs.get_modelmeta(), field)
    assert ours.get_providers() == theirs.get_providers()
    held = onnxruntime.OrtValue.ortvalue_from_numpy(X)
    for names, feed in [(None, {"x": X}), (["n", "y"], {"x": X.tolist(), "w": X[0]})]:
        np.testing.assert_equal(ours.run(names, feed), theirs.run(names, feed))
    np.testing.assert_equal(ours.run(["y"], {"x": held}), theirs.run(["y"], {"x": X}))
    with pytest.raises(ValueError, match="not 'Y'; did you mean 'y'"):
        ours.run(["Y"], {"x": X})


@pytest.mark.parametrize("engine", [onnxruntime, hlprims.onnx])
def test_bindings_and_ort_values(engine, tmp_path):
    onnx.save(network(), path := tmp_path / "net.onnx")
    session, held = engine.InferenceSession(path), onnxruntime.OrtValue.ortvalue_from_numpy(X)
    assert session._model_path == str(path)
    assert session.run_with_ort_values(["n"], {"x": held})[0].numpy().tolist() == [2, 2]
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("n")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [[2, 2], -(X + X[1])])
    np.testing.assert_equal(binding.get_outputs()[1].numpy(), -(X + X[1]))


def test_the_array_of_an_ort_value_outlives_it():
    model = parsed("(float[N] x) => (float[N] y)", "y = Neg(x)")
    session = hlprims.onnx.InferenceSession(model.SerializeToString())
    feeds = ({"x": np.full(1 << 15, -number, np.float32)} for number in range(3))
    results = [session.run_with_ort_values(None, feed)[0].numpy() for feed in feeds]
    assert list(map(set, results)) == [{0}, {1}, {2}]


THREADS = """
import os, sys, types, numpy as np, hlprims.onnx
def workers():
    names = (open(f"/proc/self/task/{task}/comm").read() for task in os.listdir("/proc/self/task"))
    return sum(name == "hlprims\\n" for name in names)
def run(count):
    options = types.SimpleNamespace(intra_op_num_threads=count)
    hlprims.onnx.InferenceSession(sys.argv[1], options).run(None, {"x": x})
    return workers()
x = np.ones((1 << 20, 2), np.float32)
hlprims.set_num_threads(2)
print(run(1), run(0), run(4), run(2), hlprims.get_num_threads(), "onnxruntime" in sys.modules)
"""


def test_a_session_has_its_own_count_of_threads(tmp_path):
    onnx.save(network(), path := tmp_path / "net.onnx")
    found = subprocess.check_output([sys.executable, "-c", THREADS, path], text=True)
    assert found.split() == ["0", "1", "3", "3", "2", "False"]


def test_sessions_run_side_by_side():
    def answers(count):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = count
        session = hlprims.onnx.InferenceSession(network(), options)
        return all(np.all(session.run(["y"], {"x": x})[0] == [-4, -5]) for _ in range(20))

    x, before = np.ones((1 << 17, 2), np.float32), hp.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(answers, [1, 2, 3]))
    assert hp.get_num_threads() == before
    hp.set_num_threads(before)  # It ends the workers that only a session wanted.


def test_any_values_can_be_the_outputs():
    model = hlprims.onnx.compile(network("Unheard"), outputs=["r", "x", "a", "w"])
    assert model.outputs[0] == ("r", ("N", 2), "float32")
    np.testing.assert_equal(model.run({"x": -X}), [(X[1] - X).clip(0), -X, X[1] - X, X[1]])
    assert "Relu" not in hlprims.onnx.compile(network(), {"x": (2, 2)}, outputs=["a"]).report()
    with pytest.raises(ValueError, match="no value 'rr'; did you mean 'r'"):
        hlprims.onnx.compile(network(), outputs=["rr"])
    with pytest.raises(TypeError, match="a list of names"):
        hlprims.onnx.compile(network(), outputs="r")


def test_a_value_that_only_a_branch_reads_is_kept():
    body = """a = Neg(x)  z = Unheard(y)  y = If(flag) <then_branch = t () => (float[2, 2] b)
        { b = Identity(a) }, else_branch = e () => (float[2, 2] c) { c = Identity(x) }>"""
    model = parsed("(float[2, 2] x, bool flag) => (float[2, 2] z)", body)
    found = hlprims.onnx.compile(model, outputs=["y"]).run({"x": X, "flag": np.array(True)})
    np.testing.assert_equal(found, [-X])


def test_the_command_line_takes_values(tmp_path, capsys):
    onnx.save(network("Unheard"), path := tmp_path / "net.onnx")
    main(["bench", str(path), "--shape", "x=2x2", "--value", "a", "--seconds", "0", "--json"])
    assert json.loads(capsys.readouterr().out)["results"]["ONNX Runtime"]["difference"] == 0


def test_a_session_takes_a_type_and_a_scalar_in_a_list():
    w, x = normal(32, 16), normal(4, 32)
    body = "p = MatMul(x, w)  y = Mul(p, gain)"
    data = parsed("(float[4, 32] x, float gain) => (float[4, 16] y)", body, w=w).SerializeToString()
    session = hlprims.onnx.InferenceSession(data, dtype="int16")
    assert product_types(session.model) == ["int16"]
    for gain in (np.float32([2]), [2]):
        np.testing.assert_allclose(*session.run(None, {"x": x, "gain": gain}), 2 * x @ w, 0, 0.01)
    with pytest.raises(TypeError, match="sess_options must be SessionOptions"):
        hlprims.onnx.InferenceSession(data, ["CPUExecutionProvider"])


def test_weights_in_the_options_replace_those_of_the_file(tmp_path, capfd):
    body = "a = Add(x, w)  b = Mul(a, v)  y = Gather(b, at)"
    model = parsed("(float[2, 2] x) => (float[1, 2] y)", body, w=X[0], v=X[1], at=[0])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    added = {"w": np.float32([10, 20]), "at": np.int64([1])}
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(a) for name, a in added.items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    found = hlprims.onnx.InferenceSession(model, options).run(None, {"x": X})
    np.testing.assert_equal(found, [[[39, 96]]])
    assert options.optimized_model_filepath and not any(tmp_path.iterdir())
    assert not capfd.readouterr().err

    options.add_initializer("v", values["at"])
    with pytest.raises(ValueError, match=r"'v' is float32 of shape \(2,\)"):
        hlprims.onnx.InferenceSession(model, options)
