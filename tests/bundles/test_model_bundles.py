"""A whole model as a bundle, from C and from Python."""

import platform
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import agree, classifier, normal, parsed, reference, segmenter
from programs import run, sanitized, tool
from support import BEST, integers, needs, python

import hlprims as hp
import hlprims.onnx
from hlprims.cli import main

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")

TESTS = Path(__file__).parents[1]
WEIGHTS = "share/net/weights.bin"


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    root = tmp_path_factory.mktemp("model")
    onnx.save(classifier("N, 3, 8, 8"), root / "net.onnx")
    assert (
        main(["compile", str(root / "net.onnx"), "--shape", "x=2x3x8x8", "-o", str(root / "net")])
        == 0
    )
    return (root / "net").rename(root / "moved é")


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["sse41", "avx2", "avx512"])
def test_it_runs_on_each_target_with_no_framework(net, isa):
    needs(isa)
    x = integers(2, 3, 8, 8)
    code = f"""if True:
        import sys, numpy as np, hlprims as hp
        model = hp.load({str(net)!r})
        assert "running on {isa}" in repr(model)
        results = model.run({{"x": np.asfortranarray(np.float32({x.tolist()}))}})
        assert not {{"halide", "onnx", "torch"}} & set(sys.modules)
        print([result.tolist() for result in results])"""
    expected = [result.tolist() for result in reference(classifier("N, 3, 8, 8"), {"x": x})]
    assert python(code, HLPRIMS_MAX_ISA=isa).stdout.strip() == str(expected)


def test_bench_times_it_and_refuses_a_folder_of_anything_else(net, tmp_path, capsys):
    assert main(["bench", str(net), "--seconds", "0"]) == 0
    assert " ms at " in capsys.readouterr().out
    assert main(["bench", str(tmp_path)]) == 2
    assert "is not a bundle" in capsys.readouterr().err


def test_many_threads_and_a_wrong_input(net):
    model, calls = hp.load(net), [{"x": integers(2, 3, 8, 8, seed=i)} for i in range(40)]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(model.run, calls)), list(map(model.run, calls)))
    with pytest.raises(ValueError, match=r"takes \(2, 3, 8, 8\)"):
        model.run({"x": integers(1, 3, 8, 8)})


def test_a_process_can_open_many_models(net, tmp_path):
    for number in range(60):
        shutil.copy(net / "lib/libnet.so", tmp_path / f"{number}.so")
    code = f"""if True:
        import ctypes, pathlib
        print(len([ctypes.CDLL(path) for path in pathlib.Path({str(tmp_path)!r}).iterdir()]))"""
    assert python(code).stdout.strip() == "60"


def test_any_damage_to_the_weights_is_found(net, tmp_path):
    copy, rng = shutil.copytree(net, tmp_path / "copy"), random.Random(0)
    whole = (copy / WEIGHTS).read_bytes()
    flipped = (
        whole[:i] + bytes([whole[i] ^ 1 << rng.randrange(8)]) + whole[i + 1 :]
        for i in range(len(whole))
    )
    swapped = whole[:64] + whole[128:192] + whole[64:128] + whole[192:]
    for damaged in (b"", whole[:64], whole[:-1], whole + b"\0", swapped, *flipped):
        (copy / WEIGHTS).write_bytes(damaged)
        with pytest.raises(ValueError, match=r"damaged.*weights file"):
            hp.load(copy)
    (copy / WEIGHTS).unlink()
    with pytest.raises(ValueError, match="cannot open the weights"):
        hp.load(copy)


def test_names_stay_text_and_weights_are_stored_once(tmp_path):
    name = 'a"\\\n*/ #error /* ??/ @name@ é'
    model = parsed(
        "(float[4, 32] x) => (float[4, 32] y)",
        "a = MatMul(x, w)  y = MatMul(a, v)",
        w=normal(32, 32),
        v=normal(32, 32),
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    folder = hp.build(hlprims.onnx.compile(model), tmp_path / "net", targets=["sse41", BEST])
    agree(hp.load(folder), model)
    denormals = np.full((4, 32), 2.0**-127, np.float32)
    assert not hp.load(folder).run({name: denormals})[0].any()
    assert (denormals * 2 == 2.0**-126).all()
    assert (folder / WEIGHTS).stat().st_size == 64 + 32 * 32 * 4
    (tmp_path / "a.c").write_text(
        "#include <net.h>\n#include <stdio.h>\n"
        "int main(void) { fputs(net_input(0)->name, stdout); }"
    )
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{folder}/include"]
    run(
        "cc",
        *flags,
        tmp_path / "a.c",
        folder / "lib/libnet.a",
        "-lm",
        "-pthread",
        "-o",
        tmp_path / "a",
    )
    assert subprocess.check_output(tmp_path / "a").decode() == name


def test_a_bundle_of_kernels_takes_a_models_place(net, tmp_path):
    copy = shutil.copytree(net, tmp_path / "net")
    hp.build([hp.plan(hp.softmax, integers(2, 3))], copy, name="net", targets=[BEST])
    assert list(hp.load(copy)) == ["softmax0"] and not (copy / WEIGHTS).exists()


def test_free_sizes_must_be_settled_first(tmp_path):
    with pytest.raises(ValueError, match="give shapes, or run it first"):
        hp.build(hlprims.onnx.compile(classifier("N, 3, 8, 8")), tmp_path / "net")
    assert not (tmp_path / "net").exists()


@pytest.mark.slow
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_instances_on_threads_allocate_nothing(sanitizer, tmp_path, monkeypatch):
    flags, prefix = sanitized(sanitizer, tmp_path)
    monkeypatch.setenv("CC", " ".join(["cc", *flags]))
    model = segmenter("2, 3, 40, 40")
    folder = hp.build(hlprims.onnx.compile(model), tmp_path / "net", targets=[BEST])
    wrapped = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=aligned_alloc"
    sources = TESTS / "c/model.c", folder / "lib/libnet.a"
    run("cc", *flags, wrapped, f"-I{folder}/include", *sources, "-lm", "-o", tmp_path / "model")
    done = subprocess.run(
        [*prefix, tmp_path / "model", folder / WEIGHTS], capture_output=True, timeout=300
    )
    assert (done.returncode, done.stderr) == (0, b"")
    (expected,) = reference(
        model, {"x": (np.arange(9600, dtype=np.float32) % 7 - 3).reshape(2, 3, 40, 40)}
    )
    np.testing.assert_allclose(np.frombuffer(done.stdout, np.float32), expected.ravel(), 0, 1e-3)


@pytest.mark.parametrize(("version", "is_found"), [("0.1", True), ("99", False)])
def test_cmake_knows_the_version_and_the_weights(net, version, is_found, tmp_path):
    lines = [
        "cmake_minimum_required(VERSION 3.16)",
        "project(a C)",
        f"find_package(net {version} QUIET)",
        'file(WRITE found "${net_WEIGHTS}")',
    ]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    run(tool("cmake"), "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={net}")
    assert (tmp_path / "found").read_text() == str(net / WEIGHTS) * is_found
