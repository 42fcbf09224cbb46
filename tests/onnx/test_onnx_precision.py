"""A float file in int16 and in int8, with and without samples, from Python and the command line."""

import io
import json
import pickle
import re
import weakref
import zipfile

import numpy as np
import onnx
import pytest
from onnx_models import normal, parsed, primitives, quantized, reference, segmenter
from support import BEST, product_types

import hlprims as hp
from hlprims.cli import main, sample_files
from hlprims.graph.named import Named
from hlprims.graph.ranges import Histogram
from hlprims.onnx import compile

FREE = "2, 3, H, W"


def samples(count, *shape, first=0):
    return [{"x": normal(*shape, seed=seed)} for seed in range(first, first + count)]


def error(run, model, given):
    found, expected = (
        np.array([f(x)[0] for x in given]) for f in (run, lambda x: reference(model, x))
    )
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def layer(size="N, 16, 4, 4"):
    body = "c = Conv(x, w)  y = Relu(c)"
    return parsed(f"(float[{size}] x) => (float[N, 16, 4, 4] y)", body, w=normal(16, 16, 1, 1))


def with_a_product():
    weights = {"w": normal(16, 16, 1, 1), "v": normal(16, 32), "rows": [0, -1, 16]}
    body = """c = Conv(x, w)  r = Relu(c)  last = Transpose<perm = [0, 2, 3, 1]>(r)
        pixels = Reshape(last, rows)  y = MatMul(pixels, v)"""
    return parsed("(float[N, 16, H, 4] x) => (float[N, P, 32] y)", body, **weights)


RANGES = {"x": (range(2, 4), 16, range(2, 10), 4)}


@pytest.mark.parametrize(("dtype", "least", "most"), [("int16", 1e-6, 2e-4), ("int8", 1e-3, 0.02)])
def test_without_samples_at_any_size(dtype, least, most):
    compiled = compile(model := with_a_product(), RANGES, dtype)
    for shape, size in [((2, 16, 9, 4), 1e-12), ((3, 16, 2, 4), 1e12)]:
        assert least < error(compiled.run, model, [{"x": normal(*shape) * np.float32(size)}]) < most
    assert product_types(compiled) == ["int16", dtype]
    is_said = "without calibration, convolutions run in int16" in compiled.report()
    assert is_said == (dtype == "int8")


def test_a_bundle_rounds_its_rows_alike(tmp_path):
    onnx.save(model := with_a_product(), path := tmp_path / "net.onnx")
    flags = ["--shape", "x=2..3x16x2..9x4", "--dtype", "int8", "--target", BEST]
    assert main(["compile", str(path), *flags, "-o", str(tmp_path / "net")]) == 0
    compiled, built = compile(model, RANGES, "int8"), hp.load(tmp_path / "net")
    for x in ({"x": normal(2, 16, 9, 4)}, {"x": normal(3, 16, 2, 4)}):
        np.testing.assert_equal(built.run(x), compiled.run(x))


@pytest.fixture(scope="module")
def calibrated():
    return compile(segmenter(FREE), dtype="int8", calibration=iter(samples(8, 2, 3, 16, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3, 16, 16), (2, 3, 10, 24)])
def test_it_stays_in_bytes_at_any_size(calibrated, shape):
    assert error(calibrated.run, segmenter(FREE), samples(3, *shape, first=100)) < 0.03
    assert product_types(calibrated) == ["int8"] * 3
    header, *rows, summary = calibrated.report().splitlines()
    floats = [row for row in rows if "float32" in row[header.index("type") :].split()[:1]]
    assert all(" copy " in row for row in floats) and len(floats) < 2
    assert "calibration" not in summary


def test_it_is_no_worse_than_onnx_runtimes_quantiser(calibrated, tmp_path):
    model, unseen = segmenter(FREE), samples(4, 2, 3, 16, 16, first=100)
    theirs = quantized(model, samples(8, 2, 3, 16, 16), tmp_path, "QUInt8", True)
    assert error(calibrated.run, model, unseen) < error(
        lambda x: reference(theirs, x), model, unseen
    )


def test_a_pickle_keeps_the_scales(calibrated):
    (x,) = samples(1, 2, 3, 8, 6)
    np.testing.assert_equal(pickle.loads(pickle.dumps(calibrated)).run(x), calibrated.run(x))


def test_other_layers_and_what_must_stay_float():
    """A filter is dead, two layers share their weights, and the input is also a residual."""
    body = """
        a = Conv<group = 8, pads = [1, 1, 1, 1]>(x, each)  gate = Sigmoid(a)  s = Mul(a, gate)
        b = Conv(s, w)  big = Mul(b, hundred)  c = Conv(big, w)  small = Div(c, hundred)
        up = ConvTranspose<group = 2>(small, v)  faint = Mul(up, tiny)  y = Add(faint, x)"""
    w = normal(8, 8, 1, 1) * np.float32([1e-42, 0, *[0.3] * 6]).reshape(8, 1, 1, 1)
    weights = {"each": normal(8, 1, 3, 3), "w": w, "v": normal(8, 4, 1, 1)}
    signature = "(float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y)"
    model = parsed(signature, body, **weights, hundred=100.0, tiny=1e-3)
    compiled = compile(model, dtype="int8", calibration=samples(16, 1, 8, 6, 6))
    assert product_types(compiled) == ["int8"] * 4
    (x,) = samples(1, 1, 8, 6, 6, first=100)
    found, expected = (each[0] - x["x"] for each in (compiled.run(x), reference(model, x)))
    assert np.linalg.norm(found - expected) < 0.08 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("step", "left"), [("Relu(c)", ""), ("Clip(c, zero, one)", ""), ("Clip(c, half, one)", "clip")]
)
def test_an_activation_is_left_to_the_saturation_where_that_does_the_same(step, left):
    signature = "(float[2, 16, 4, 4] x) => (float[2, 16, 4, 4] y)"
    numbers = {"w": normal(16, 16, 1, 1) / 8, "zero": 0.0, "half": 0.5, "one": 1.0}
    model = parsed(signature, f"c = Conv(x, w)  r = {step}  y = Conv(r, w)", **numbers)
    compiled = compile(model, dtype="int8", calibration=samples(8, 2, 16, 4, 4))
    assert re.findall("relu|clip", compiled.report()) == left.split()
    assert error(compiled.run, model, samples(1, 2, 16, 4, 4, first=100)) < 0.03


def test_the_bias_makes_up_for_rounded_weights():
    """Each small weight loses 0.4 of a step, on an input that is never far from 1."""
    w = np.tile(np.float32([127, *[0.4] * 15]).reshape(1, 16, 1, 1), (16, 1, 1, 1))
    model = parsed("(float[N, 16, 4, 4] x) => (float[N, 16, 4, 4] y)", "y = Conv(x, w)", w=w)
    x = {"x": np.ones((1, 16, 4, 4), np.float32)}
    (y,) = compile(model, dtype="int8", calibration=[x]).run(x)
    np.testing.assert_allclose(y, 133, 1e-5)


def test_a_first_layer_that_gives_angles_is_not_rounded():
    body, w = "c = Conv(x, w)  y = Sin(c)", 30 * normal(16, 16, 1, 1)
    model = parsed("(float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y)", body, w=w)
    given = samples(2, 1, 16, 4, 4)
    assert error(compile(model, dtype="int8", calibration=given).run, model, given) < 1e-4


def test_samples_that_show_no_range_leave_a_layer_wide():
    compiled = compile(layer(), dtype="int8", calibration=[np.zeros((1, 16, 4, 4), np.float32)])
    assert error(compiled.run, layer(), samples(1, 1, 16, 4, 4)) < 1e-3
    assert product_types(compiled) == ["int16"]
    assert "left 1 of the convolutions wider than int8" in compiled.report()


def test_a_count_in_front_of_a_floor_stays_whole():
    signature, ones = (
        "(float[N, 16, 4, 4] x) => (float[N, 16, 4, 4] y)",
        np.ones((16, 16, 1, 1), "f"),
    )
    model = parsed(signature, "c = Conv(x, w)  y = Floor(c)", w=ones)
    x = {"x": np.rint(3 * normal(2, 16, 4, 4))}
    compiled = compile(model, {"x": (2, 16, 4, 4)}, "int8", calibration=[x])
    np.testing.assert_equal(compiled.run(x), reference(model, x))


def test_every_form_of_sample_and_one_at_a_time():
    given, held = samples(5, 2, 16, 4, 4), []

    def generated():
        for sample in given:
            assert sum(each() is not None for each in held) < 2
            held.append(weakref.ref(x := sample["x"].copy()))
            yield x

    rest = iter(given)
    reader = type("Reader", (), {"get_next": lambda _: next(rest, None)})()
    labelled = [(sample["x"], "a label") for sample in given]
    first, *others = (
        compile(layer(), dtype="int8", calibration=form).run(given[0])
        for form in (given, generated(), reader, labelled)
    )
    np.testing.assert_equal(others, [first] * 3)


GOOD = normal(2, 16, 4, 4)


@pytest.mark.parametrize(
    ("given", "kind", "message"),
    [
        ([], ValueError, "calibration is empty"),
        ([GOOD[:0]], ValueError, "sample 0: 'x' is empty"),
        ([GOOD, GOOD * np.nan], ValueError, "sample 1: 'x' is not finite"),
        ([GOOD, GOOD, GOOD * np.inf], ValueError, "sample 2: 'x' is not finite"),
        ([GOOD, GOOD[:, :3]], ValueError, r"sample 1: 'x' has shape \(2, 3, 4, 4\)"),
        (GOOD, ValueError, r"sample 0: 'x' has shape \(16, 4, 4\)"),
        ([GOOD.astype(float)], TypeError, "sample 0: .*float64"),
        ([{"y": GOOD}], ValueError, "sample 0: .*'y'"),
        ([{}], ValueError, "sample 0: the input 'x' is missing"),
        ([()], ValueError, "sample 0: the model takes 1"),
        ([None], TypeError, "sample 0: "),
        ({"x": GOOD}, TypeError, r"such as \[inputs\], not dict"),
        ("samples.npz", TypeError, "iterable of samples"),
    ],
)
def test_a_bad_sample_is_named(given, kind, message):
    with pytest.raises(kind, match=message):
        compile(layer(), dtype="int8", calibration=given)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16"])
def test_calibration_is_only_for_int8(dtype):
    with pytest.raises(ValueError, match=f"only for the dtype int8, and not for {dtype}"):
        compile(layer(), dtype=dtype, calibration=[GOOD])


def test_a_scale_clips_only_where_that_lessens_the_error():
    def scale(x):
        histogram = Histogram()
        for part in np.array_split(np.float32(x), 3):
            histogram.add(part)
        return histogram.scale()

    assert scale(np.arange(256)) == (1, 0) and scale(np.arange(-55, 201) / 4) == (0.25, 55)
    assert scale(-np.arange(256)) == (1, 255)
    assert scale(np.append(np.linspace(0, 1, 4_000_000), 1.5))[0] < 1.3 / 255
    assert scale([0, 0, 0]) is scale([1, 2, np.inf]) is scale([np.nan, 1, 2]) is None


@pytest.fixture
def files(tmp_path):
    onnx.save(layer(), tmp_path / "net.onnx")
    np.savez(tmp_path / "samples.npz", x=normal(6, 16, 4, 4))
    return str(tmp_path / "net.onnx"), str(tmp_path / "samples.npz")


def test_a_bundle_has_the_same_scales(files, tmp_path):
    flags = ["--shape", "x=1..3x16x4x4", "--dtype", "int8", "--calibration", files[1]]
    assert main(["compile", files[0], *flags, "--target", BEST, "-o", str(tmp_path / "net")]) == 0
    compiled = compile(layer(), dtype="int8", calibration=np.split(normal(6, 16, 4, 4), 2))
    for x in (GOOD, GOOD[:1]):
        np.testing.assert_allclose(
            hp.load(tmp_path / "net").run({"x": x}), compiled.run({"x": x}), 0, 1e-5
        )
    assert "conv" in primitives(compiled) and product_types(compiled) == ["int8"]


def test_bench_compares_all_types(files, capsys, threads):
    command = ["bench", files[0], "--shape", "x=2x16x4x4", "--seconds", "0", "--threads", "1"]
    assert main([*command, "--dtype", "all", "--inputs", files[1], "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"].values()
    errors = {each["dtype"]: each["difference"] for each in results if each["engine"] == "hlprims"}
    assert list(errors) == ["float32", "bfloat16", "int16", "int8", "int8, calibrated"]
    assert errors["int16"] < errors["bfloat16"] / 5 < errors["int8, calibrated"] < 0.03
    assert all(each["seconds"] > 0 for each in results)
    assert main([*command, "--dtype", "all"]) == 0
    table = capsys.readouterr().out
    assert "error against float32" in table and "calibrated" not in table
    assert main([*command, "--dtype", "int16", "--calibration", files[1]]) == 2
    assert "only for the dtype int8" in capsys.readouterr().err


INPUTS = [Named("a", (2, 3), "float32"), Named("n", (), "int64")]


def test_samples_are_stacked_or_joined(tmp_path):
    a, n, path = normal(4, 2, 3), np.arange(4), tmp_path / "samples.npz"
    for named, listed in [
        ({"n": n, "a": a}, ()),
        ({"a": a.reshape(8, 3), "n": n}, ()),
        ({}, (a, n)),
        ({}, (a[0], n[0], a[1:], n[1:])),
        ({"a": np.asfortranarray(a), "n": n.astype(">i8")}, ()),
    ]:
        np.savez_compressed(path, *listed, **named)
        expected = [{"a": a[i], "n": i} for i in range(4)]
        np.testing.assert_equal(sample_files.read(path, INPUTS), expected)
    np.save(alone := tmp_path / "a.npy", a)
    np.testing.assert_equal(sample_files.read(alone, INPUTS[:1]), [{"a": each} for each in a])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": normal(2, 3)}, r"has the arrays \['a'\], but the model takes \['a', 'n'\]"),
        ({"a": normal(0, 3), "n": np.arange(0)}, "is empty"),
        ({"a": normal(4, 3), "n": np.arange(3)}, "other numbers of samples"),
        ({"a": normal(3, 3), "n": np.arange(2)}, "3 of 'a', which leaves 1 over after batches"),
        ({"a": normal(2, 4), "n": np.arange(1)}, r"sample 0: 'a' has shape \(2, 4\)"),
        ({"a": np.ones((2, 3)), "n": np.arange(1)}, "sample 0: .*float64"),
        ({"a": np.array([print]), "n": np.arange(1)}, "no .npz file of numbers: .* a dict"),
    ],
)
def test_a_file_with_the_wrong_arrays(arrays, message, tmp_path):
    np.savez(tmp_path / "samples.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        sample_files.read(tmp_path / "samples.npz", INPUTS)


def test_a_damaged_file(tmp_path):
    np.savez_compressed(whole := io.BytesIO(), a=normal(40, 3), n=np.arange(20))
    data, path = whole.getvalue(), tmp_path / "samples.npz"
    with zipfile.ZipFile(other := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", "words")
        archive.writestr("n.npy", b"\x93NUMPY\x01\x00\x08\x00{'shape'")
    flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
    for damaged in (b"", data[:300], flipped, other.getvalue(), pickle.dumps({"a": 1})):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"samples\.npz is damaged"):
            sample_files.read(path, INPUTS)
